"""ReplayBufferPlus: a ring of transitions that joins streams, stores, a sampler and n-step returns."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from operator import attrgetter
from typing import Any, NoReturn, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus import generators
from sb3_dqnplus.arguments import require_finite, require_instance
from sb3_dqnplus.config import ReplayConfig, clean
from sb3_dqnplus.data import Batch, Steps
from sb3_dqnplus.formats import migrations
from sb3_dqnplus.formats.pickles import Portable
from sb3_dqnplus.replay import freaks, mixing, n_step
from sb3_dqnplus.replay.best_episodes import BestEpisodes
from sb3_dqnplus.replay.samplers import SAMPLERS, Sampler, checked_draw, make_sampler
from sb3_dqnplus.replay.sequences import Sequences, Windows
from sb3_dqnplus.replay.stores import ArrayStore, make_store
from sb3_dqnplus.replay.streams import Streams, contents
from sb3_dqnplus.spaces.actions import EnvActions, stored_dtype
from sb3_dqnplus.spaces.observations import Observations, join, split, split_space

CPU = th.device("cpu")
COLUMNS = ("actions", "rewards", "dones", "timeouts", "off_policy")
# These are in the state dict, or are made anew from it.
CONTENTS = {*COLUMNS, "rng", "_streams", "_stores", "_illegal", "_layouts", "_sampler", "_sampler_settings"}
CONTENTS |= {"_largest_rewards", "_sequences", "default_streams", "_best_episodes"}


def _setting(name: str) -> Any:
    return property(attrgetter(f"config.{name}"), lambda buffer, value: buffer.configure(**{name: value}))


class ReplayBufferPlus(ReplayBuffer):
    """A replay buffer with n-step returns, priorities and compressed images, for any observation space of SB3.

    `optimize_memory_usage` has no effect.

    :param seed: Seeds the buffer's own generator. By default, NumPy's global generator picks the seed.
    :param settings: Those of `ReplayConfig`, which mean what they mean for `DQNPlus`. Here `n_steps` defaults to 3.
    """

    n_steps, gamma, reward_clip, prioritized = map(_setting, ("n_steps", "gamma", "reward_clip", "prioritized"))
    per_alpha, per_beta, per_eps, greedy_fraction = map(
        _setting, ("per_alpha", "per_beta", "per_eps", "greedy_fraction")
    )
    cut_returns, sequence_length, burn_in = map(_setting, ("cut_returns", "sequence_length", "burn_in"))
    # The exponent of the importance weights, once something has moved it from `per_beta`.
    beta: float | None = None
    clips_freaks = False  # As its model's `auto_scale` says.
    default_streams: Sequence[Hashable] | None = None  # Whose steps `add` is given, while a model has many actors.
    may_shrink = False  # If no one chose its size.
    logged: ReplayBufferPlus | None = None  # Its model's logged episodes, which are saved with it.
    demonstrations = np.zeros(0, bool)  # For each slot of such a buffer, whether its action is to be imitated.
    demonstrated_scores: Sequence[float] = ()  # The lowest and the highest of those episodes.

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        n_rows = max(clean("buffer_size", buffer_size) // n_envs, 1)
        # Not ReplayBuffer's constructor, which would allocate its own observation arrays.
        BaseBuffer.__init__(self, n_rows, observation_space, spaces.Discrete(1), device, n_envs)
        self.action_space, self.action_dim = action_space, math.prod(action_space.shape or ())
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.rng = generators.new_generator() if seed is None else np.random.default_rng(seed)
        self.config = ReplayConfig(n_steps=3)
        self.config.update(**settings)
        self._chosen = set(settings)
        self._is_sampler_assigned = False
        self._allocate()
        self._replace_sampler(None, {"n_added": 0})

    def _allocate(self) -> None:
        grid = (self.buffer_size, self.n_envs)
        self.actions = np.zeros((*grid, self.action_dim), self._maybe_cast_dtype(stored_dtype(self.action_space)))
        self.rewards = np.zeros(grid, np.float32)
        self.dones = np.zeros(grid, bool)
        self.timeouts = np.zeros(grid, bool)
        self.off_policy = np.zeros(grid, bool)
        self._largest_rewards = freaks.NONE_YET
        parts = split_space(self.observation_space)
        self._layouts: dict[Any, Any] = {key: (get_obs_shape(part), part.dtype) for key, part in parts.items()}
        self._stores = {key: make_store(self.capacity, *layout) for key, layout in self._layouts.items()}
        self._illegal: ArrayStore | None = None  # Slots that were never given masks hold zeros: all is legal.
        self._streams = Streams(self.capacity)
        self._sequences: Sequences | None = None
        self._best_episodes: BestEpisodes | None = None

    @property
    def capacity(self) -> int:
        """In transitions. SB3's `buffer_size` and `size()` count rows of `n_envs` of them."""
        return self.buffer_size * self.n_envs

    @property
    def n_added(self) -> int:
        """Transitions so far, those that have been overwritten included."""
        return self._streams.n_added

    @property
    def n_stored(self) -> int:
        return min(self._streams.n_added, self.capacity)

    @override
    def reset(self) -> None:
        super().reset()
        self._allocate()
        if self._is_sampler_assigned:
            self._sampler.reset()
        else:
            self._replace_sampler(None, {"n_added": 0})

    def bytes_per_observation_pair(self) -> float:
        """What a transition's observations and masks have taken so far, on average."""
        return sum(store.bytes_per_slot(self.n_stored) for store in (*self._stores.values(), self._illegal) if store)

    def shrink(self, capacity: int) -> None:
        """Hold only about `capacity` transitions, though no fewer than were added. Unwritten slots take no memory."""
        self.buffer_size = min(max(capacity // self.n_envs, self.n_added // self.n_envs + 1), self.buffer_size)
        for name in COLUMNS:
            setattr(self, name, getattr(self, name)[: self.buffer_size])
        self._streams.links = self._streams.links[: self.capacity]
        self._sampler.capacity = self.capacity
        if self._has_plain_sampler:  # As loading would build it.
            self._replace_sampler(None, self._sampler.state_dict())

    def grow(self, capacity: int) -> None:
        """Make room for `capacity` transitions. None may have been overwritten yet."""
        state = self.state_dict() | {"sampler": self.sampler.state_dict()}
        self.buffer_size = capacity // self.n_envs
        self._restore(state)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """After an error, forget the whole episodes that were added within. They must not have overwritten any."""
        n_added, largest_rewards, has_masks = self.n_added, self._largest_rewards, bool(self._illegal)
        try:
            yield
        except BaseException:
            self._streams.n_added = self._sampler.n_added = n_added
            self._largest_rewards, self._illegal = largest_rewards, self._illegal if has_masks else None
            self._move_position()
            raise

    # Settings

    def configure(self, **settings: Any) -> None:
        """Change any settings, keeping the transitions and their priorities. A model that holds the buffer sees it."""
        self.config.update(**settings)
        self._chosen |= settings.keys()
        self.beta = None if "per_beta" in settings else self.beta

    def share_config(self, config: ReplayConfig) -> None:
        """Sample by a model's `config` from now on. Whatever a user chose for this buffer carries over to it."""
        config.update(**{name: getattr(self.config, name) for name in self._chosen})
        self.config, self._chosen = config, set()

    @property
    def sampler(self) -> Sampler:
        """The one that `prioritized` names. Assign another, and it stays until `prioritized` changes."""
        if self._sampler_settings != (self.config.prioritized, self.config.per_alpha):
            is_assigned, is_same = self._is_sampler_assigned, self._sampler_settings[0] == self.config.prioritized
            # A user's sampler may hold more than its state dict.
            is_kept = is_same and (is_assigned or callable(self.config.prioritized))
            self._replace_sampler(self._sampler if is_kept else None, self._sampler.state_dict())
            self._is_sampler_assigned = is_same and is_assigned
        self._sampler.config = self.config
        return self._sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        self._replace_sampler(require_instance("sampler", sampler, Sampler), self._sampler.state_dict())

    @property
    def _has_plain_sampler(self) -> bool:
        return type(self._sampler) in SAMPLERS.values() and not self._is_sampler_assigned

    def _replace_sampler(self, assigned: Sampler | None, state: dict[str, Any]) -> None:
        sampler = assigned or make_sampler(self.capacity, self.rng, self.config)
        sampler.rng, sampler.config = self.rng, self.config
        sampler.load_state_dict(state)
        self._sampler, self._is_sampler_assigned = sampler, assigned is not None
        self._sampler_settings = self.config.prioritized, self.config.per_alpha

    # Adding

    @override
    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
        self.add_steps(Steps(obs, action, reward, next_obs, done, timeouts))

    def add_steps(self, steps: Steps, streams: Sequence[Hashable] | None = None) -> None:
        """Add a step to each of `streams`, which are any names, and by default the numbers of the envs.

        Streams are independent: each goes at its own pace. An n-step return follows one stream, for as long as each
        step starts from the observation that the one before ended on.
        """
        streams = (self.default_streams or range(self.n_envs)) if streams is None else streams
        if not 0 < (count := len(streams)) <= self.capacity:
            raise ValueError(f"A buffer of {self.capacity} transitions cannot take {count} at once.")
        # Everything is checked before anything is written, so a refused step leaves the buffer as it was.
        obs, next_obs = self._checked(steps.observations, count), self._checked(steps.next_observations, count)
        actions = np.asarray(steps.actions).reshape(count, self.action_dim)
        rewards = np.asarray(steps.rewards, np.float32).reshape(count)
        dones = np.asarray(steps.dones, bool).reshape(count)
        timeouts = dones
        if any(dones.tolist()):
            timeouts = dones & np.asarray(self.handle_timeout_termination and steps.timeouts, bool).ravel()
        require_finite(rewards, "The reward from env")
        illegal = self._checked_illegal(steps.masks, steps.next_masks, count)

        sampler, slots = self.sampler, self._slots(self.n_added, count)
        self.actions.reshape(-1, self.action_dim)[slots] = actions
        self.rewards.ravel()[slots], self.dones.ravel()[slots], self.timeouts.ravel()[slots] = rewards, dones, timeouts
        self.off_policy.ravel()[slots] = False
        self._largest_rewards = freaks.largest_with(self._largest_rewards, rewards)
        for key, store in self._stores.items():
            store.write(slots, streams, obs[key], next_obs[key])
        if self._illegal:
            self._illegal.write(slots, streams, *illegal)
        if self.logged and self.logged.demonstrated_scores:
            self._best_episodes = self._best_episodes or BestEpisodes(self._streams)
        gaps = self._streams.add(streams, contents(obs, count), contents(next_obs, count), dones)
        if self._sequences:
            self._sequences.add(gaps)
        if self._best_episodes:
            self._best_episodes.add(streams, gaps, rewards, dones)
        sampler.add(count)
        self._move_position()

    def add_masks(self, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Give masks to the steps just added. SB3's `add`, which a subclass may override, has no place for them."""
        illegal = self._checked_illegal(masks, next_masks, count := len(masks))
        assert self._illegal
        self._illegal.write(self._slots(self.n_added - count, count), (), *illegal)

    def add_states(self, states: np.ndarray) -> None:
        """Give the steps just added the states, a row for each, that a recurrent network had before it saw them."""
        if self.config.sequence_length:
            self._indexed().add_states(states, self.config.sequence_length)

    def _indexed(self) -> Sequences:
        self._sequences = self._sequences or Sequences(self._streams)
        return self._sequences

    def _slots(self, first_number: int, count: int) -> slice | np.ndarray:
        first = first_number % (capacity := self.capacity)
        return slice(first, first + count) if first + count <= capacity else (first + np.arange(count)) % capacity

    def _move_position(self) -> None:
        n_rounds, self.pos = divmod(self._streams.n_added // self.n_envs, self.buffer_size)
        self.full = n_rounds > 0

    def _checked(self, observations: Any, count: int) -> dict[str | None, np.ndarray]:
        parts = {}
        for key, (shape, dtype) in self._layouts.items():
            part = np.asarray(observations if key is None else observations[key]).reshape(count, *shape)
            require_finite(part, "The observation from env" if key is None else f"Observation {key!r} from env")
            parts[key] = np.asarray(part, dtype)
        return parts

    def _checked_illegal(self, masks: Any, next_masks: Any, count: int) -> list[Any]:
        if masks is None and next_masks is None:
            return [False, False]
        self._illegal = self._illegal or self._new_mask_store()
        shape = count, *self._illegal.slot_shape
        return [False if side is None else np.logical_not(side).reshape(shape) for side in (masks, next_masks)]

    def _new_mask_store(self) -> ArrayStore:
        return ArrayStore(self.capacity, (EnvActions(self.action_space).n_flags,), bool)

    def truncate_episodes(self, streams: Iterable[Hashable] | None = None) -> None:
        """End the open episodes of `streams`, or of all, as a time limit would. Call it at a reset with no `done`."""
        for slot in self._streams.cut(streams):
            if not self.dones.flat[slot]:
                self.dones.flat[slot] = self.timeouts.flat[slot] = True

    # Sampling

    @override
    @np.errstate(under="ignore")
    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Batch:  # type: ignore[override]
        """Draw `batch_size` transitions, or with a `sequence_length`, enough sequences to give that many.

        :param env: Normalizes their observations and rewards.
        """
        if not (self.n_added or self.logged):
            raise ValueError("Cannot sample from an empty replay buffer.")
        count, logged = math.ceil(batch_size / (self.config.sequence_length or 1)), self.logged
        if not logged or not (n_logged := mixing.n_logged_draws(count, logged.n_stored, self.n_stored, self.rng)):
            return self._draw(count, env)
        vars(logged).update({name: getattr(self, name) for name in ("config", "device", "rng", "beta", "clips_freaks")})
        logged.sampler.rng = self.rng
        batch = mixing.as_logged(logged._draw(n_logged, env), logged.demonstrations)
        return batch if n_logged == count else mixing.mixed(self._draw(count - n_logged, env), batch)

    def _draw(self, count: int, env: VecNormalize | None) -> Batch:
        """`count` of its own transitions, or of its sequences."""
        sampler, length = self.sampler, self.config.sequence_length
        drawn = sampler.draw(count, self.config.per_beta if self.beta is None else self.beta)
        slots, weights = drawn if type(sampler) in SAMPLERS.values() else checked_draw(sampler, drawn)
        if not length:
            return self._batch(slots, weights, env, self.config.n_steps)
        windows = self._indexed().around(slots, self.dones, self.config, self.rng)
        weights = np.tile(weights * windows.are_whole, length)
        return self._batch(windows.slots.take(windows.rows), weights, env, self.config.n_steps, windows)

    @np.errstate(under="ignore")
    def transitions(
        self, indices: np.ndarray | list[int], env: VecNormalize | None = None, n_steps: int | None = None
    ) -> Batch:
        """The transitions at `indices`, which count slots as `Batch.indices` does: for `add`, `row * n_envs + env`.

        :param n_steps: Rewards to sum, if not the buffer's own number.
        """
        slots = self._checked_slots(np.asarray(indices))
        return self._batch(slots, np.ones(len(slots)), env, n_steps or self.config.n_steps)

    _get_samples = transitions  # type: ignore[assignment]

    @property
    def observations(self) -> NoReturn:  # type: ignore[override]
        raise AttributeError("ReplayBufferPlus compresses observations: read them with `transitions(indices)`.")

    next_observations = observations

    def _checked_slots(self, slots: np.ndarray) -> np.ndarray:
        if slots.min() < 0 or slots.max() >= self.n_stored:
            raise ValueError(f"`indices` must be from 0 to {self.n_stored - 1}, not {slots}.")
        return slots

    def _batch(
        self,
        slots: np.ndarray,
        weights: np.ndarray,
        env: VecNormalize | None,
        n_steps: int,
        windows: Windows | None = None,
    ) -> Batch:
        cuts = self.off_policy if self.config.cut_returns else None
        following, last = n_step.windows(slots, self._streams.links, self.dones, n_steps, cuts)
        last = last if windows is None else np.minimum(last, windows.n_left)
        rewards = self.rewards.take(following)
        rewards = self._normalize_reward(
            freaks.clipped(rewards, self._largest_rewards) if self.clips_freaks else rewards, env
        )
        if (clip := self.config.reward_clip) is not None:
            rewards = rewards.clip(-clip, clip)
        returns, discounts = n_step.discounted_sums(rewards, last, self.config.gamma)
        last_slots = following[np.arange(len(last)), last]
        terminated = self.dones.take(last_slots) & ~self.timeouts.take(last_slots)

        if windows is None:
            obs, next_obs = self._read(slots, last_slots, env)
        else:
            firsts, rests = map(split, self._read(windows.slots[0], windows.slots.ravel(), env))
            histories = {key: np.concatenate([firsts[key], rests[key]]) for key in firsts}
            next_rows = windows.rows + (last + 1) * len(windows.states)
            obs, next_obs = (join({key: histories[key][at] for key in histories}) for at in (windows.rows, next_rows))
        columns = (
            obs,
            self.actions.reshape(-1, self.action_dim).take(slots, axis=0),
            next_obs,
            *np.array([terminated, returns, discounts, weights], np.float32)[:, :, None],
        )
        are_plain = self.device == CPU and not isinstance(columns[0], dict)
        batch = Batch._make([*map(th.from_numpy if are_plain else self._as_tensors, columns), slots])
        batch.sampled_at = self.n_added
        if self._illegal:
            batch.masks, batch.next_masks = (self._as_tensors(~side) for side in self._illegal.read(slots, last_slots))
        if self._best_episodes and self.logged and (scores := self.logged.demonstrated_scores):
            batch.imitation = self._as_tensors(np.float32(self._best_episodes.include(slots[:, None], scores)))
        if self.action_dim > 1 and not batch.actions.is_floating_point():
            batch = batch._replace(actions=batch.actions.long())
        if windows:
            of_sequences = join(histories), windows.states, windows.rows, next_rows
            batch.histories, batch.states, batch.rows, batch.next_rows = map(self._as_tensors, of_sequences)
            actions = self.actions.reshape(-1, self.action_dim).take(windows.slots.ravel(), axis=0)
            batch.history_actions, batch.first_rewards = map(self._as_tensors, (actions, np.float32(rewards[:, :1])))
        return batch

    def _read(self, slots: np.ndarray, next_slots: np.ndarray, env: VecNormalize | None) -> tuple[Any, Any]:
        """The observations before the steps of `slots`, and after those of `next_slots`."""
        obs, next_obs = {}, {}
        for key, store in self._stores.items():
            obs[key], next_obs[key] = store.read(slots, next_slots)
        return self._normalize_obs(join(obs), env), self._normalize_obs(join(next_obs), env)

    def _as_tensors(self, values: Observations) -> Any:
        if isinstance(values, dict):
            return {key: self._as_tensors(part) for key, part in values.items()}
        return th.from_numpy(values).to(self.device)

    def update_priorities(
        self, indices: np.ndarray | th.Tensor, priorities: np.ndarray | th.Tensor, sampled_at: int | None = None
    ) -> None:
        """Give sampled transitions new priorities, such as their TD errors. The absolute value counts.

        :param sampled_at: The batch's attribute of that name. With it, slots overwritten since then are left alone.
        """
        slots, values = (
            (array.numpy(force=True) if isinstance(array, th.Tensor) else np.asarray(array)).ravel()
            for array in (indices, priorities)
        )
        if len(slots) != len(values):
            raise ValueError(f"Got {len(slots)} indices but {len(values)} priorities.")
        if self.logged:
            self.logged.update_priorities(~slots[slots < 0], values[slots < 0])
            slots, values = slots[slots >= 0], values[slots >= 0]
        if sampled_at is not None:
            is_intact = (slots - sampled_at) % self.capacity >= self.n_added - sampled_at
            slots, values = slots[is_intact], values[is_intact]
        if len(slots):
            values = np.abs(values, dtype=np.float32)
            require_finite(values, "Priority")
            self.sampler.update(self._checked_slots(slots), values + self.config.per_eps)

    def mark_off_policy(self, indices: np.ndarray, are_off_policy: np.ndarray) -> None:
        """Say which sampled actions the policy would no longer take. With `cut_returns`, no return runs into one."""
        if self.logged:
            self.logged.mark_off_policy(~indices[indices < 0], are_off_policy[indices < 0])
            indices, are_off_policy = indices[indices >= 0], are_off_policy[indices >= 0]
        self.off_policy.ravel()[indices] = are_off_policy

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """The filled slots as plain data, shared rather than copied. A sampler of the user's own is kept whole."""
        sampler, n_stored = self.sampler, self.n_stored
        return {
            "columns": {name: getattr(self, name).reshape(self.capacity, -1)[:n_stored] for name in COLUMNS},
            "stores": {key: store.state_dict(n_stored) for key, store in self._stores.items()},
            "illegal": self._illegal and self._illegal.state_dict(n_stored),
            "largest_rewards": self._largest_rewards,
            "streams": self._streams.state_dict(),
            "sequences": self._sequences and self._sequences.state_dict(),
            "best_episodes": self._best_episodes and self._best_episodes.state_dict(n_stored),
            "sampler": sampler.state_dict() if self._has_plain_sampler else Portable(sampler),
            "is_sampler_assigned": self._is_sampler_assigned,
            "rng": self.rng,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restore(deepcopy(state))

    def _restore(self, state: dict[str, Any]) -> None:
        """This takes over the objects in `state`."""
        self._allocate()
        for name, column in state["columns"].items():
            getattr(self, name).reshape(self.capacity, -1)[: len(column)] = column
        for key, store in self._stores.items():
            store.load_state_dict(state["stores"][key])
        if state["illegal"]:
            self._illegal = self._new_mask_store()
            self._illegal.load_state_dict(state["illegal"])
        self._largest_rewards = state["largest_rewards"]
        if state["sequences"]:  # While the streams are empty, there is nothing for it to work out.
            self._indexed().load_state_dict(state["sequences"])
        if state["best_episodes"]:
            self._best_episodes = BestEpisodes(self._streams)
            self._best_episodes.load_state_dict(state["best_episodes"])
        self._streams.load_state_dict(state["streams"])
        self._move_position()
        self.rng, sampler = state["rng"], state["sampler"]
        if isinstance(sampler, Sampler):
            self._sampler, self._is_sampler_assigned, sampler.rng = sampler, state["is_sampler_assigned"], self.rng
            self._sampler_settings = self.config.prioritized, self.config.per_alpha
        else:
            self._replace_sampler(None, sampler)

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that saved buffers do not depend on the classes of our parts."""
        attributes = {name: value for name, value in vars(self).items() if name not in CONTENTS}
        settings = dict(vars(attributes.pop("config")))
        return {
            "format_version": migrations.BUFFER_VERSION,
            "attributes": attributes | {"_chosen": set()},
            "settings": Portable(settings) if callable(settings["prioritized"]) else settings,
            "state": self.state_dict(),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = migrations.upgraded_buffer(saved)
        vars(self).update(saved["attributes"], config=ReplayConfig.of_clean(saved["settings"]))
        self._restore(saved["state"])
