"""The model's methods for a round of updates: they take batches from the replay to the learner, on schedule."""

from typing import TYPE_CHECKING

import numpy as np
import torch as th
from stable_baselines3.common import utils

from sb3_dqnplus import defaults
from sb3_dqnplus.data import Batch
from sb3_dqnplus.networks.scaling import value_scale_of
from sb3_dqnplus.training.progress import Guidance

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


def train(self: DQNPlus, gradient_steps: int, batch_size: int = 100) -> None:
    learner, replay, beta, scaler = self.learner, self._replay, self.beta, self._scaler()
    self._update_learning_rate(learner.policy.optimizer)
    means, gamma = dict[str, float](), _current_gamma(self)
    for _ in range(gradient_steps):
        self._threads.adjust()
        batch = replay.sample(batch_size, scaler, beta, gamma, clips_freaks=self.auto_scale)
        if self._observed_masks and self.use_masking and (batch.masks is None or replay.n_logged):
            batch = self._observed_masks.added_to(batch)
        if batch.imitation is not None:
            batch = _guided(batch, self._progress.guidance())
        if not self._progress.n_rewards and batch.rewards.any():
            self._progress.has_other_rewards = True
        metrics, priorities, are_off_policy = learner.step(batch)
        self._n_updates += 1
        replay.update_priorities(batch, priorities, self._current_progress_remaining)
        replay.mark_off_policy(batch, are_off_policy)
        for name, value in metrics.items():
            means[name] = means.get(name, 0.0) + value / gradient_steps

    if replay.uses_beta:
        means["per_beta"] = beta
    if gamma is not None:
        means["gamma"] = gamma
    record = self.logger.record
    record("train/n_updates", self._n_updates, exclude="tensorboard")
    for name, value in means.items():
        record(f"train/{name}", value)


def _guided(batch: Batch, strengths: Guidance) -> Batch:
    """With its extra losses at these strengths. A loss that has none is not computed."""
    imitation = conservatism = None
    if batch.imitation is not None and (strengths.imitation or strengths.self_imitation):
        of_each = np.where(batch.indices[:, None] < 0, strengths.imitation, strengths.self_imitation)
        imitation = batch.imitation * batch.imitation.new_tensor(of_each)
    if batch.conservatism is not None and strengths.conservatism:
        conservatism = strengths.conservatism * batch.conservatism
    return batch._replace(imitation=imitation, conservatism=conservatism)


def update_learning_rate(self: DQNPlus, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
    remaining, given = self._current_progress_remaining, self.learning_rate
    rate = self.lr_schedule(remaining)
    # If the two differ, the user has replaced `lr_schedule`.
    if self._is_learning and self.lr_cooldown and rate == (given(remaining) if callable(given) else given):
        rollout_start = self.num_timesteps - self.train_freq.frequency * self.n_envs
        rate *= self._progress.cooling(self.lr_cooldown, rollout_start, self._total_timesteps)
    self.logger.record("train/learning_rate", rate)
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        utils.update_learning_rate(optimizer, rate)


def _current_gamma(model: DQNPlus) -> float | None:
    """None unless it is warming up."""
    progress, warmup = model._progress, model._settings.training.gamma_warmup
    if progress.default_gamma_warmup is None:  # At the first update. Values that have been learned must stay.
        scale = value_scale_of(model._actor.policy.q_net)
        is_new = not (model._n_updates or progress.is_offline or (scale and scale.n_updates))
        needs_one = model._replay.is_ours and (progress.has_demonstrations or model._actor.codec.n_branches > 1)
        progress.default_gamma_warmup = defaults.GAMMA_WARMUP * (is_new and needs_one)
    warmup = progress.default_gamma_warmup if warmup is None else warmup
    return progress.warming_gamma(model.gamma, warmup) if warmup and model._is_learning else None
