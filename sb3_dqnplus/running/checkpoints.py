"""What a checkpoint holds beside the model, when one is written, and how it is put back."""

import sys
import warnings
from typing import Any

import cloudpickle
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dqnplus import files, generators
from sb3_dqnplus.running import env_state
from sb3_dqnplus.running.checkpoint_folder import CheckpointFolder
from sb3_dqnplus.running.interrupts import Interrupts

FORMAT_VERSION = 1
DEFAULT_INTERVAL = 100_000
# A saved model leaves these out, as loading it starts a run of its own.
RUN_ATTRIBUTES = ("checkpoint_interval", "_rng", "_play_rng", "_pinned_threads")
SCHEDULES = ("lr_schedule", "exploration_schedule")
NORMALIZER_STATISTICS = ("obs_rms", "ret_rms")


class Checkpointer(BaseCallback):
    """Writes a checkpoint at the start, between rollouts when one is due, and at the end. A signal is an end.

    :param learn_kwargs: What the resumed `learn` must be given.
    """

    model: Any

    def __init__(self, folder: CheckpointFolder, learn_kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.interrupts = Interrupts()
        self._folder, self._learn_kwargs = folder, learn_kwargs

    def _on_training_start(self) -> None:
        self._write()

    def _on_rollout_start(self) -> None:
        interval = self.model.checkpoint_interval
        if self.model.num_timesteps // interval > self._last_step // interval:
            self._write()

    def _on_step(self) -> bool:
        return self.interrupts.pending is None

    def _on_training_end(self) -> None:
        if self._write() and self.interrupts.pending:
            print(f"Stopped at step {self._last_step}, with a checkpoint in {self._folder.path}", file=sys.stderr)

    def _write(self) -> bool:
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        self._last_step = model.num_timesteps
        try:
            run = {
                "format_version": FORMAT_VERSION,
                "attributes": {name: getattr(model, name) for name in RUN_ATTRIBUTES},
                # `load` would build these anew from the arguments, and a user may have changed them since.
                "schedules": cloudpickle.dumps({name: getattr(model, name) for name in SCHEDULES}),
                "trainable": [weight.requires_grad for weight in model.policy.parameters()],
                "learn_kwargs": self._learn_kwargs,
                "n_envs": model.n_envs,
                "envs": env_state.capture(model.env),
                "normalizer": normalizer and {name: vars(normalizer).get(name) for name in NORMALIZER_STATISTICS},
                "generators": generators.global_states(),
            }
            self._folder.write(model.save, {"run": run, "replay_buffer": model.replay_buffer})
        except OSError as error:  # The disk may have room again by the next one, and stopping would lose more.
            warnings.warn(
                f"Could not write the checkpoint of step {self._last_step} to {self._folder.path}: {error}. "
                "Any earlier one is intact.",
                RuntimeWarning,
                stacklevel=2,
            )
            return False
        return True


def restore(model: Any, folder: CheckpointFolder) -> dict[str, Any]:
    """Give a model loaded from a checkpoint the rest of its run. Return what its `learn` must be given."""
    with files.reading(folder.file, "checkpoint"):
        run = folder.read("run")
        files.require_known_format(run["format_version"], FORMAT_VERSION)
        buffer = folder.read("replay_buffer")
    normalizer = model.get_vec_normalize_env()
    if model.n_envs != run["n_envs"]:
        raise ValueError(f"`env` must hold {run['n_envs']} envs, as the run in {folder.path} did, not {model.n_envs}.")
    if (normalizer is None) != (run["normalizer"] is None):
        has = "have a" if normalizer is None else "have no"
        raise ValueError(f"`env` must {has} VecNormalize, like that of the run in {folder.path}.")

    vars(model).update(run["attributes"], checkpoint_dir=str(folder.path), _checkpoints=folder)
    vars(model).update(cloudpickle.loads(run["schedules"]))
    for weight, is_trainable in zip(model.policy.parameters(), run["trainable"], strict=True):
        weight.requires_grad_(is_trainable)
    if normalizer is not None:
        vars(normalizer).update({name: value for name, value in run["normalizer"].items() if value is not None})
    reason = env_state.restore(model.env, run["envs"])
    model._take_buffer(buffer, folder.file, truncate=bool(reason))
    if reason:
        warnings.warn(f"{reason}. The open episodes end as if by a time limit; all else is kept.", stacklevel=3)
        model._last_obs = None
        if isinstance(buffer, HerReplayBuffer):
            buffer.truncate_last_trajectory()
        model.env.seed(int(model._rng.integers(2**31)))  # The run's own seed would replay its first episodes.
    generators.set_global_states(run["generators"])
    folder.adopt()
    return run["learn_kwargs"]
