"""The online loop. It calls SB3's hooks in SB3's order, and can stop at any step and carry on exactly."""

from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus.config import TrainingConfig
from sb3_dqnplus.vec_envs.endings import Stepper

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


class Failure(Enum):
    """Where an exception came from, if it left the model whole. Nothing is known to be whole after any other."""

    ENV = "an env"
    CALLBACK = "a callback"


def run(model: DQNPlus, total_timesteps: int, callback: BaseCallback, log_interval: int | None, keeper: Any) -> None:
    """Alternate rollouts and updates.

    :param keeper: The `Run` that writes checkpoints, if there is one.
    """
    progress, model._failure = model._progress, None
    goes_on = keeper is None or keeper.start()
    try:
        while goes_on and (model.num_timesteps < total_timesteps or progress.rollout_steps):
            if keeper:
                keeper.write_if_due()
            rollout = model.collect_rollouts(
                model.env,
                callback=callback,
                train_freq=model.train_freq,
                replay_buffer=model.replay_buffer,
                learning_starts=model.learning_starts,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            replay, learning_starts = model._replay, model.learning_starts
            fill = 1.0 if replay.buffer.full or not learning_starts else replay.n_stored / learning_starts
            n_asked = _n_updates_for(model._settings.training, rollout.episode_timesteps)
            may_wait = bool(model.replay_ratio) and model.num_timesteps < total_timesteps
            if n_updates := progress.take_updates(n_asked, learning_starts, fill, may_wait):
                model.train(gradient_steps=n_updates, batch_size=model.batch_size)
            replay.keep_fitting(rollout.episode_timesteps)
    except BaseException as error:
        try:
            if keeper and model._failure:
                keeper.write_after(error, has_envs=model._failure is Failure.CALLBACK)
        finally:
            model._last_obs = None  # The envs may be a step ahead of it, so continuing must reset them.
        raise
    finally:
        model._stepper = model._failure = None
    if keeper:
        keeper.finish()


def _n_updates_for(config: TrainingConfig, n_transitions: int) -> float:
    if config.replay_ratio:
        return config.replay_ratio * n_transitions
    return config.gradient_steps if config.gradient_steps >= 0 else n_transitions


def collect_rollouts(
    self: DQNPlus,
    env: VecEnv,
    callback: BaseCallback,
    train_freq: TrainFreq,
    replay_buffer: ReplayBuffer,
    action_noise: Any = None,
    learning_starts: int = 0,
    log_interval: int | None = None,
) -> RolloutReturn:
    """The model's method. Callbacks read its locals, so they have SB3's names."""
    if env.num_envs > 1 and train_freq.unit == TrainFrequencyUnit.EPISODE:
        raise ValueError(f"`train_freq` can count episodes only with one env, not {env.num_envs}.")
    self.policy.set_training_mode(False)
    progress, continue_training = self._progress, True
    num_collected_steps, num_collected_episodes = progress.rollout_steps // env.num_envs, progress.rollout_episodes
    feed, stepper, with_masks = self._feed, self._stepper, self._masks is not None
    if stepper is None or stepper.envs is not env or stepper.with_masks != with_masks:
        stepper = self._stepper = Stepper(env, with_masks)

    running: Failure | None = Failure.CALLBACK
    raised: BaseException | None = None
    try:
        callback.on_rollout_start()
        progress.count_rows_added_by_hand(self._replay.n_added)
        self._is_collecting = True
        while continue_training and should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if feed is None:
                running = None
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
                running = Failure.ENV
                new_obs, rewards, dones, infos = stepper.step(actions)
            else:
                running = Failure.ENV
                if not (step := feed.take()):
                    continue_training = False
                    break
                new_obs, _, _, actions, rewards, dones, infos = step
                buffer_actions, actor_index = actions, feed.actor_index
            running = None
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            try:
                callback.update_locals(locals())
                continue_training = bool(callback.on_step())
            except BaseException as error:
                raised, continue_training = error, False

            # Unlike SB3, we keep the step at which a callback stops or fails: the envs have already taken it.
            self._update_info_buffer(infos, dones)
            try:
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            except Exception as error:  # A buffer checks a step before it writes any of it.
                running = None if isinstance(error, MemoryError) else Failure.ENV
                if raised:
                    raise raised from error
                raise
            self._last_episode_starts = dones
            progress.count_steps(env.num_envs)
            progress.n_rewards += int(np.count_nonzero(rewards))
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for _ in dones.nonzero()[0].tolist():
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        self._is_collecting, running = False, Failure.CALLBACK
        if raised:
            raise raised
        if feed:
            feed.record()
        if continue_training:
            callback.on_rollout_end()
    except BaseException:
        self._failure = running
        raise
    finally:
        self._is_collecting = False
        rollout = RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)
        progress.rollout_steps, progress.rollout_episodes = rollout[:2]

    if continue_training:
        progress.rollout_steps = progress.rollout_episodes = 0
        # The online network is still during a rollout, so all the target updates due in it can be made at its end.
        self.learner.update_target()
    return rollout
