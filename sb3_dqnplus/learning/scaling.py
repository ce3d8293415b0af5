"""Fits a policy's scales to the batches that it learns from, so it works with any buffer, and with no env.

When the scale of the values changes, the last layer changes with it, so that the Q-values stay as they were. That is
Pop-Art (van Hasselt et al., 2016).
"""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_dqnplus.data import Batch
from sb3_dqnplus.networks.layers import NoisyLinear
from sb3_dqnplus.networks.scaling import ValueScale, raw_features

N_FIRST_FITS = 32
UPDATES_PER_FIT = 8
# The weight of one batch in the unit, in the first fits and after them.
FIRST_SMOOTHING, SMOOTHING = 0.1, 0.02
# A batch counts as at most this many units wide, so that a very rare reward cannot coarsen all the values.
WIDEST_BATCH = 10
# The network's outputs should not have to climb much beyond this.
LARGEST_MEAN_OUTPUT = 4
# Taken from the logits of atoms that a wider support adds.
UNLIKELY = 8.0


class Scaler:
    """Call `before_update` and `after_update` around each gradient step. It keeps both networks' scales alike."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy = policy
        self._networks: list[Any] = [policy.q_net, policy.q_net_target]
        self._scale: ValueScale = self._networks[0].value_scale
        self._fits_support = self._networks[0].head.fits_support

    @np.errstate(all="ignore")
    def before_update(self, batch: Batch) -> None:
        n_updates = int(self._scale.n_updates)
        self._scale.n_updates.fill_(n_updates + 1)
        self._is_early = n_updates < N_FIRST_FITS
        self._is_due = self._is_early or n_updates % UPDATES_PER_FIT == 0
        if self._is_due:
            self._fit_observations(batch)
        self._rewards = batch.rewards.numpy(force=True).astype(np.float64)
        self._discounts = batch.discounts.numpy(force=True) * (1 - batch.dones.numpy(force=True))
        # Any return is a weighted mean of these: what a transition would pay if it repeated for as long as it can.
        limits = self._rewards / (1 - self._discounts)
        lowest, highest = bounds = self._scale.bounds.tolist()
        wider = [np.fmin.reduce(limits, None, initial=lowest), np.fmax.reduce(limits, None, initial=highest)]
        if np.float32(wider).tolist() != bounds and math.isfinite(size := _root_mean_square(self._rewards)):
            self._scale.bounds.copy_(th.tensor(wider))
            if not any(bounds):  # This is the first reward, so there are no values to keep yet.
                self._set_unit(size, keeps_values=False)
                self._widen_support(self._rewards, keeps_values=False)

    def after_update(self, targets: np.ndarray) -> None:
        """:param targets: Those of the batch, in the env's units."""
        if not (self._is_due and self._scale.bounds.any()):
            return
        targets, unit = targets.astype(np.float64), self._scale.unit.item()
        width = max(targets.std(), _root_mean_square(self._rewards), abs(targets.mean()) / LARGEST_MEAN_OUTPUT)
        share = FIRST_SMOOTHING if self._is_early else SMOOTHING
        if width:
            self._set_unit(math.sqrt((1 - share) * unit**2 + share * min(width, WIDEST_BATCH * unit) ** 2))
        self._widen_support(targets)

    @th.no_grad()
    def _fit_observations(self, batch: Batch) -> None:
        online, target = self._networks
        if online.standardizer is not None and not (online.standardizer.n_fits and self._is_first_layer_frozen()):
            online.standardizer.fit(raw_features(online, batch.observations))
            for statistic, copy in zip(online.standardizer.buffers(), target.standardizer.buffers(), strict=True):
                copy.copy_(statistic)

    def _is_first_layer_frozen(self) -> bool:
        """Then it could not follow its inputs' statistics, and the user means it to stay as it is."""
        has_rate = any(group["lr"] for group in self._policy.optimizer.param_groups)
        first_layers = self._networks[0].core or self._networks[0].q_net
        return not (has_rate and next(first_layers.parameters()).requires_grad)

    @th.no_grad()
    def _set_unit(self, unit: float, keeps_values: bool = True) -> None:
        changes_layer = keeps_values and self._networks[0].scales_outputs
        if changes_layer and not self._may_change_last_layer():
            return
        for network in self._networks:
            if changes_layer:
                for weight in network.q_net[-1].parameters():
                    weight.mul_(network.value_scale.unit.item() / unit)
            network.value_scale.unit.fill_(unit)

    def _may_change_last_layer(self) -> bool:
        """Not if the user has frozen it, or put in one that may not be linear."""
        layer = self._networks[0].q_net[-1]
        return type(layer) in (nn.Linear, NoisyLinear) and all(each.requires_grad for each in layer.parameters())

    @th.no_grad()
    def _widen_support(self, targets: np.ndarray, keeps_values: bool = True) -> None:
        """Cover the targets so far, and a margin for the returns that scatter around them."""
        if not self._fits_support:
            return
        low, high = self._scale.reach.tolist()
        low, high = min(low, targets.min()), max(high, targets.max())
        self._scale.reach.copy_(th.tensor([low, high]))
        scatter = _root_mean_square(self._rewards / np.sqrt(np.maximum(1 - self._discounts**2, 0.01)))
        margins = max((high - low) / 2, 3 * scatter) * np.array([-1, 1])
        head, (lowest, highest) = self._networks[0].head, self._scale.bounds.tolist()
        # Munchausen's bonus, or a user's own, can take the targets beyond the rewards' bounds.
        slack = 1e-3 * (high - low)
        bounds = lowest if low >= lowest - slack else -np.inf, highest if high <= highest + slack else np.inf
        # Asking for less than is then given keeps changes rare.
        needed, given = (np.float32(np.clip([low, high] + share * margins, *bounds)).tolist() for share in (0.5, 1))
        if not keeps_values:
            for network in self._networks:
                network.head.atoms.copy_(th.linspace(given[0], given[1], head.n_outputs))
        elif (needed[0] < head.low or needed[1] > head.high) and self._may_change_last_layer():
            atoms = th.linspace(min(given[0], head.low), max(given[1], head.high), head.n_outputs)
            for network in self._networks:
                _move_atoms(network, atoms.to(head.atoms))


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.vdot(values, values) / values.size)


def _move_atoms(network: Any, atoms: th.Tensor) -> None:
    """Interpolate the logits of the old atoms at the new ones, so that each distribution stays about as it was."""
    head, layer, n_atoms = network.head, network.q_net[-1], len(atoms)
    places = (atoms - head.low) * ((n_atoms - 1) / (head.high - head.low))
    inside = places.clamp(0, n_atoms - 1)
    mixing = (1 - (inside[:, None] - th.arange(n_atoms).to(atoms)).abs()).relu()
    for weight in layer.parameters():
        weight.copy_((mixing @ weight.reshape(len(weight) // n_atoms, n_atoms, -1)).view_as(weight))
    layer.bias.view(-1, n_atoms).sub_(UNLIKELY * (places - inside).abs().clamp(max=1))
    head.atoms.copy_(atoms)
