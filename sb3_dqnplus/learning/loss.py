"""The one loss, for every combination of head, target rule and switches."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional as F

from sb3_dqnplus.config import LossConfig
from sb3_dqnplus.data import Batch
from sb3_dqnplus.learning.augmentation import RandomShift
from sb3_dqnplus.learning.guidance import conservative_losses, gap_penalties, margin_losses
from sb3_dqnplus.learning.passes import Passes, SequencePasses
from sb3_dqnplus.learning.targets import Greedy, Munchausen, legal
from sb3_dqnplus.networks.heads import CategoricalHead, Distribution, Head, LossOutput, QuantileHead
from sb3_dqnplus.networks.memory import core_of
from sb3_dqnplus.networks.prediction import Prediction, head_of
from sb3_dqnplus.networks.scaling import value_scale_of
from sb3_dqnplus.spaces.actions import codec_of

ELEMENTWISE = {"mse": partial(F.mse_loss, reduction="none"), "huber": partial(F.smooth_l1_loss, reduction="none")}
# Munchausen's constants and the quantile loss were made for rewards of 1. This many units stand for such a reward.
SMALL_REWARD = 0.1
PAPER_TEMPERATURE = 0.03
TINY = 1e-20


class BatchLoss(NamedTuple):
    """The `objective` to minimize; `means` to log, in the env's units; and (B,) results for each transition."""

    objective: th.Tensor
    means: dict[str, th.Tensor]
    priorities: th.Tensor
    targets: th.Tensor  # For the head, and so without anything that a user adds to its Q-values.
    gaps: th.Tensor  # How far the action taken falls short of the best legal one.


class TDLoss:
    """The temporal-difference loss of `policy`'s networks. It has fixed shapes, and never waits for the device."""

    def __init__(self, policy: DQNPolicy, config: LossConfig) -> None:
        self._policy, self._config = policy, config
        self._codec = codec_of(policy).on(policy.device)
        self._passes = SequencePasses if core_of(policy.q_net) else Passes
        self._augment = RandomShift(policy.observation_space, config.random_shift)
        self._elementwise = ELEMENTWISE[config.loss] if isinstance(config.loss, str) else config.loss
        self._scale = value_scale_of(policy.q_net)
        head = head_of(policy.q_net)
        if callable(config.loss) and type(head).loss in (CategoricalHead.loss, QuantileHead.loss):
            raise ValueError(f"{type(head).__name__} has a loss of its own. To change it, subclass the `head`.")
        self._scales_loss = self._scale is not None and policy.q_net.scales_outputs
        # Our Huber losses bend in proportion to the unit. A user's loss gets the values as they are.
        is_ours = isinstance(config.loss, str) and type(head).loss in (Head.loss, QuantileHead.loss)
        self._compares_in_units = self._scales_loss and is_ours

    def _rule(self) -> Greedy | Munchausen:
        config = self._config
        if not config.munchausen:
            return Greedy(self._codec)
        temperature, clip = config.munchausen_temperature, config.munchausen_clip
        unit = 1.0 if self._scale is None or temperature else SMALL_REWARD * self._scale.unit
        least = -unit if clip is None else clip
        return Munchausen(self._codec, config.munchausen_alpha, temperature or PAPER_TEMPERATURE * unit, least)

    def __call__(self, batch: Batch, prepare: Callable[[Any], Any]) -> BatchLoss:
        """:param prepare: Does the work on observations that both networks can share."""
        online, scale, codec = self._policy.q_net, self._scale, self._codec
        passes = self._passes(batch, lambda observations: prepare(self._augment(observations)), codec)
        choices, masks = codec.to_choices(batch.actions.long()), codec.to_choice_masks(batch.masks)
        fractions, next_fractions = (head_of(online).draw_fractions(passes.n_rows) for _ in range(2))

        self._policy.set_training_mode(True)
        prediction = passes.now(online, fractions)
        # Select as when acting: without dropout, and without moving batch norm's statistics.
        self._policy.set_training_mode(False)
        discounts, taken = (1 - batch.dones) * batch.discounts, prediction.of(choices)
        with th.no_grad():
            all_q_values, q_values = prediction.q_values(), taken.q_values()
            gaps = prediction.of(codec.best(legal(all_q_values, masks))).q_values() - q_values
            rewards, future = self._look_ahead(batch, passes, choices, masks, all_q_values, next_fractions)
            if batch.conservatism is not None and not self._config.munchausen:  # That widens the gaps itself.
                rewards = rewards - batch.conservatism * gap_penalties(gaps, 1.0 if scale is None else scale.unit)
            targets = Distribution(rewards + discounts * future.returns, future.probabilities)
            mean_targets = targets.mean()
            td_errors = (mean_targets - q_values).abs()

        output = self._head_loss(taken, targets, None if fractions is None else passes.used_now(fractions))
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

        objective, priorities = means["loss"], output.priorities
        if scale is not None and self._scales_loss:
            objective = objective / (scale.unit * scale.unit)
        if taken.rewards is not None:
            paid = batch.rewards if batch.first_rewards is None else batch.first_rewards
            scaled_rewards = paid / (paid.square().mean().sqrt() + TINY)
            means["reward_loss"] = (batch.weights * (taken.rewards - scaled_rewards).square()).mean()
            objective = objective + means["reward_loss"]
        for name, weights, losses in (
            ("margin_loss", batch.imitation, margin_losses),
            ("conservative_loss", batch.conservatism, conservative_losses),
        ):
            if weights is not None:
                in_units = prediction.q_values() if scale is None else prediction.q_values() / scale.unit
                means[name] = (weights * batch.weights * losses(in_units, choices, masks, codec.branches)).mean()
                objective = objective + means[name]
        if priorities is None:
            priorities = td_errors if scale is None else td_errors / scale.unit
        head_targets = mean_targets if taken.offsets is None else mean_targets - taken.offsets.detach().squeeze(1)
        return BatchLoss(objective, means, priorities.detach().reshape(-1), head_targets, gaps)

    def _look_ahead(
        self, batch: Batch, passes: Passes, choices: th.Tensor, masks: Any, q_values: th.Tensor, fractions: Any
    ) -> tuple[th.Tensor, Distribution]:
        """The (B, 1) rewards to learn from, and the returns that follow them."""
        online, target, double_q = self._policy.q_net, self._policy.q_net_target, self._config.double_q
        rule, next_prediction = self._rule(), passes.later(target, fractions)
        selector = passes.later(online) if double_q else next_prediction
        future = rule.future(next_prediction, selector.q_values(), self._codec.to_choice_masks(batch.next_masks))
        if self._scale is not None and not self._config.munchausen:  # Its values are more than the rewards.
            future = future._replace(returns=future.returns.clamp(*self._scale.bounds.chunk(2)))
        rewards = rule.rewards(
            batch.rewards, choices, lambda: q_values if double_q else passes.now(target).q_values(), masks
        )
        return rewards, future

    def _head_loss(self, taken: Prediction, targets: Distribution, fractions: th.Tensor | None) -> LossOutput:
        head, outputs, offsets, _ = taken
        own_targets = targets if offsets is None else targets._replace(returns=targets.returns - offsets.detach())
        if self._scale is not None and self._compares_in_units:
            unit = self._scale.unit * SMALL_REWARD if isinstance(head, QuantileHead) else self._scale.unit
            own_targets = own_targets._replace(returns=own_targets.returns / unit)
            output = head.loss(outputs / unit, own_targets, fractions, self._elementwise)
            output = output._replace(losses=output.losses * (unit * unit))
        else:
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
