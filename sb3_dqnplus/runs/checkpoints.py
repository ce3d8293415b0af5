"""What a checkpoint holds of a model and its envs beyond SB3's zip, and how that is put back."""

import json
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
from stable_baselines3.common.save_util import is_json_serializable

from sb3_dqnplus import generators
from sb3_dqnplus.env_state.keeper import EnvKeeper
from sb3_dqnplus.formats import files, migrations, pickles
from sb3_dqnplus.runs.folder import RunFolder
from sb3_dqnplus.runs.settings import SCHEDULES, TRAINABLE, own_attributes
from sb3_dqnplus.saving import buffers, normalization

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


def _is_altered_by_json(value: Any) -> bool:
    return isinstance(value, dict) and is_json_serializable(value) and json.loads(json.dumps(value)) != value


def capture(model: DQNPlus) -> dict[str, Any]:
    """A saved model leaves these out, as loading it starts a run of its own."""
    normalizer = model.get_vec_normalize_env()
    return {
        "format_version": migrations.CHECKPOINT_VERSION,
        "checkpoint_interval": model.checkpoint_interval,
        "threads": model._threads.pinned,
        "rngs": {"rng": model.actor.rng, "evaluation_rng": model.actor.evaluation_rng},
        "schedules": cloudpickle.dumps({name: getattr(model, name) for name in SCHEDULES}),
        "trainable": [weight.requires_grad for weight in model.policy.parameters()],
        "n_envs": model.n_envs,
        "env_calls": model._env_calls.calls(),
        # SB3 writes these as JSON, which would turn their keys into text.
        "dicts": {name: each for name, each in own_attributes(model).items() if _is_altered_by_json(each)},
        "normalizer": normalizer and {name: vars(normalizer).get(name) for name in normalization.STATISTICS},
        "generators": generators.global_states(),
    }


def read(folder: RunFolder) -> dict[str, Any]:
    with files.reading(folder.checkpoint, "checkpoint"):
        return migrations.upgraded_checkpoint(folder.read("run"))


def require_same_envs(model: DQNPlus, folder: RunFolder, saved: dict[str, Any]) -> None:
    if model.n_envs != saved["n_envs"]:
        raise ValueError(
            f"`env` must hold {saved['n_envs']} envs, as the run in {folder.path} did, not {model.n_envs}."
        )
    if (has_none := model.get_vec_normalize_env() is None) != (saved["normalizer"] is None):
        has = "have a" if has_none else "have no"
        raise ValueError(f"`env` must {has} VecNormalize, like that of the run in {folder.path}.")


def restore_replaced(model: DQNPlus, folder: RunFolder, saved: dict[str, Any], names: Collection[str]) -> None:
    """Put back those of the schedules and frozen weights that `names` holds, which a user may have set by hand."""
    if set(names) & set(SCHEDULES):
        with files.reading(folder.checkpoint, "checkpoint"):
            schedules = pickles.loads(saved["schedules"], files.saving_python(folder.checkpoint), "learning_rate")
        for name, schedule in migrations.upgraded_schedules(schedules).items():
            if name in names:
                setattr(model, name, schedule)
    if TRAINABLE in names:
        for weight, is_trainable in zip(model.policy.parameters(), saved["trainable"], strict=True):
            weight.requires_grad_(is_trainable)


def restore_statistics(model: DQNPlus, saved: dict[str, Any]) -> None:
    if normalizer := model.get_vec_normalize_env():
        vars(normalizer).update({name: each for name, each in (saved["normalizer"] or {}).items() if each is not None})


def restore_experience(model: DQNPlus, folder: RunFolder, saved: dict[str, Any], keeper: EnvKeeper) -> None:
    """The buffer, the envs and the generators."""
    with files.reading(folder.checkpoint, "checkpoint"):
        buffer = folder.read("replay_buffer")
    model._threads.pinned, model._owes_seeding = saved["threads"], False
    vars(model).update(saved["dicts"])
    model._env_calls.load(saved["env_calls"])
    for name, rng in saved["rngs"].items():
        getattr(model.actor, name).bit_generator.state = rng.bit_generator.state
    reason, edited = keeper.restore(saved["envs"])
    restore_statistics(model, saved)
    buffers.take(model, buffer, folder.checkpoint, truncate=bool(reason))
    if edited:
        print(f"The env keeps its new `{'`, `'.join(edited)}`, which the run had not changed.", file=sys.stderr)
    if reason:
        message = f"{reason}. The open episodes end as if by a time limit; all else is kept."
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))
        model._last_obs = None
        with suppress(AttributeError, NotImplementedError):  # Some vector envs cannot be seeded.
            model.env.seed(int(model.actor.rng.integers(2**31)))  # The run's own seed would replay its first episodes.
    generators.set_global_states(saved["generators"])
