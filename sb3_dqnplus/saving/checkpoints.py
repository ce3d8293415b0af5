"""What a checkpoint holds beside the model, when one is written, and how it is put back."""

import sys
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, override

import cloudpickle
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dqnplus import generators
from sb3_dqnplus.formats import files, migrations, pickles
from sb3_dqnplus.saving import buffers, env_state
from sb3_dqnplus.saving.checkpoint_folder import CheckpointFolder
from sb3_dqnplus.saving.interrupts import Interrupts

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus

# `load` builds these anew from the settings, and a user may have changed them since.
SCHEDULES = ("lr_schedule", "_default_schedule")
NORMALIZER_STATISTICS = ("obs_rms", "ret_rms")


class Checkpointer(BaseCallback):
    """Writes a checkpoint at the start, between rollouts when one is due, and at the end, which a signal brings on.

    :param learn_kwargs: What the resumed `learn` must be given.
    """

    model: Any

    def __init__(self, folder: CheckpointFolder, learn_kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.interrupts = Interrupts()
        self._folder, self._learn_kwargs = folder, learn_kwargs

    @override
    def _on_training_start(self) -> None:
        self._write()

    @override
    def _on_rollout_start(self) -> None:
        interval = self.model.checkpoint_interval
        if self.model.num_timesteps // interval > self._last_step // interval:
            self._write()

    @override
    def _on_step(self) -> bool:
        return self.interrupts.pending is None

    @override
    def _on_training_end(self) -> None:
        if self._write() and self.interrupts.pending:
            print(f"Stopped at step {self._last_step}, with a checkpoint in {self._folder.path}", file=sys.stderr)

    def _write(self) -> bool:
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        self._last_step = model.num_timesteps
        try:
            # A saved model leaves these out, as loading it starts a run of its own.
            run = {
                "format_version": migrations.CHECKPOINT_VERSION,
                "checkpoint_interval": model.checkpoint_interval,
                "threads": model._threads.pinned,
                "rngs": {"rng": model.actor.rng, "evaluation_rng": model.actor.evaluation_rng},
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


def restore(model: DQNPlus, folder: CheckpointFolder, replaced: dict[str, Any]) -> dict[str, Any]:
    """Give a model loaded from a checkpoint the rest of its run. Return what its `learn` must be given.

    :param replaced: The `custom_objects` that it was loaded with.
    """
    with files.reading(folder.file, "checkpoint"):
        run = migrations.upgraded_checkpoint(folder.read("run"))
        buffer = folder.read("replay_buffer")
        schedules = {}
        if "learning_rate" not in replaced:
            schedules = pickles.loads(run["schedules"], files.saving_python(folder.file), "learning_rate")
    normalizer = model.get_vec_normalize_env()
    if model.n_envs != run["n_envs"]:
        raise ValueError(f"`env` must hold {run['n_envs']} envs, as the run in {folder.path} did, not {model.n_envs}.")
    if (normalizer is None) != (run["normalizer"] is None):
        has = "have a" if normalizer is None else "have no"
        raise ValueError(f"`env` must {has} VecNormalize, like that of the run in {folder.path}.")

    model.checkpoint_dir, model.checkpoint_interval = folder.path, run["checkpoint_interval"]
    model._checkpoints, model._threads.pinned, model._owes_seeding = folder, run["threads"], False
    for name, rng in run["rngs"].items():
        getattr(model.actor, name).bit_generator.state = rng.bit_generator.state
    for name, schedule in migrations.upgraded_schedules(schedules).items():
        setattr(model, name, replaced.get(name, schedule))
    for weight, is_trainable in zip(model.policy.parameters(), run["trainable"], strict=True):
        weight.requires_grad_(is_trainable)
    if normalizer is not None:
        vars(normalizer).update({name: value for name, value in run["normalizer"].items() if value is not None})
    reason = env_state.restore(model.env, run["envs"])
    buffers.take(model, buffer, folder.file, truncate=bool(reason))
    if reason:
        warnings.warn(f"{reason}. The open episodes end as if by a time limit; all else is kept.", stacklevel=3)
        model._last_obs = None
        with suppress(AttributeError, NotImplementedError):  # Some vector envs cannot be seeded.
            model.env.seed(int(model.actor.rng.integers(2**31)))  # The run's own seed would replay its first episodes.
    generators.set_global_states(run["generators"])
    folder.adopt()
    return run["learn_kwargs"]
