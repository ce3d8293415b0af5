"""What the Q-values are pulled towards, and how hard. B is the batch size and A the number of actions."""

from collections.abc import Callable
from functools import partial

import torch as th
from torch.nn import functional as F

# Each maps (B, 1) values and targets to (B, 1) losses.
LOSSES: dict[str, Callable[[th.Tensor, th.Tensor], th.Tensor]] = {
    "huber": partial(F.smooth_l1_loss, reduction="none"),
    "mse": partial(F.mse_loss, reduction="none"),
}


def td_targets(
    rewards: th.Tensor, dones: th.Tensor, discounts: th.Tensor, choosing_q: th.Tensor, valuing_q: th.Tensor
) -> th.Tensor:
    """Return (B, 1) targets. (B, A) `choosing_q` picks the next action, and `valuing_q` values it."""
    next_values = valuing_q.gather(1, choosing_q.argmax(dim=1, keepdim=True))
    return rewards + (1 - dones) * discounts * next_values
