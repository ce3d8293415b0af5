"""Keeps the last observation and masks of an episode, which SB3's vector envs lose by resetting at once.

For the length of one step, the vector env is given stand-ins for its envs or for its workers' pipes.
"""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_dqnplus.vec_envs.stand_in import StandIn

FINAL_MASKS = "terminal_action_masks"


class Stepper:
    """Steps `envs`. With masks, those at a time limit are left in `info[FINAL_MASKS]`."""

    _base: Any

    def __init__(self, envs: VecEnv, with_masks: bool) -> None:
        self.envs, self.with_masks, self._base = envs, with_masks, envs.unwrapped
        self._name = ""  # Of the attribute whose members get stand-ins.
        self._members: list[Any] = []
        if isinstance(self._base, DummyVecEnv):
            self._name = "envs"
        # A subclass that starts its own workers may step its envs in another way.
        elif isinstance(self._base, SubprocVecEnv) and (
            with_masks or type(self._base).__init__ is SubprocVecEnv.__init__
        ):
            self._name = "remotes"

    def _new_stand_ins(self) -> list[Any]:
        if self._name == "envs":
            return [_EnvStandIn(env, self.with_masks) for env in self._members]
        workers = _Workers(self._base, self.with_masks)
        return [_PipeStandIn(workers, index) for index in range(len(self._members))]

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        if not self._name:
            return self.envs.step(actions)
        originals = getattr(self._base, self._name)
        if (members := list(originals)) != self._members:  # A callback may replace an env.
            self._members = members
            self._stand_ins = self._new_stand_ins()
        setattr(self._base, self._name, self._stand_ins)
        try:
            return self.envs.step(actions)
        finally:
            setattr(self._base, self._name, originals)


class _EnvStandIn(StandIn):
    """Copies an ending before the reset, as an env may reuse its arrays."""

    def __init__(self, env: Any, with_masks: bool) -> None:
        super().__init__(env, _with_masks=with_masks)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = result = self._env.step(action)
        if not (terminated or truncated):
            return result
        if self._with_masks and not terminated:
            info = info | {FINAL_MASKS: deepcopy(self._env.get_wrapper_attr("action_masks")())}
        return deepcopy(observation), reward, terminated, truncated, info


def _call(method: str, *args: Any) -> tuple[str, Any]:
    """SB3's message for `env_method`."""
    return "env_method", (method, args, {})


class _Workers:
    """Steps and resets by separate calls, where the workers' own command would do both in one."""

    def __init__(self, envs: SubprocVecEnv, with_masks: bool) -> None:
        self.pipes, self._envs, self._with_masks = envs.remotes, envs, with_masks
        self._stepping: list[int] = []
        self._replies: dict[int, tuple] = {}

    def send(self, index: int, message: tuple[str, Any]) -> None:
        if message[0] == "step":
            self._stepping.append(index)
            message = _call("step", message[1])
        self.pipes[index].send(message)

    def receive(self, index: int) -> Any:
        if self._stepping:
            self._finish_steps()
        return self._replies.pop(index) if index in self._replies else self.pipes[index].recv()

    def _finish_steps(self) -> None:
        """Every reset is started before any is waited for, so that they run side by side."""
        results, stepping, self._stepping = {}, self._stepping, []
        for index in stepping:
            _, _, terminated, truncated, _ = results[index] = self.pipes[index].recv()
            if truncated and not terminated and self._with_masks:
                self.pipes[index].send(_call("action_masks"))
            if terminated or truncated:
                self.pipes[index].send(_call("reset"))
        for index, (observation, reward, terminated, truncated, info) in results.items():
            info["TimeLimit.truncated"], reset_info = truncated and not terminated, self._envs.reset_infos[index]
            if info["TimeLimit.truncated"] and self._with_masks:
                info[FINAL_MASKS] = self.pipes[index].recv()
            if terminated or truncated:
                info["terminal_observation"] = observation
                observation, reset_info = self.pipes[index].recv()
            self._replies[index] = observation, reward, terminated or truncated, info, reset_info


class _PipeStandIn:
    def __init__(self, workers: _Workers, index: int) -> None:
        self._workers, self._index = workers, index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._workers.pipes[self._index], name)

    def send(self, message: tuple[str, Any]) -> None:
        self._workers.send(self._index, message)

    def recv(self) -> Any:
        return self._workers.receive(self._index)
