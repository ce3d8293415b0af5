"""All that a Q-network says of some observations, by way of its own `forward` and hooks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_dqnplus.config import NetworkConfig
from sb3_dqnplus.networks.heads import Distribution, Head
from sb3_dqnplus.networks.q_network import PreparedObservations, Tap, taps

SCALAR_HEAD = Head(NetworkConfig(), width=0)


class Prediction(NamedTuple):
    """A head's (B, A, K) `outputs`, and the (B, A, 1) `offsets` that a user's code added to their Q-values, if any.

    A network with `predict_rewards` also gives (B, A, 1) `rewards`, in a pass that has gradients.
    """

    head: Head
    outputs: th.Tensor
    offsets: th.Tensor | None = None
    rewards: th.Tensor | None = None

    def _changed(self, change: Callable[[th.Tensor], th.Tensor]) -> Prediction:
        return Prediction(self.head, *(None if part is None else change(part) for part in self[1:]))  # type: ignore[arg-type]

    def of(self, choices: th.Tensor) -> Prediction:
        """The same without the axis of choices, for (B, D) `choices`. D branches are averaged, as in DecQN."""
        return self._changed(lambda values: _take(values, choices))

    def mixed(self, weights: th.Tensor) -> Prediction:
        """The same without the axis of choices, which are summed by (B, A, 1) `weights`."""
        return self._changed(lambda values: (weights * values).sum(dim=1))

    def at(self, rows: th.Tensor) -> Prediction:
        return self._changed(lambda values: values.index_select(0, rows))

    def distribution(self) -> Distribution:
        returns, probabilities = self.head.distribution(self.outputs)
        return Distribution(returns if self.offsets is None else returns + self.offsets, probabilities)

    def q_values(self) -> th.Tensor:
        q_values = self.head.q_values(self.outputs)
        return q_values if self.offsets is None else q_values + self.offsets.squeeze(-1)


def _take(outputs: th.Tensor, choices: th.Tensor) -> th.Tensor:
    if outputs.shape[2] == 1:
        taken = outputs.squeeze(2).gather(1, choices)
        return taken if choices.shape[1] == 1 else taken.mean(dim=1, keepdim=True)
    taken = outputs.gather(1, choices[:, :, None].expand(-1, -1, outputs.shape[2]))
    return taken.squeeze(1) if choices.shape[1] == 1 else taken.mean(dim=1)


def head_of(q_net: nn.Module) -> Head:
    head = getattr(q_net, "head", None)
    return head if isinstance(head, Head) else SCALAR_HEAD


def predict(q_net: Any, observations: Any, fractions: th.Tensor | None = None) -> Prediction:
    head, tap = head_of(q_net), Tap(getattr(q_net, "_orig_mod", q_net), fractions)
    outer, taps.open = taps.open, tap
    try:
        if isinstance(observations, PreparedObservations):  # They are made only for a network with no code around it.
            return Prediction(head, q_net.outputs(observations.through(q_net.features_extractor)), None, tap.rewards)
        q_values = q_net(observations)
    finally:
        taps.open = outer
    if type(head) is Head:
        return Prediction(head, q_values[:, :, None], None, tap.rewards)
    if tap.outputs is None or tap.outputs.shape[:2] != q_values.shape:
        raise ValueError(
            f"{type(q_net).__name__}.forward must get its Q-values from `super().forward` or `self.outputs`, for the "
            f"same batch. Otherwise the outputs of its {type(head).__name__} cannot be trained."
        )
    offsets = q_values - head.q_values(tap.outputs)
    # A learned offset may be zero for now, so equal values alone do not show that there is none.
    is_unchanged = (tap.q_values is None or tap.q_values is q_values) and not offsets.any()
    return Prediction(head, tap.outputs, None if is_unchanged else offsets[:, :, None], tap.rewards)
