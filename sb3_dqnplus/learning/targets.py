"""Target rules: which next actions are bootstrapped, and with what bonus. No rule knows what a head's outputs mean.

B is the batch size, A the number of choices, D their branches and K a head's numbers for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch as th

from sb3_dqnplus.networks.heads import Distribution
from sb3_dqnplus.networks.prediction import Prediction
from sb3_dqnplus.spaces.actions import ActionCodec

# Finite, so that a final state with no legal action gives no NaN.
ILLEGAL = -1e30


def legal(values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    return values if masks is None else values.where(masks, ILLEGAL)


class Greedy(NamedTuple):
    """Bootstrap from the best legal action."""

    codec: ActionCodec

    def rewards(
        self, rewards: th.Tensor, choices: th.Tensor, q_values: Callable[[], th.Tensor], masks: th.Tensor | None
    ) -> th.Tensor:
        """The (B, 1) rewards to learn from. `q_values()` and `masks` are those of where the `choices` were made."""
        return rewards

    def future(self, prediction: Prediction, q_values: th.Tensor, masks: th.Tensor | None) -> Distribution:
        """The (B, K) returns from the next state. `q_values` select among its actions, and `prediction` values them."""
        return prediction.of(self.codec.best(legal(q_values, masks))).distribution()


class Munchausen(NamedTuple):
    """Follow a softmax policy, and add the log-probability of each action to its reward (Vieillard et al., 2020)."""

    codec: ActionCodec
    alpha: float
    temperature: float | th.Tensor
    clip: float | th.Tensor

    def rewards(
        self, rewards: th.Tensor, choices: th.Tensor, q_values: Callable[[], th.Tensor], masks: th.Tensor | None
    ) -> th.Tensor:
        log_probabilities = self._log_policy(q_values(), masks).gather(1, choices).sum(dim=1, keepdim=True)
        return rewards + self.alpha * (self.temperature * log_probabilities).clamp(min=self.clip)

    def future(self, prediction: Prediction, q_values: th.Tensor, masks: th.Tensor | None) -> Distribution:
        log_policy = self._log_policy(q_values, masks)[:, :, None]
        policy = log_policy.exp()
        if (
            self.codec.n_branches > 1
        ):  # One branch's outputs stand for no returns until they are mixed with the others'.
            returns, probabilities = prediction.mixed(policy / self.codec.n_branches).distribution()
            return Distribution(returns - self.temperature * (policy * log_policy).sum(dim=1), probabilities)
        returns, probabilities = prediction.distribution()
        returns = (policy * (returns - self.temperature * log_policy)).sum(dim=1)
        return Distribution(returns, None if probabilities is None else (policy * probabilities).sum(dim=1))

    def _log_policy(self, q_values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """A softmax over joint actions, whose values are means over branches, is a softmax within each branch."""
        return self.codec.branches.log_softmax(legal(q_values / (self.temperature * self.codec.n_branches), masks))
