"""The one place that tells our buffer from those of SB3 and other libraries."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus.config import ReplayConfig
from sb3_dqnplus.data import Batch, Steps
from sb3_dqnplus.replay import logged, room
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.replay.samplers import ProportionalSampler, Sampler
from sb3_dqnplus.spaces.observations import join, split

SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
# What other libraries call the sampled slots.
INDEX_NAMES = ("indices", "leaf_nodes_indices", "batch_inds", "indexes", "idxes")


def is_ours(buffer_class: Any) -> bool:
    return issubclass(buffer_class, ReplayBufferPlus)


def has_priorities(buffer_class: Any) -> bool:
    return hasattr(buffer_class, "update_priorities")


def arguments_for(buffer_class: Any, config: ReplayConfig) -> dict[str, Any]:
    """Those settings that `buffer_class` takes, or a ValueError if it cannot honour one."""
    if is_ours(buffer_class):
        return dict(vars(config))
    takes = ("n_steps", "gamma") if issubclass(buffer_class, NStepReplayBuffer) else ()
    possible: dict[str, list] = {
        "n_steps": [1],
        "prioritized": [False, has_priorities(buffer_class)],
        "reward_clip": [None],
        "cut_returns": [False],
    }
    if config.sequence_length:
        raise ValueError(
            f"{buffer_class.__name__} cannot give the sequences that an LSTM policy learns from. "
            "Use a subclass of ReplayBufferPlus as `replay_buffer_class`."
        )
    for name, values in possible.items():
        if getattr(config, name) not in values and name not in takes:
            raise ValueError(
                f"{buffer_class.__name__} cannot give `{name}={getattr(config, name)!r}`. Pass `{name}={values[0]}`, "
                "or use a subclass of ReplayBufferPlus as `replay_buffer_class`."
            )
    return {name: getattr(config, name) for name in takes}


class Replay:
    """Any SB3 buffer, as the loop needs it, sampled by `config`."""

    def __init__(self, buffer: Any, config: ReplayConfig) -> None:
        self.buffer, self._config = buffer, config
        self.is_ours = isinstance(buffer, ReplayBufferPlus)
        self._configure()

    def _configure(self) -> None:
        if not self.is_ours:
            vars(self.buffer).update(arguments_for(type(self.buffer), self._config))
        elif self.buffer.config is not self._config:  # It is new to this model, or another model uses it too.
            self.buffer.share_config(self._config)

    @property
    def n_stored(self) -> int:
        return self.buffer.n_stored + self.n_logged if self.is_ours else self.buffer.size() * self.buffer.n_envs

    @property
    def n_logged(self) -> int:
        return self.buffer.logged.n_stored if self.is_ours and self.buffer.logged else 0

    @property
    def has_logged_masks(self) -> bool:
        return bool(self.n_logged) and self.buffer.logged.transitions([0]).masks is not None

    @property
    def n_added(self) -> int:
        """Other buffers stop counting when they are full."""
        return self.buffer.n_added + self.n_logged if self.is_ours else self.n_stored

    @property
    def uses_beta(self) -> bool:
        return self.is_ours and isinstance(self.buffer.sampler, ProportionalSampler)

    def require_ours(self, deed: str, advice: str = "Use") -> None:
        if not self.is_ours:
            raise ValueError(
                f"{type(self.buffer).__name__} cannot {deed}. "
                f"{advice} a subclass of ReplayBufferPlus as `replay_buffer_class`."
            )

    def require_room_for_sequences(self, n_actors: int) -> None:
        """A sequence whose start has been overwritten cannot be learned from."""
        config, buffer = self._config, self.buffer
        least = 2 * (config.burn_in + config.sequence_length) * max(n_actors, 1) if config.sequence_length else 0
        if buffer.buffer_size < least:
            raise ValueError(
                f"`buffer_size` must be at least {least * buffer.n_envs}, not {buffer.capacity}, to hold two sequences "
                "of `burn_in + sequence_length` steps for each env."
            )

    def add_episodes(self, episodes: Iterable[Steps], are_demonstrations: bool, n_episodes: int) -> int:
        self.require_ours("keep logged episodes")
        return logged.add(self.buffer, episodes, are_demonstrations, n_episodes)

    def seed(self, rng: np.random.Generator) -> None:
        if self.is_ours:
            self.buffer.rng.bit_generator.state = rng.spawn(1)[0].bit_generator.state

    def sample(
        self, batch_size: int, normalizer: VecNormalize | None, beta: float, gamma: float | None, clips_freaks: bool
    ) -> Batch:
        """:param gamma: For this batch alone, in place of the setting."""
        self._configure()
        if self.is_ours:
            self.buffer.beta, self.buffer.clips_freaks = beta, clips_freaks
        if gamma is None:
            samples = self.buffer.sample(batch_size, env=normalizer)
        else:
            samples = self._sample_with(gamma, batch_size, normalizer)
        return samples if isinstance(samples, Batch) else self._completed(samples)

    def _sample_with(self, gamma: float, batch_size: int, normalizer: VecNormalize | None) -> Any:
        self.require_ours("give a `gamma_warmup`", "Pass `gamma_warmup=0`, or use")
        settings = vars(self._config)
        own, settings["gamma"] = settings["gamma"], gamma
        try:
            return self.buffer.sample(batch_size, env=normalizer)
        finally:
            settings["gamma"] = own

    def _completed(self, samples: Any) -> Batch:
        ones = th.ones_like(samples.rewards)
        discounts, weights = getattr(samples, "discounts", None), getattr(samples, "weights", None)
        indices = next((getattr(samples, name) for name in INDEX_NAMES if hasattr(samples, name)), None)
        if indices is None and self._config.prioritized:
            raise ValueError(
                f"The samples of {type(self.buffer).__name__} have no `indices` to give new priorities to. "
                "Add that field, or pass `prioritized=False`."
            )
        return Batch(
            **{name: getattr(samples, name) for name in Batch._fields[:5]},
            discounts=self._config.gamma * ones if discounts is None else discounts,
            weights=ones if weights is None else th.as_tensor(weights).to(ones).reshape(-1, 1),
            indices=np.arange(len(ones)) if indices is None else indices,
        )

    def update_priorities(self, batch: Batch, priorities: np.ndarray, progress_remaining: float) -> None:
        if self.is_ours:
            if self._config.prioritized or type(self.buffer.sampler) is not Sampler:
                self.buffer.update_priorities(batch.indices, priorities)
        elif self._config.prioritized:
            takes_progress = "progress_remaining" in inspect.signature(self.buffer.update_priorities).parameters
            self.buffer.update_priorities(batch.indices, priorities, *[progress_remaining] * takes_progress)

    def mark_off_policy(self, batch: Batch, are_off_policy: np.ndarray) -> None:
        if self._config.cut_returns and batch.sampled_at is not None:  # A subclass's own samples may name no slots.
            self.buffer.mark_off_policy(batch.indices, are_off_policy)

    def keep_fitting(self, n_new: int) -> None:
        if self.is_ours:
            room.keep_fitting(self.buffer, n_new)

    def truncate_episodes(self) -> None:
        """Keep returns from running across a reset of the envs that came with no `done`."""
        buffer = self.buffer
        if self.is_ours:
            buffer.truncate_episodes()
        elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
            newest = buffer.pos - 1
            buffer.timeouts[newest, buffer.dones[newest] == 0] = buffer.dones[newest] = True


def attach(buffer: ReplayBuffer, env: Any, device: th.device, truncate: bool) -> None:
    """Give an unpickled buffer what it needs of its model."""
    buffer.device = device
    if isinstance(buffer, HerReplayBuffer):
        if buffer.env is None:
            buffer.set_env(env)
        if truncate:
            buffer.truncate_last_trajectory()


def converted(source: Any) -> ReplayBufferPlus:
    """A ReplayBufferPlus with the transitions of one of `SB3_BUFFERS`."""

    def at(observations: Any, row: int) -> Any:
        return join({key: part[row] for key, part in split(observations).items()})

    capacity = source.buffer_size * source.n_envs
    buffer = ReplayBufferPlus(capacity, source.observation_space, source.action_space, source.device, source.n_envs)
    rows = np.arange(source.pos - source.size(), source.pos) % source.buffer_size
    if source.optimize_memory_usage and source.full:
        rows = rows[1:]  # The newest row's next observation has overwritten the oldest row's observation.
    for row in rows:
        if source.optimize_memory_usage:
            next_obs = at(source.observations, (row + 1) % source.buffer_size)
        else:
            next_obs = at(source.next_observations, row)
        actions, rewards, dones, timeouts = (
            column[row] for column in (source.actions, source.rewards, source.dones, source.timeouts)
        )
        buffer.add_steps(Steps(at(source.observations, row), actions, rewards, next_obs, dones, timeouts))
    return buffer
