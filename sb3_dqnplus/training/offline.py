"""A model's logged episodes, and the loop that learns from them alone, whose updates count as steps."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import accumulate
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_dqnplus.data import Steps
from sb3_dqnplus.replay.episodes import EpisodeReader
from sb3_dqnplus.saving.normalization import STATISTICS
from sb3_dqnplus.spaces.layouts import ENV_SPACE
from sb3_dqnplus.spaces.observations import split
from sb3_dqnplus.training.loop import Failure
from sb3_dqnplus.vec_envs.no_env import NoEnv
from sb3_dqnplus.vec_envs.plain import with_plain_observations

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


def no_envs(observation_space: spaces.Space, action_space: spaces.Space, n_envs: int) -> VecEnv:
    own = getattr(observation_space, ENV_SPACE, observation_space)
    return make_vec_env(lambda: with_plain_observations(NoEnv(deepcopy(own), action_space)), n_envs, seed=0)


def has_no_env(envs: VecEnv | None) -> bool:
    if envs is None:
        return True
    return isinstance(base := envs.unwrapped, DummyVecEnv) and isinstance(base.envs[0].unwrapped, NoEnv)


def add_episodes(model: DQNPlus, episodes: Any, are_demonstrations: bool) -> None:
    if hasattr(episodes, "columns"):  # A DataFrame, with a row for each.
        episodes = episodes.to_dict("records")
    elif isinstance(episodes, Mapping) or hasattr(episodes, "rewards"):
        episodes = [episodes]
    reader = EpisodeReader(model.observation_space, model.action_space, model._masks_in)
    normalizer = model.get_vec_normalize_env()
    is_fitted = normalizer is not None and normalizer.training
    moments = (
        deepcopy({name: vars(normalizer)[name] for name in vars(normalizer).keys() & STATISTICS}) if is_fitted else {}
    )

    def read() -> Iterator[Steps]:
        for number, episode in enumerate(episodes):
            steps = reader.read(episode, number)
            if normalizer and moments:
                _count_in(moments, steps, normalizer.gamma)
            yield steps if model.use_masking else steps._replace(masks=None, next_masks=None)

    if model._replay.add_episodes(read(), are_demonstrations, length_hint(episodes)) and are_demonstrations:
        model._progress.has_demonstrations = True
        model._progress.release.restart(model.num_timesteps)
    if moments:
        vars(normalizer).update(moments)


def _count_in(moments: dict[str, Any], episode: Steps, gamma: float) -> None:
    """As VecNormalize would have, had it seen the episode."""
    for key, each in split(moments.get("obs_rms", {})).items():
        each.update(split(episode.observations)[key])
    moments["ret_rms"].update(np.array([*accumulate(episode.rewards.tolist(), lambda total, new: gamma * total + new)]))


def run(self: DQNPlus, n_updates: int, callback: BaseCallback, log_interval: int | None, keeper: Any) -> None:
    """Each round makes an update for each env, and is a rollout of one step to the callbacks, which read its locals.

    :param keeper: The `Run` that writes checkpoints, if there is one.
    """
    n_envs, self._failure = self.n_envs, None
    rewards, dones, infos = np.zeros(n_envs), np.zeros(n_envs, bool), [{} for _ in range(n_envs)]  # type: ignore[var-annotated]
    goes_on = keeper is None or keeper.start()
    try:
        while goes_on and self.num_timesteps < n_updates:
            if keeper:
                keeper.write_if_due()
            self._failure = Failure.CALLBACK
            callback.on_rollout_start()
            self._failure, n_steps = None, _steps_for_each_update(self)
            for _ in range(n_now := min(n_envs, n_updates - self.num_timesteps)):
                self.train(gradient_steps=1, batch_size=self.batch_size)
                self.learner.update_target(n_steps)
            self.num_timesteps += n_now
            self._progress.has_updated = True  # No warm-up need follow.
            self._update_current_progress_remaining(self.num_timesteps, n_updates)
            self._failure = Failure.CALLBACK
            callback.update_locals(locals())
            if goes_on := callback.on_step():
                callback.on_rollout_end()
            self._failure = None
            if log_interval and (self.num_timesteps % log_interval < n_now or self.num_timesteps == n_updates):
                self.dump_logs()
    except BaseException as error:
        if keeper and self._failure:
            keeper.write_after(error, has_envs=True)
        raise
    finally:
        self._failure = None
    if keeper:
        keeper.finish()


def _steps_for_each_update(model: DQNPlus) -> int:
    """The target network moves as it would online."""
    if model.replay_ratio:
        return max(round(1 / model.replay_ratio), 1)
    return (
        max(round(model.train_freq.frequency * model.n_envs / model.gradient_steps), 1)
        if model.gradient_steps > 0
        else 1
    )
