"""Saving, loading and resuming."""

import inspect
import os
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import files, generators
from sb3_dqnplus.arguments import clean
from sb3_dqnplus.networks.q_network import Design
from sb3_dqnplus.replay import foreign
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.running import checkpoints
from sb3_dqnplus.running.checkpoint_folder import FILE_NAME, CheckpointFolder
from sb3_dqnplus.running.loop import ContinuingDQN

Self = TypeVar("Self", bound="SavingDQN")

FORMAT_VERSION = 2


def scaling_of(normalizer: VecNormalize | None) -> dict[str, Any] | None:
    if normalizer is None or not normalizer.norm_obs:
        return None
    return {name: getattr(normalizer, name) for name in ("obs_rms", "clip_obs", "epsilon", "norm_obs_keys")}


def _require_same_design(saved: dict[str, Any], overrides: dict[str, Any], path: files.Source) -> None:
    """Weights of the right shape would load into another kind of head, and mean nothing there."""
    for name, default in Design(dueling=False)._asdict().items():
        if name in overrides and name != "noisy_std":
            wanted, actual = overrides[name], clean(name, saved.get(name, default))
            if wanted is None:
                del overrides[name]
            elif clean(name, wanted) != actual:
                raise ValueError(f"`{name}` must be {actual!r}, not {wanted!r}: the network in {path} was built so.")


def _our_buffer_for_sb3s(saved: dict[str, Any]) -> dict[str, Any]:
    """Overrides that give a model of SB3's DQN our buffer, sampling as its own did."""
    if saved["replay_buffer_class"].get("__module__") != ReplayBuffer.__module__:
        return {}
    kwargs = dict(saved["replay_buffer_kwargs"])
    kwargs.pop("gamma", None)
    n_steps = kwargs.pop("n_steps", 1)
    return {"replay_buffer_class": None, "replay_buffer_kwargs": kwargs, "n_steps": n_steps, "prioritized": False}


class SavingDQN(ContinuingDQN):
    """The files of a model, its buffer and its run. Opening any of them runs pickle."""

    checkpoint_dir: str | os.PathLike | None
    checkpoint_interval: int | None
    _tau_is_default: bool

    _checkpoints: CheckpointFolder | None = None
    _pinned_threads: int | None = None
    _owes_seeding = False
    _saved_scaling: dict[str, Any] | None = None

    def _observation_scaling(self) -> dict[str, Any] | None:
        """The attributes by which VecNormalize scales observations: in the env, or without one, when last saved."""
        if self.env is None:
            return self._saved_scaling
        return scaling_of(self._vec_normalize_env)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._saved_scaling = self._observation_scaling()
        super().save(*args, **kwargs)

    def _checkpoint_folder(self) -> CheckpointFolder:
        assert self.checkpoint_dir is not None
        if self._checkpoints is None or self._checkpoints.path != Path(self.checkpoint_dir):
            self._checkpoints = CheckpointFolder(self.checkpoint_dir)
            self.checkpoint_dir = str(self._checkpoints.path)
        self.checkpoint_interval = self.checkpoint_interval or checkpoints.DEFAULT_INTERVAL
        return self._checkpoints

    def _excluded_save_params(self) -> list[str]:
        # With `checkpoint_dir`, an old copy of the model could write over the run's newer checkpoint.
        of_this_run = ["checkpoint_dir", "_checkpoints", "_masks", "_owes_seeding", *checkpoints.RUN_ATTRIBUTES]
        return [*super()._excluded_save_params(), *of_this_run]

    def _upgrade_attributes(self) -> None:
        """Complete the attributes of a model that SB3's DQN or an earlier release saved."""
        version = vars(self).get("format_version", 0 if "batch_norm_stats" in vars(self) else FORMAT_VERSION)
        if version < 1:
            self.dueling = self._tau_is_default = False
            self._annealed = min(1 - self._current_progress_remaining, 1.0)
        if version < 2:
            self._n_collected, self._has_updated = self.num_timesteps, self._n_updates > 0
        self.format_version = FORMAT_VERSION

    @classmethod
    def load(cls: type[Self], path: files.Source, *args: Any, **kwargs: Any) -> Self:
        """As in SB3. Overrides mean what they would mean to the constructor."""
        known = set(vars(cls(policy=DQNPolicy, env=None, _init_setup_model=False)))  # type: ignore[arg-type]
        constructors: Any = cls.__mro__[: cls.__mro__.index(DQN)]
        known.update(*(inspect.signature(function).parameters for function in (*constructors, DQN.load)))
        if unknown := kwargs.keys() - known:
            raise ValueError(f"{cls.__name__} has no arguments named {sorted(unknown)}.")
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        path = files.located(path, "zip")
        saved = files.checked_attributes(path, FORMAT_VERSION)
        _require_same_design(saved, kwargs, path)
        if "format_version" not in saved:  # SB3's DQN saved it.
            kwargs.setdefault("loss", "huber")
            if "replay_buffer_class" not in kwargs:
                kwargs = _our_buffer_for_sb3s(saved) | kwargs
        with generators.left_as_they_were():
            model = super().load(path, *args, **kwargs)
        model._owes_seeding = True
        if "tau" in kwargs:
            model._tau_is_default = kwargs["tau"] is None
        elif kwargs.get("target_update_interval") and model._tau_is_default:
            model.tau = 1.0
        return model

    @classmethod
    def _load_to_play(cls: type[Self], path: files.Source) -> Self:
        """Some buffers, such as HER's, cannot be built without an env."""
        return cls.load(path, device="cpu", replay_buffer_class=None, replay_buffer_kwargs={})

    def save_replay_buffer(self, path: files.Source) -> None:
        if not isinstance(path, str | Path):
            return super().save_replay_buffer(path)
        with open_path(path, "w", self.verbose, "pkl") as file:
            super().save_replay_buffer(file)
        files.seal(file.name)

    def load_replay_buffer(self, path: files.Source, truncate_last_traj: bool = True) -> None:
        """Load transitions and priorities, to be sampled by this model's settings. SB3's own buffers are converted."""
        path = files.located(path, "pkl")
        # A refused buffer leaves ours in place.
        with files.reading(path, "replay buffer"), self._attributes_set_to(replay_buffer=self.replay_buffer):
            if isinstance(path, Path):
                files.check_seal(path)
            super().load_replay_buffer(path, truncate_last_traj)
            buffer = self.replay_buffer
        self._take_buffer(buffer, path, truncate_last_traj)

    def _take_buffer(self, buffer: Any, source: files.Source, truncate: bool) -> None:
        for name in ("n_envs", "observation_space", "action_space"):
            if getattr(buffer, name) != getattr(self, name):
                raise ValueError(
                    f"The buffer in {source} has {name}={getattr(buffer, name)}, "
                    f"but this model has {name}={getattr(self, name)}."
                )
        if isinstance(self.replay_buffer, ReplayBufferPlus) and type(buffer) in foreign.SB3_BUFFERS:
            buffer = foreign.converted(buffer)
        foreign.configure(buffer, vars(self))
        foreign.attach(buffer, self.env, self.device)
        if truncate:
            foreign.truncate_episodes(buffer)
        self.replay_buffer = buffer

    @classmethod
    def resume(
        cls: type[Self],
        path: str | os.PathLike,
        env: GymEnv | str,
        callback: MaybeCallback = None,
        progress_bar: bool = False,
        device: th.device | str = "auto",
    ) -> Self:
        """Finish the planned steps of the run whose `checkpoint_dir` was `path`, and return its model.

        :param env: Built as the run's own was.
        """
        folder = CheckpointFolder(Path(path).parent if Path(path).name == FILE_NAME else path)
        if not folder.file.is_file():
            raise FileNotFoundError(
                f"There is no {FILE_NAME} in {folder.path}. A run with `checkpoint_dir` writes one."
            )
        with folder.locked():
            model = cls.load(folder.file, maybe_make_env(env, 0), device, force_reset=False)
            learn_kwargs = checkpoints.restore(model, folder)
        model._owes_seeding = False
        n_left = model._total_timesteps - model.num_timesteps
        return model.learn(n_left, callback, reset_num_timesteps=False, progress_bar=progress_bar, **learn_kwargs)
