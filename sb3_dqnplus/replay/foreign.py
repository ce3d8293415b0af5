"""Working with replay buffers that are not ours."""

from operator import itemgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_dqnplus.batch import Batch
from sb3_dqnplus.parts import join, split
from sb3_dqnplus.replay.buffer import SETTINGS, ReplayBufferPlus

SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
FEATURES_OFF = {"n_steps": 1, "prioritized": False, "reward_clip": None}
# Beta is left out: it changes at every step, and the model sets it itself.
_settings_of = itemgetter(*(name for name in SETTINGS if name != "per_beta"))


def buffer_settings(buffer_class: type[ReplayBuffer], settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a model's `settings` that `buffer_class` takes, or a ValueError if it cannot honour one."""
    if issubclass(buffer_class, ReplayBufferPlus):
        return {name: settings[name] for name in SETTINGS}
    takes = ("n_steps", "gamma") if issubclass(buffer_class, NStepReplayBuffer) else ()
    for name, off in FEATURES_OFF.items():
        if settings[name] != off and name not in takes:
            raise ValueError(
                f"{buffer_class.__name__} cannot give `{name}={settings[name]!r}`. Pass `{name}={off}`, "
                "or use a subclass of ReplayBufferPlus as `replay_buffer_class`."
            )
    return {name: settings[name] for name in takes}


def configure(buffer: ReplayBuffer, settings: dict[str, Any]) -> None:
    """Make `buffer` sample by a model's `settings`."""
    if not isinstance(buffer, ReplayBufferPlus):
        vars(buffer).update(buffer_settings(type(buffer), settings))
    elif _settings_of(settings) != _settings_of(vars(buffer)):
        buffer.configure(**buffer_settings(type(buffer), settings))


def as_batch(samples: Any, gamma: float) -> Batch:
    """Complete SB3's samples with the fields that they lack."""
    if isinstance(samples, Batch):
        return samples
    ones = th.ones_like(samples.rewards)
    discounts = gamma * ones if samples.discounts is None else samples.discounts
    return Batch(*samples[:5], discounts, ones, np.arange(len(ones)))  # type: ignore[call-arg]


def attach(buffer: ReplayBuffer, env: Any, device: th.device) -> None:
    """Give an unpickled buffer what it needs of its model."""
    buffer.device = device
    if isinstance(buffer, HerReplayBuffer) and buffer.env is None:
        buffer.set_env(env)


def truncate_episodes(buffer: ReplayBuffer) -> None:
    """Keep n-step returns from running across a reset of the envs that came with no `done`."""
    if isinstance(buffer, ReplayBufferPlus | NStepReplayBuffer):
        ReplayBufferPlus.truncate_episodes(buffer)  # type: ignore[arg-type]


def converted(source: Any) -> ReplayBufferPlus:
    """A ReplayBufferPlus with the transitions of one of `SB3_BUFFERS`."""

    def at(observations: Any, row: int) -> Any:
        return join({key: part[row] for key, part in split(observations).items()})

    destination = ReplayBufferPlus(
        source.buffer_size * source.n_envs,
        source.observation_space,
        source.action_space,
        source.device,
        source.n_envs,
    )
    rows = np.arange(source.pos - source.size(), source.pos) % source.buffer_size
    if source.optimize_memory_usage and source.full:
        rows = rows[1:]  # The newest row's next observation has overwritten the oldest row's observation.
    for row in rows:
        if source.optimize_memory_usage:
            after = at(source.observations, (row + 1) % source.buffer_size)
        else:
            after = at(source.next_observations, row)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in source.timeouts[row]]
        destination.add(
            at(source.observations, row), after, source.actions[row], source.rewards[row], source.dones[row], infos
        )
    return destination
