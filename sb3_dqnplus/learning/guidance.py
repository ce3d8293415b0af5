"""Losses that hold a network to logged actions. They take (B, A) Q-values in units, and give (B, 1) losses."""

import torch as th

from sb3_dqnplus.learning.targets import legal
from sb3_dqnplus.spaces.branches import Branches, joined

MARGIN = 0.5
# With a weight of 1, a common poor action outranks a rarer good one.
TEMPERATURE, CONSERVATIVE_WEIGHT = 0.05, 0.2
GAP_SHARE, LARGEST_GAP = 0.9, 0.1  # Munchausen's defaults.


def margin_losses(q_values: th.Tensor, choices: th.Tensor, masks: th.Tensor | None, branches: Branches) -> th.Tensor:
    """DQfD's (Hester et al., 2018): 0 once the logged choice leads every other legal one by the margin."""
    rivals = legal(q_values + th.full_like(q_values, MARGIN).scatter(1, choices, 0), masks)
    best = joined([block.amax(2) for block in branches.blocks(rivals)])
    return (best - q_values.gather(1, choices)).mean(dim=1, keepdim=True)


def conservative_losses(
    q_values: th.Tensor, choices: th.Tensor, masks: th.Tensor | None, branches: Branches
) -> th.Tensor:
    """CQL's (Kumar et al., 2020): it lowers the values of actions that the network likes more than the logs do."""
    log_policy = branches.log_softmax(legal(q_values / TEMPERATURE, masks))
    return -CONSERVATIVE_WEIGHT * TEMPERATURE * log_policy.gather(1, choices).mean(dim=1, keepdim=True)


def gap_penalties(gaps: th.Tensor, unit: th.Tensor | float) -> th.Tensor:
    """(B, 1) to take from the rewards of actions that trail the best by (B,) `gaps`, in the env's units.

    That is advantage learning (Bellemare et al., 2016). It widens the gaps, so that the errors of fitting few data are
    less likely to change which action is best.
    """
    return GAP_SHARE * unit * (gaps / unit).clamp(0, LARGEST_GAP)[:, None]
