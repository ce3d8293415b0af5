"""What a network's K numbers for each action mean, and how far they are from a target.

B is the batch size and A the number of actions. No head knows which actions are bootstrapped, or how.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, override

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dqnplus.arguments import RANGE, clean, count
from sb3_dqnplus.config import NetworkConfig

N_COSINES = 64


type ElementwiseLoss = Callable[[th.Tensor, th.Tensor], th.Tensor]


class Distribution(NamedTuple):
    """Possible `returns` along the last axis, and their `probabilities`, which are equal if None."""

    returns: th.Tensor
    probabilities: th.Tensor | None = None

    def mean(self) -> th.Tensor:
        if self.probabilities is not None:
            return (self.returns * self.probabilities).sum(dim=-1)
        return self.returns.squeeze(-1) if self.returns.shape[-1] == 1 else self.returns.mean(dim=-1)


class LossOutput(NamedTuple):
    """Each (B, 1). `priorities` default to the TD errors. `cut_off` is the return that a target lost to the support."""

    losses: th.Tensor
    priorities: th.Tensor | None = None
    cut_off: th.Tensor | None = None


class Head(nn.Module):
    """The scalar head, whose one number is the Q-value itself, and the base of all heads.

    :param width: How many features enter the network's last layer.
    """

    default_n_atoms: ClassVar[int] = 1
    needs_support: ClassVar[bool] = False
    n_outputs = 1  # Of the last layer, for each action.
    fits_support = False

    def __init__(self, config: NetworkConfig, width: int) -> None:
        super().__init__()

    def outputs(self, layers: nn.Sequential, features: th.Tensor, fractions: th.Tensor | None) -> th.Tensor:
        """Run a network's `layers` to get (B, A, K)."""
        return layers(features).unflatten(1, (-1, self.n_outputs))

    def draw_fractions(self, batch_size: int) -> th.Tensor | None:
        """(B, K) quantile fractions to train at, if the head takes any."""
        return None

    def distribution(self, outputs: th.Tensor) -> Distribution:
        """The returns that (..., K) `outputs` stand for."""
        return Distribution(outputs)

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return self.distribution(outputs).mean()

    def loss(
        self, outputs: th.Tensor, target: Distribution, fractions: th.Tensor | None, elementwise: ElementwiseLoss
    ) -> LossOutput:
        """Compare the (B, K) `outputs` of the actions taken with their `target`.

        :param elementwise: The model's `loss` argument, as a function of values and their targets.
        """
        return LossOutput(elementwise(outputs, target.returns))


class CategoricalHead(Head):
    """C51 (Bellemare et al., 2017): the logits of K evenly spaced returns."""

    default_n_atoms = 51
    needs_support = True
    atoms: th.Tensor

    def __init__(self, config: NetworkConfig, width: int) -> None:
        super().__init__(config, width)
        self.n_outputs = clean("n_atoms", config.n_atoms, count(2))
        self.fits_support = config.auto_scale and config.support is None
        low, high = (-1, 1) if self.fits_support else clean("support", config.support, RANGE)
        self.register_buffer("atoms", th.linspace(low, high, self.n_outputs), persistent=self.fits_support)

    @property
    def low(self) -> float:
        return self.atoms[0].item()

    @property
    def high(self) -> float:
        return self.atoms[-1].item()

    @override
    def distribution(self, outputs: th.Tensor) -> Distribution:
        return Distribution(self.atoms.expand_as(outputs), outputs.softmax(dim=-1))

    def project(self, returns: th.Tensor, probabilities: th.Tensor) -> th.Tensor:
        """Share each probability between the atoms on either side of its return, so that the mean is kept."""
        last, low, high = self.n_outputs - 1, self.atoms[:1], self.atoms[-1:]  # Views, as a support can move.
        places = ((returns - low) * (last / (high - low))).clamp(0, last)
        # An undefined return must become an undefined loss, not a wild index.
        below = places.long().clamp(0, last - 1)
        upper_shares = probabilities * (places - below)
        lower_shares = th.zeros_like(probabilities).scatter_add(1, below, probabilities - upper_shares)
        return lower_shares.scatter_add(1, below + 1, upper_shares)

    @override
    def loss(
        self, outputs: th.Tensor, target: Distribution, fractions: th.Tensor | None, elementwise: ElementwiseLoss
    ) -> LossOutput:
        returns, probabilities = target
        assert probabilities is not None
        projected = self.project(returns, probabilities)
        divergences = (th.xlogy(projected, projected) - projected * outputs.log_softmax(dim=1)).sum(dim=1, keepdim=True)
        beyond = (returns - returns.clamp(self.atoms[:1], self.atoms[-1:])).abs()
        cut_off = (probabilities * beyond).sum(dim=1, keepdim=True)
        return LossOutput(divergences, divergences.detach(), cut_off)


def _huber_above(points: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """For each of (B, K) `points`, the sum of huber(target - point) over the ascending (B, M) `targets` above it.

    Huber's loss of u > 0 is (u² - relu(u - 1)²) / 2, and running sums give both terms without a (B, K, M) table.
    """
    edges = th.cat([points, points + 1], dim=1)
    n_above = targets.shape[1] - th.searchsorted(targets, edges.detach())
    descending = F.pad(targets.flip(1), (1, 0))
    total, total_of_squares = (values.cumsum(dim=1).gather(1, n_above) for values in (descending, descending**2))
    near, far = (total_of_squares - edges * (2 * total - n_above * edges)).chunk(2, dim=1)
    return (near - far) / 2


def quantile_losses(quantiles: th.Tensor, fractions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """(B, 1) quantile Huber losses, summed over (B, K) `quantiles` and averaged over (B, M) `targets`."""
    # Differences of sums of squares need the digits.
    points, targets = quantiles.double(), targets.sort(dim=1).values.double()
    # The targets below a point are those above it when both are negated.
    above, below = _huber_above(th.cat([points, -points]), th.cat([targets, -targets.flip(1)])).chunk(2)
    losses = fractions * above + (1 - fractions) * below
    return losses.sum(dim=1, keepdim=True).float() / targets.shape[1]


class QuantileHead(Head):
    """QR-DQN (Dabney et al., 2018): K equally likely returns."""

    default_n_atoms = 200
    midpoints: th.Tensor

    def __init__(self, config: NetworkConfig, width: int) -> None:
        super().__init__(config, width)
        self.n_outputs = n_atoms = config.n_atoms
        self.register_buffer("midpoints", (th.arange(n_atoms)[None] + 0.5) / n_atoms, persistent=False)

    @override
    def loss(
        self, outputs: th.Tensor, target: Distribution, fractions: th.Tensor | None, elementwise: ElementwiseLoss
    ) -> LossOutput:
        losses = quantile_losses(outputs, self.midpoints if fractions is None else fractions, target.returns)
        return LossOutput(losses, losses.detach())


class ImplicitHead(QuantileHead):
    """IQN (Dabney et al., 2018): the return at any fraction, whose embedding scales the last layer's input."""

    default_n_atoms = 32
    frequencies: th.Tensor

    def __init__(self, config: NetworkConfig, width: int) -> None:
        super().__init__(config, width)
        self.n_outputs = 1
        self.embedding = nn.Linear(N_COSINES, width)
        self.register_buffer("frequencies", math.pi * th.arange(N_COSINES), persistent=False)

    @override
    def outputs(self, layers: nn.Sequential, features: th.Tensor, fractions: th.Tensor | None) -> th.Tensor:
        *hidden, last = layers
        for layer in hidden:
            features = layer(features)
        angles = (self.midpoints if fractions is None else fractions)[..., None] * self.frequencies
        return last(features[:, None] * self.embedding(angles.cos()).relu()).transpose(1, 2)

    @override
    def draw_fractions(self, batch_size: int) -> th.Tensor:
        return th.rand(batch_size, self.midpoints.shape[1], device=self.midpoints.device)


HEADS = {"scalar": Head, "categorical": CategoricalHead, "quantile": QuantileHead, "implicit": ImplicitHead}


def gives_returns(head: Head) -> bool:
    """Whether the last layer's outputs are returns themselves, and not, say, logits."""
    kind = type(head)
    is_read_as_is = kind.distribution is Head.distribution and kind.q_values is Head.q_values
    return is_read_as_is and kind.outputs in (Head.outputs, ImplicitHead.outputs)


def head_factory(head: str | Callable[..., Any]) -> Callable[..., Any]:
    """What builds the head that the `head` argument names."""
    return HEADS[head] if isinstance(head, str) else head
