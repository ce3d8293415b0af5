"""ReplayBufferPlus: a ring of transitions that joins stores, a sampler and n-step returns."""

from typing import Any, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus.arguments import clean, require_finite
from sb3_dqnplus.batch import Batch, MaskedBatch
from sb3_dqnplus.files import require_known_format
from sb3_dqnplus.parts import Observations, join, split, split_space
from sb3_dqnplus.replay import n_step
from sb3_dqnplus.replay.samplers import GreedySampler, ProportionalSampler, RankSampler, UniformSampler
from sb3_dqnplus.replay.stores import ArrayStore, make_store

FORMAT_VERSION = 2
# The arguments that say how to sample. They can change at any time, as nothing stored depends on them.
SETTINGS = ("n_steps", "gamma", "reward_clip", "prioritized", "per_alpha", "per_beta", "per_eps", "greedy_fraction")
COLUMNS = ("actions", "rewards", "dones", "timeouts")


class ReplayBufferPlus(ReplayBuffer):
    """A replay buffer with n-step returns, priorities and compressed images, for any observation space of SB3.

    The keyword-only arguments mean what they mean for `DQNPlus`. `optimize_memory_usage` has no effect.

    :param seed: Seeds the buffer's own generator. By default, NumPy's global generator picks the seed.
    """

    n_steps: int
    gamma: float
    reward_clip: float | None
    prioritized: bool | str
    per_alpha: float
    per_beta: float
    per_eps: float
    greedy_fraction: float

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
        n_steps: int = 3,
        gamma: float = 0.99,
        reward_clip: float | None = None,
        prioritized: bool | str = True,
        per_alpha: float = 0.6,
        per_beta: float = 0.4,
        per_eps: float = 1e-6,
        greedy_fraction: float = 0.6,
        seed: int | None = None,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in SETTINGS}
        n_rows = max(clean("buffer_size", buffer_size) // n_envs, 1)
        # Not ReplayBuffer's constructor, which would allocate its own observation arrays.
        BaseBuffer.__init__(self, n_rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.rng = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
        self._allocate()
        self.sampler = UniformSampler(n_rows * n_envs, self.rng)
        self.configure(**settings)

    def _allocate(self) -> None:
        grid = (self.buffer_size, self.n_envs)
        self.actions = np.zeros((*grid, self.action_dim), self._maybe_cast_dtype(self.action_space.dtype))
        self.rewards = np.zeros(grid, np.float32)
        self.dones = np.zeros(grid, bool)
        self.timeouts = np.zeros(grid, bool)
        parts = split_space(self.observation_space)
        self._shapes = {key: (self.n_envs, *get_obs_shape(part)) for key, part in parts.items()}
        self._stores = {key: make_store(*grid, self._shapes[key][1:], part.dtype) for key, part in parts.items()}
        self._illegal: ArrayStore | None = None  # Rows that were never given masks hold zeros: all is legal.

    def configure(self, **settings: Any) -> None:
        """Change any of the keyword-only arguments but `seed`, keeping the transitions and their priorities."""
        if unknown := settings.keys() - set(SETTINGS):
            raise ValueError(f"Unknown settings {sorted(unknown)}: choose from {SETTINGS}.")
        before = self._sampler_settings()
        vars(self).update({name: clean(name, value) for name, value in settings.items()})
        if self._sampler_settings() != before:
            self._build_sampler(self.sampler.state())

    def _sampler_settings(self) -> list:
        return [vars(self).get(name) for name in ("prioritized", "per_alpha", "greedy_fraction")]

    def _build_sampler(self, state: dict[str, Any]) -> None:
        capacity = self.buffer_size * self.n_envs
        if not self.prioritized:
            self.sampler = UniformSampler(capacity, self.rng)
        elif self.prioritized == "greedy":
            self.sampler = GreedySampler(capacity, self.rng, self.greedy_fraction)
        elif self.prioritized == "rank":
            self.sampler = RankSampler(capacity, self.rng, self.per_alpha)
        else:
            self.sampler = ProportionalSampler(capacity, self.rng, self.per_alpha)
        self.sampler.restore(state)

    def reset(self) -> None:
        super().reset()
        self._allocate()
        self._build_sampler({"n_added": 0})

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        # Everything is checked before anything is written, so a refused step leaves the buffer as it was.
        before, after = self._checked_parts(obs), self._checked_parts(next_obs)
        action = np.asarray(action).reshape(self.n_envs, self.action_dim)
        reward = np.asarray(reward, np.float32).reshape(self.n_envs)
        done = np.asarray(done, bool).reshape(self.n_envs)
        require_finite(reward, "The reward from env")

        row = self.pos
        timeouts = [self.handle_timeout_termination and info.get("TimeLimit.truncated", False) for info in infos]
        self.timeouts[row], self.actions[row], self.rewards[row], self.dones[row] = timeouts, action, reward, done
        for key, store in self._stores.items():
            store.write(row, before[key], after[key])
        if self._illegal:
            self._illegal.write(row, np.zeros(1, bool), np.zeros(1, bool))
        self.sampler.add(self.n_envs)
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def add_masks(self, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Say which actions were legal before and after the step just added, as (envs, actions) booleans."""
        self._illegal = self._illegal or self._new_mask_store()
        self._illegal.write((self.pos - 1) % self.buffer_size, np.logical_not(masks), np.logical_not(next_masks))

    def _new_mask_store(self) -> ArrayStore:
        return ArrayStore(self.buffer_size, self.n_envs, (int(self.action_space.n),), bool)  # type: ignore[attr-defined]

    def _checked_parts(self, observations: Any) -> dict[str | None, np.ndarray]:
        parts = dict(split(observations))
        for key, shape in self._shapes.items():
            parts[key] = np.asarray(parts[key]).reshape(shape)
            require_finite(parts[key], "The observation from env" if key is None else f"Observation {key!r} from env")
        return parts

    def truncate_episodes(self) -> None:
        """End the open episodes as a time limit would. Call it whenever the envs are reset without a `done`."""
        if self.size():
            newest = self.pos - 1
            self.timeouts[newest, self.dones[newest] == 0] = True
            self.dones[newest] = True

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Batch:  # type: ignore[override]
        """Draw `batch_size` transitions. If `env` is given, it normalizes their observations and rewards."""
        if not self.size():
            raise ValueError("Cannot sample from an empty replay buffer.")
        return self._batch(*self.sampler.draw(batch_size, self.per_beta), env, self.n_steps)

    def transitions(
        self, indices: np.ndarray | list[int], env: VecNormalize | None = None, n_steps: int | None = None
    ) -> Batch:
        """The transitions at `indices`, which count slots as `Batch.indices` does: `row * n_envs + env`.

        :param n_steps: Rewards to sum, if not the buffer's own number.
        """
        slots = self._checked_slots(np.asarray(indices))
        return self._batch(slots, np.ones(len(slots)), env, n_steps or self.n_steps)

    _get_samples = transitions  # type: ignore[assignment]

    @property
    def observations(self) -> NoReturn:  # type: ignore[override]
        raise AttributeError("ReplayBufferPlus compresses observations: read them with `transitions(indices)`.")

    next_observations = observations

    def _checked_slots(self, slots: np.ndarray) -> np.ndarray:
        if slots.min() < 0 or slots.max() >= self.sampler.size:
            raise ValueError(f"`indices` must be from 0 to {self.sampler.size - 1}, not {slots}.")
        return slots

    def _batch(self, slots: np.ndarray, weights: np.ndarray, env: VecNormalize | None, n_steps: int) -> Batch:
        following, last = n_step.windows(slots, self.dones, (self.pos - 1) % self.buffer_size, n_steps)
        rewards = self._normalize_reward(self.rewards.take(following), env)
        if self.reward_clip is not None:
            rewards = rewards.clip(-self.reward_clip, self.reward_clip)
        returns, discounts = n_step.discounted_sums(rewards, last, self.gamma)
        last_slots = (slots + last * self.n_envs) % self.dones.size
        terminated = self.dones.take(last_slots) & ~self.timeouts.take(last_slots)

        before, after = {}, {}
        for key, store in self._stores.items():
            before[key], after[key] = store.read(slots, last_slots)
        batch = Batch(
            observations=self._as_tensors(self._normalize_obs(join(before), env)),
            actions=self._as_tensors(self.actions.reshape(-1, self.action_dim).take(slots, axis=0)),
            next_observations=self._as_tensors(self._normalize_obs(join(after), env)),
            dones=self._as_column(terminated),
            rewards=self._as_column(returns),
            discounts=self._as_column(discounts),
            weights=self._as_column(weights),
            indices=slots,
        )
        if self._illegal:
            batch = MaskedBatch(*batch)
            batch.masks, batch.next_masks = (self._as_tensors(~side) for side in self._illegal.read(slots, last_slots))
        return batch

    def _as_column(self, values: np.ndarray) -> th.Tensor:
        return self._as_tensors(values.astype(np.float32)[:, None])

    def _as_tensors(self, values: Observations) -> Any:
        if isinstance(values, dict):
            return {key: self._as_tensors(part) for key, part in values.items()}
        return th.from_numpy(values).to(self.device)

    def update_priorities(self, indices: np.ndarray | th.Tensor, priorities: np.ndarray | th.Tensor) -> None:
        """Give sampled transitions new priorities, such as their TD errors. The absolute value counts."""
        slots, values = (
            (array.numpy(force=True) if isinstance(array, th.Tensor) else np.asarray(array)).ravel()
            for array in (indices, priorities)
        )
        if len(slots) != len(values):
            raise ValueError(f"Got {len(slots)} indices but {len(values)} priorities.")
        if not len(slots):
            return
        values = np.abs(values, dtype=np.float32)
        require_finite(values, "Priority")
        self.sampler.update(self._checked_slots(slots), values + self.per_eps)

    def __getstate__(self) -> dict[str, Any]:
        """The filled rows as plain data, so that saved buffers do not depend on the classes of our parts."""
        state = vars(self) | {name: getattr(self, name)[: self.size()] for name in COLUMNS}
        state["_stores"] = {key: store.state(self.size()) for key, store in self._stores.items()}
        state["_illegal"] = self._illegal and self._illegal.state(self.size())
        del state["_shapes"]
        return state | {"sampler": self.sampler.state(), "format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state.pop("format_version"), FORMAT_VERSION)
        vars(self).update(state)
        self._allocate()
        for name in COLUMNS:
            getattr(self, name)[: self.size()] = state[name]
        for key, store in self._stores.items():
            store.restore(state["_stores"][key])
        if state.get("_illegal"):
            self._illegal = self._new_mask_store()
            self._illegal.restore(state["_illegal"])
        self._build_sampler(state["sampler"])
