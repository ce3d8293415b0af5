"""SB3's training loop, made to stop at any step and carry on as if it had not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import (
    MaybeCallback,
    RolloutReturn,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus.replay import foreign
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.running import masks, reach


class ContinuingDQN(DQN):
    """Collects transitions, and keeps the run's place in its warm-up, its schedules and its rollout."""

    replay_buffer: ReplayBuffer
    env: VecEnv
    train_freq: Any
    use_masking: bool

    # How far epsilon and beta have come, from 0 to 1. Only a restart moves it back.
    _annealed = 0.0
    # Updates wait until this passes `learning_starts`. It falls back if the buffer is lost.
    _n_collected = 0
    # Until the first update, the warm-up is random. After it, a lost buffer is refilled by the learned policy.
    _has_updated = False
    # Of a rollout that was stopped part way: its steps over all envs, and its episodes.
    _rollout_so_far = (0, 0)
    _masks: np.ndarray | None = None
    _learns_scaled_rewards = False

    @contextmanager
    def _attributes_set_to(self, **values: Any) -> Iterator[None]:
        actual = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(actual)

    def _run(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        """Alternate rollouts and updates. SB3's own loop ties the warm-up to the step counter."""
        try:
            while self.num_timesteps < total_timesteps or any(self._rollout_so_far):
                rollout = self.collect_rollouts(
                    self.env,
                    callback=callback,
                    train_freq=self.train_freq,
                    replay_buffer=self.replay_buffer,
                    learning_starts=self.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    return
                n_updates = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
                if n_updates and self._n_collected > self.learning_starts:
                    self._has_updated = True
                    self.train(gradient_steps=n_updates, batch_size=self.batch_size)
        except BaseException:
            self._last_obs = None  # The envs may be a step ahead of it, so continuing must reset them.
            raise

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        normalizer, buffer = self._vec_normalize_env, self.replay_buffer
        if self.env is None:
            raise ValueError("This model has no `env` to learn in: pass one to `load` or `set_env`.")
        if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != self.observation_space:
            raise ValueError(
                "VecNormalize must wrap VecFrameStack and VecTransposeImage, not the other way round: "
                "the buffer keeps the observations that VecNormalize receives."
            )
        is_ours, is_masked = isinstance(buffer, ReplayBufferPlus), self.use_masking and masks.has_masks(self.env)
        if is_masked and not is_ours:
            raise ValueError(
                f"{type(buffer).__name__} cannot keep the env's action masks. Pass `use_masking=False`, "
                "or use a subclass of ReplayBufferPlus as `replay_buffer_class`."
            )
        self._learns_scaled_rewards = normalizer is not None and normalizer.norm_reward
        reach.visit_all(self.env, reach.keep_endings, is_masked)

        if reset_num_timesteps or self._last_obs is None:  # SB3 is about to reset the envs.
            foreign.truncate_episodes(buffer)
        if reset_num_timesteps:
            self._rollout_so_far = (0, 0)
        if not buffer.full:
            self._n_collected = min(self._n_collected, buffer.size() * self.n_envs)
        # With this on, SB3 would mark the newest row as a true ending.
        with self._attributes_set_to(optimize_memory_usage=self.optimize_memory_usage and not is_ours):
            setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._masks = masks.current(self.env) if is_masked else None
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return setup

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot, which would take a decaying learning rate below zero.
        progress = min(num_timesteps / max(total_timesteps, 1), 1.0)
        self._current_progress_remaining = 1 - progress
        self._annealed = max(self._annealed, progress)
        self.exploration_rate = self.exploration_schedule(1 - self._annealed)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        n_steps, n_episodes = self._rollout_so_far
        if n_steps:
            n_done = n_steps // self.n_envs if train_freq.unit == TrainFrequencyUnit.STEP else n_episodes
            train_freq = train_freq._replace(frequency=train_freq.frequency - n_done)
        rollout = RolloutReturn(0, 0, True)
        if train_freq.frequency > 0:
            rollout = super().collect_rollouts(env, callback, train_freq, *args, **kwargs)
        n_steps, n_episodes = n_steps + rollout.episode_timesteps, n_episodes + rollout.n_episodes
        if not rollout.continue_training:
            n_episodes += self._finish_step(callback.locals)
        self._rollout_so_far = (0, 0) if rollout.continue_training else (n_steps, n_episodes)
        return RolloutReturn(n_steps, n_episodes, rollout.continue_training)

    def _finish_step(self, step: dict[str, Any]) -> int:
        """A callback stops SB3 between stepping the envs and storing that step. Return the episodes that it ended."""
        self._update_info_buffer(step["infos"], step["dones"])
        self._store_transition(
            *(step[name] for name in ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos"))
        )
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        n_episodes = int(step["dones"].sum())
        self._episode_num += n_episodes
        return n_episodes

    def _store_transition(
        self, replay_buffer: Any, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        if self._masks is not None:
            before, self._masks = self._masks, masks.current(self.env)
            after = masks.after_step(self._masks, dones, infos)
        normalizer = self._vec_normalize_env
        if normalizer is None or normalizer.norm_obs:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        else:
            # SB3 would take the observations from the normalizer, before any stacking or transposing around it.
            with self._attributes_set_to(_vec_normalize_env=None):
                reward = normalizer.get_original_reward()
                super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self._masks is not None:
            replay_buffer.add_masks(before, after)
        self._n_collected += self.n_envs
