"""The one loss, for every combination of head, target rule and switches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional as F

from sb3_dqnplus.config import LossConfig
from sb3_dqnplus.data import Batch
from sb3_dqnplus.learning.augmentation import RandomShift
from sb3_dqnplus.learning.targets import Greedy, Munchausen
from sb3_dqnplus.networks.heads import CategoricalHead, Distribution, LossOutput, QuantileHead
from sb3_dqnplus.networks.prediction import Prediction, head_of, predict
from sb3_dqnplus.networks.q_network import PreparedObservations
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import join, split

ELEMENTWISE = {"mse": partial(F.mse_loss, reduction="none"), "huber": partial(F.smooth_l1_loss, reduction="none")}


def _predict(q_net: Any, observations: Any, fractions: th.Tensor | None = None) -> Prediction:
    if not isinstance(observations, PreparedObservations):  # A user's network may change its input in place.
        observations = join({key: part.clone() for key, part in split(observations).items()})
    return predict(q_net, observations, fractions)


class TDLoss:
    """The temporal-difference loss of `policy`'s networks. It has fixed shapes, and never waits for the device."""

    def __init__(self, policy: DQNPolicy, config: LossConfig) -> None:
        self._policy, self._config = policy, config
        self._codec = ActionCodec(policy.action_space)
        self._augment = RandomShift(policy.observation_space, config.random_shift)
        self._elementwise = ELEMENTWISE[config.loss] if isinstance(config.loss, str) else config.loss
        self._rule: Greedy | Munchausen = Greedy()
        if config.munchausen:
            self._rule = Munchausen(config.munchausen_alpha, config.munchausen_temperature, config.munchausen_clip)
        head = head_of(policy.q_net)
        if callable(config.loss) and type(head).loss in (CategoricalHead.loss, QuantileHead.loss):
            raise ValueError(f"{type(head).__name__} has a loss of its own. To change it, subclass the `head`.")

    def __call__(self, batch: Batch, prepare: Callable[[Any], Any]) -> tuple[dict[str, th.Tensor], th.Tensor]:
        """Return the loss among other means over the batch, and (B, 1) priorities.

        :param prepare: Does the work on observations that both networks can share.
        """
        online, target, double_q = self._policy.q_net, self._policy.q_net_target, self._config.double_q
        obs, next_obs = prepare(self._augment(batch.observations)), prepare(self._augment(batch.next_observations))
        choices = self._codec.to_choices(batch.actions.long())
        fractions, next_fractions = (head_of(online).draw_fractions(len(choices)) for _ in range(2))

        self._policy.set_training_mode(True)
        prediction = _predict(online, obs, fractions)
        # Select as when acting: without dropout, and without moving batch norm's statistics.
        self._policy.set_training_mode(False)
        with th.no_grad():
            next_prediction = _predict(target, next_obs, next_fractions)
            selector = _predict(online, next_obs) if double_q else next_prediction
            future = self._rule.future(next_prediction, selector.q_values(), batch.next_masks)
            rewards = self._rule.rewards(
                batch.rewards,
                choices,
                lambda: (prediction if double_q else _predict(target, obs)).q_values(),
                batch.masks,
            )
            discounts = (1 - batch.dones) * batch.discounts
            targets = Distribution(rewards + discounts * future.returns, future.probabilities)

        taken = prediction.of(choices)
        output = self._head_loss(taken, targets, fractions)
        with th.no_grad():
            q_values = taken.q_values()
            td_errors = (targets.mean() - q_values).abs()
        means = {
            "loss": (batch.weights * output.losses).mean(),
            "mean_q": q_values.mean(),
            "td_error": td_errors.mean(),
        }
        if output.cut_off is not None:
            # What each bootstrap cuts off adds up over the horizon.
            means["cut_off"] = (output.cut_off / (1 - discounts).clamp(min=0.01)).mean()
        if self._config.extra_loss is not None:
            extra_losses = self._config.extra_loss(online, batch, prediction.q_values())
            means["extra_loss"] = th.as_tensor(extra_losses).to(q_values).mean()
            means["loss"] = means["loss"] + means["extra_loss"]
        return means, td_errors if output.priorities is None else output.priorities

    def _head_loss(self, taken: Prediction, targets: Distribution, fractions: th.Tensor | None) -> LossOutput:
        head, outputs, offsets = taken
        own_targets = targets if offsets is None else targets._replace(returns=targets.returns - offsets.detach())
        output = head.loss(outputs, own_targets, fractions, self._elementwise)
        if not isinstance(output, LossOutput):
            raise ValueError(f"{type(head).__name__}.loss must return a LossOutput, not a {type(output).__name__}.")
        if output.losses.numel() != len(outputs):
            source = "`loss`" if callable(self._config.loss) else f"{type(head).__name__}.loss"
            raise ValueError(
                f"{source} must give one loss for each of {len(outputs)} transitions, not a tensor of shape "
                f"{tuple(output.losses.shape)}. They are weighted before their mean is taken."
            )
        losses = output.losses.reshape(-1, 1)
        if offsets is not None:  # The head's loss does not reach the code that changed its Q-values.
            losses = losses + self._elementwise(taken.q_values(), targets.mean()).reshape(-1, 1)
        return output._replace(losses=losses)
