"""Saving a model's buffer, and giving it one that was saved."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from stable_baselines3 import DQN
from stable_baselines3.common.save_util import open_path

from sb3_dqnplus.formats import files, pickles
from sb3_dqnplus.replay import adapter

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


def save(model: DQNPlus, path: files.Source) -> None:
    if not isinstance(path, str | Path):
        pickles.dump(model.replay_buffer, path)
        return
    with open_path(path, "w", model.verbose, "pkl") as file:
        pickles.dump(model.replay_buffer, file)
    files.seal(file.name)


def load(model: DQNPlus, path: files.Source, truncate: bool) -> None:
    path, kept = files.located(path, "pkl"), model.replay_buffer
    try:
        with files.reading(path, "replay buffer"):
            if isinstance(path, Path):
                files.check_seal(path)
            DQN.load_replay_buffer(model, path, truncate_last_traj=False)
    finally:  # A refused buffer leaves the model's own in place.
        buffer, model.replay_buffer = model.replay_buffer, kept
    take(model, buffer, path, truncate)


def take(model: DQNPlus, buffer: Any, source: files.Source, truncate: bool) -> None:
    """Make an unpickled `buffer` the model's, sampled by the model's settings."""
    for name in ("n_envs", "observation_space", "action_space"):
        if getattr(buffer, name) != getattr(model, name):
            raise ValueError(
                f"The buffer in {source} has {name}={getattr(buffer, name)}, "
                f"but this model has {name}={getattr(model, name)}."
            )
    if adapter.is_ours(model.replay_buffer_class) and type(buffer) in adapter.SB3_BUFFERS:
        buffer = adapter.converted(buffer)
    own_class: Any = model.replay_buffer_class
    if type(buffer).__qualname__ == own_class.__qualname__:  # It may be a saved copy of that class.
        buffer.__class__ = own_class
    replay = adapter.Replay(buffer, model._settings.replay)
    adapter.attach(buffer, model.env, model.device, truncate)
    if replay.is_ours and (own := getattr(model.replay_buffer, "logged", None)) and own.n_stored > replay.n_logged:
        buffer.logged = own  # Episodes that a script has added since are not lost.
    if replay.n_logged:
        model._progress.has_demonstrations |= bool(buffer.logged.demonstrations.any())
    if truncate:
        replay.truncate_episodes()
    model.replay_buffer, model._adapter = buffer, replay
