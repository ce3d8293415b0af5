"""Captures and restores a vector env: its wrappers, and each env in the process where it lives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_dqnplus import generators
from sb3_dqnplus.env_state.baseline import Baseline, Changes, layers, unpatched
from sb3_dqnplus.vec_envs import visits

# What the next `reset` of a vector env will use.
RESET_ARGUMENTS = ("_seeds", "_options")


class Restored(NamedTuple):
    reason: str | None = None  # Why the envs must be reset.
    edited: tuple[str, ...] = ()  # Constants that the run left alone, and that the new envs have otherwise.


def wrappers(envs: VecEnv) -> list[VecEnvWrapper]:
    is_wrapper = isinstance(envs, VecEnvWrapper) and isinstance(envs.venv, VecEnv)
    return [envs, *wrappers(envs.venv)] if is_wrapper else []  # type: ignore[attr-defined, list-item]


def layers_of(env: Any) -> list[Any]:
    return wrappers(env) if isinstance(env, VecEnv) else layers(env)


def _names(env: Any) -> list[str]:
    return [unpatched(type(layer).__name__) for layer in layers_of(env)]


class _Group:
    """The envs and wrappers of one process. Reading or writing them runs their own code, which may raise anything."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._failure = roots, ""
        self._name = type(roots[-1].unwrapped).__name__ if roots else ""
        try:
            self._baseline = Baseline(roots)
        except Exception as error:
            self._failure = str(error)

    def _reason(self, verb: str, cause: Any) -> str:
        return f"{self._name} cannot be {verb}, as {cause}"

    def capture(self) -> tuple[Changes, dict] | str:
        """The state, or the reason why there is none. An env may draw from its process's global generators."""
        try:
            if not self._failure:
                return self._baseline.changes(), generators.global_states()
        except Exception as error:
            return self._reason("captured", error)
        return self._reason("captured", self._failure)

    def restore(self, saved: tuple[Changes, dict], may_reset: bool) -> Restored:
        def reset() -> None:
            for root in self._roots:
                if may_reset and isinstance(root, gym.Env):
                    root.reset()

        if self._failure:
            return Restored(self._reason("restored", self._failure))
        try:
            outcome = self._baseline.apply(saved[0], reset)
        except Exception as error:
            return Restored(self._reason("restored", error))
        generators.set_global_states(saved[1])
        if outcome.edited_data:
            return Restored(f"{self._name} has other data in `{'`, `'.join(outcome.edited_data)}` than it had")
        return Restored(edited=tuple(outcome.edited_constants))


_worker_group: list[_Group] = []  # A worker has one env.


def _begin_in_worker(env: gym.Env) -> None:
    _worker_group[:] = [_Group([env])]


def _in_worker(_env: gym.Env, method: Callable[..., Any], *args: Any) -> Any:
    return method(_worker_group[0], *args)


def _restore_layers(env: Any, saved: tuple[bytes, dict]) -> str | None:
    try:
        Baseline(own := layers_of(env)).apply_layers(saved[0], own)
    except Exception as error:
        return f"{type(env.unwrapped).__name__} cannot be restored, as {error}"
    generators.set_global_states(saved[1])
    return None


def uncaptured(reason: str) -> dict[str, Any]:
    return {"reason": reason}


class EnvKeeper:
    """Make it before the run touches `envs`. Whatever changes from then on is the run's."""

    def __init__(self, envs: VecEnv) -> None:
        self.envs = envs
        own = envs.unwrapped.envs if isinstance(envs.unwrapped, DummyVecEnv) else []
        self._group = _Group([*wrappers(envs), *own])
        self._n_workers = envs.num_envs if visits.can_visit(envs) and not own else 0
        for index in range(self._n_workers):
            visits.visit(envs, index, _begin_in_worker)

    def _names(self) -> list[list[str]]:
        return [_names(self.envs), *visits.visit_all(self.envs, _names)]

    def _call(self, place: int, method: Callable[..., Any], *args: Any) -> Any:
        """On this process's group, which is place 0, or on a worker's."""
        return visits.visit(self.envs, place - 1, _in_worker, method, *args) if place else method(self._group, *args)

    def capture(self) -> dict[str, Any]:
        if not visits.can_visit(self.envs):
            return uncaptured(f"{type(self.envs.unwrapped).__name__} cannot be captured")
        try:
            groups = [self._call(place, _Group.capture) for place in range(1 + self._n_workers)]
            names = self._names()
        except (EOFError, OSError) as error:
            return uncaptured(f"The process of an env had ended ({error!r})")
        if reasons := [group for group in groups if isinstance(group, str)]:
            return uncaptured(reasons[0])
        resets = {name: list(getattr(self.envs.unwrapped, name)) for name in RESET_ARGUMENTS}
        return {"reason": None, "names": names, "groups": groups, "resets": resets}

    def restore(self, captured: dict[str, Any], may_reset: bool = True) -> Restored:
        if captured["reason"]:
            return Restored(captured["reason"])
        if "states" in captured:
            return self._restore_layers(captured)
        if reason := self._mismatch(captured):
            return Restored(reason)
        groups = captured["groups"]
        if len(groups) == 1 + self._n_workers:
            results = [self._call(place, _Group.restore, saved, may_reset) for place, saved in enumerate(groups)]
        elif self._n_workers:
            return Restored("The envs were in one process, where they may have shared objects, and now are not")
        else:  # They have left their workers.
            apart = [wrappers(self.envs), *visits.visit_all(self.envs, lambda env: [env])]
            results = [_Group(roots).restore(saved, may_reset) for roots, saved in zip(apart, groups, strict=True)]
        vars(self.envs.unwrapped).update(captured["resets"])
        reason = next((each.reason for each in results if each.reason), None)
        return Restored(reason, tuple(sorted({name for each in results for name in each.edited})))

    def _mismatch(self, captured: dict[str, Any]) -> str | None:
        names = self._names()
        then, now = (" > ".join(chain[0] + chain[-1]) for chain in (captured["names"], names))
        return None if names == captured["names"] else f"The envs are now {now}, but were {then}"

    def _restore_layers(self, captured: dict[str, Any]) -> Restored:
        """From checkpoint format 1 or 2."""
        self.envs.reset()
        if reason := self._mismatch(captured):
            return Restored(reason)
        outer, *inner = captured["states"]
        reasons = [_restore_layers(self.envs, outer)]
        reasons += [visits.visit(self.envs, index, _restore_layers, saved) for index, saved in enumerate(inner)]
        return Restored(next(filter(None, reasons), None))
