"""Target rules: which next actions are bootstrapped, and with what bonus. No rule knows what a head's outputs mean.

B is the batch size, A the number of actions and K a head's numbers for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch as th

from sb3_dqnplus.networks.heads import Distribution, Head

# Finite, so that a final state with no legal action gives no NaN.
ILLEGAL = -1e30


def take(outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """The (B, K) numbers of (B, 1) `actions` among (B, A, K) `outputs`."""
    if outputs.shape[2] == 1:
        return outputs.squeeze(2).gather(1, actions)
    return outputs.gather(1, actions[:, :, None].expand(-1, 1, outputs.shape[2])).squeeze(1)


def _legal(values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    return values if masks is None else values.where(masks, ILLEGAL)


class Greedy:
    """Bootstrap from the best legal action."""

    def rewards(
        self, rewards: th.Tensor, actions: th.Tensor, q_values: Callable[[], th.Tensor], masks: th.Tensor | None
    ) -> th.Tensor:
        """The (B, 1) rewards to learn from. `q_values()` and `masks` are those of where the `actions` were taken."""
        return rewards

    def future(self, head: Head, outputs: th.Tensor, q_values: th.Tensor, masks: th.Tensor | None) -> Distribution:
        """The (B, K) returns from the next state. `q_values` choose among its actions, and `outputs` value them."""
        return head.distribution(take(outputs, _legal(q_values, masks).argmax(dim=1, keepdim=True)))


class Munchausen(NamedTuple):
    """Follow a softmax policy, and add its log-chance of the action taken to the reward (Vieillard et al., 2020)."""

    alpha: float
    temperature: float
    clip: float

    def rewards(
        self, rewards: th.Tensor, actions: th.Tensor, q_values: Callable[[], th.Tensor], masks: th.Tensor | None
    ) -> th.Tensor:
        log_chances = self._log_policy(q_values(), masks).gather(1, actions)
        return rewards + self.alpha * (self.temperature * log_chances).clamp(min=self.clip)

    def future(self, head: Head, outputs: th.Tensor, q_values: th.Tensor, masks: th.Tensor | None) -> Distribution:
        log_policy = self._log_policy(q_values, masks)[:, :, None]
        policy = log_policy.exp()
        returns, chances = head.distribution(outputs)
        returns = (policy * (returns - self.temperature * log_policy)).sum(dim=1)
        return Distribution(returns, None if chances is None else (policy * chances).sum(dim=1))

    def _log_policy(self, q_values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return _legal(q_values / self.temperature, masks).log_softmax(dim=1)
