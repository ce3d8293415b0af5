"""The statistics that free a network from its env's units. They are buffers, so they go wherever the weights go."""

from typing import Any, override

import torch as th
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

MOST_DEVIATIONS = 10
LARGEST_DEVIATION = 1e15  # Its square must fit in float32.


class Standardizer(nn.Module):
    """Gives each feature mean 0 and variance 1, and clips outliers. Until its first `fit` it changes nothing.

    :param is_raw: (F,) which features are still in the env's units. It leaves the others alone.
    """

    is_raw: th.Tensor
    n_fits: th.Tensor
    mean: th.Tensor
    variance: th.Tensor
    gain: th.Tensor
    floor: th.Tensor
    ceiling: th.Tensor

    def __init__(self, is_raw: th.Tensor) -> None:
        super().__init__()
        self.register_buffer("is_raw", is_raw, persistent=False)
        self.register_buffer("n_fits", th.tensor(0))
        for name, value in {"mean": 0.0, "variance": 0.0, "gain": 1.0, "floor": -th.inf, "ceiling": th.inf}.items():
            self.register_buffer(name, th.full(is_raw.shape, value))

    @override
    def forward(self, features: th.Tensor) -> th.Tensor:
        return ((features - self.mean) * self.gain).clamp(self.floor, self.ceiling)

    def fit(self, features: th.Tensor) -> None:
        """Take (B, F) `features` into the statistics, in which every batch so far counts equally."""
        features = features.where(self.is_raw, 0)
        if not features.isfinite().all():  # The update will refuse this batch, and it must leave no trace.
            return
        self.n_fits += 1
        share, spread = 1 / int(self.n_fits), self.variance.sqrt()
        if share == 1:  # Measured from one of its own values, a constant has a variance of exactly 0.
            self.mean.copy_(features.median(dim=0).values)
            spread = (features - self.mean).abs().quantile(0.9, dim=0, interpolation="lower")
            self.ceiling.masked_fill_(self.is_raw, MOST_DEVIATIONS)
            self.floor.copy_(-self.ceiling)
        # Clipped, a freak value cannot flatten its feature, while a lasting change still soon shows.
        limit = (MOST_DEVIATIONS * spread).where(spread > 0, LARGEST_DEVIATION)
        deviations = (features - self.mean).clamp(-limit, limit)
        shift = share * deviations.mean(dim=0)
        self.mean += shift
        self.variance.lerp_(deviations.square().mean(dim=0), share).sub_(shift.square())
        # A feature that has never varied says nothing yet, so it is ignored until it does.
        self.gain.copy_(self.variance.rsqrt().where(self.variance > 0, ~self.is_raw))


def standardizer_for(extractor: Any) -> Standardizer | None:
    """For the observations that SB3's extractors merely flatten. A user's extractor must get them as they are."""
    if type(extractor) is FlattenExtractor:
        return Standardizer(th.ones(extractor.features_dim, dtype=th.bool))
    if type(extractor) is not CombinedExtractor:
        return None
    whole: Any = extractor
    is_raw: list[bool] = []
    for key, part in whole.extractors.items():
        is_flat = type(part) is nn.Flatten
        is_raw += [is_flat] * (get_flattened_obs_dim(whole._observation_space[key]) if is_flat else part.features_dim)
    return Standardizer(th.tensor(is_raw))


def raw_features(q_net: Any, observations: Any) -> th.Tensor:
    """What its standardizer gets, but with zeros for any images' features, which are costly and are not needed."""
    extractor = q_net.features_extractor
    if type(extractor) is not CombinedExtractor:
        return q_net.extract_features(observations, extractor)
    columns = []
    for key, part in q_net.features_extractor.extractors.items():
        values = observations[key]
        if type(part) is nn.Flatten:
            columns.append(part(preprocess_obs(values, q_net.observation_space[key], q_net.normalize_images)))
        else:
            columns.append(th.zeros(len(values), part.features_dim, device=values.device))
    return th.cat(columns, dim=1)


class ValueScale(nn.Module):
    """What is known of the size of the env's returns. `learning/scaling.py` keeps it up to date."""

    n_updates: th.Tensor
    unit: th.Tensor  # (1,) about the spread of the Q-values.
    bounds: th.Tensor  # (2,) the least and the most that the rewards seen so far can add up to.
    reach: th.Tensor  # (2,) the lowest and highest target so far, if a support is fitted to them.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("n_updates", th.tensor(0))
        self.register_buffer("unit", th.ones(1))
        self.register_buffer("bounds", th.zeros(2))
        self.register_buffer("reach", th.zeros(2))


def value_scale_of(q_net: nn.Module) -> ValueScale | None:
    scale = getattr(q_net, "value_scale", None)
    return scale if isinstance(scale, ValueScale) else None
