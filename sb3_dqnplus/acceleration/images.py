"""Feeds a feature extractor the fast way: channels last, bf16, and each distinct image once."""

from contextlib import nullcontext
from copy import copy, deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn
from xxhash import xxh3_128_digest

from sb3_dqnplus import generators
from sb3_dqnplus.acceleration.fingerprint import is_plain
from sb3_dqnplus.config import AccelerationConfig
from sb3_dqnplus.networks.q_network import PreparedObservations
from sb3_dqnplus.spaces.observations import image_keys, join, split, split_space

# Each batch size has its own convolution kernels to prepare, which a handful of repeats does not pay for.
MOST_DISTINCT_SHARE = 0.8


def has_native_bf16(device: th.device) -> bool:
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (th.cpu._is_avx512_bf16_supported() or th.cpu._is_amx_tile_supported())


def distinct_rows(parts: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor] | None:
    """Return one row of each content and every row's place among those, or None if few rows repeat."""
    if len(parts[0]) < 2:
        return None
    rows: list[Any] = [np.ascontiguousarray(part.numpy()).reshape(len(part), -1) for part in parts]
    contents = list(zip(*(map(xxh3_128_digest, part) for part in rows), strict=True))
    row_of = {content: row for row, content in enumerate(contents)}
    if len(row_of) > MOST_DISTINCT_SHARE * len(contents):
        return None
    place_of = {content: place for place, content in enumerate(row_of)}
    return th.tensor(list(row_of.values())), th.tensor([place_of[content] for content in contents])


def _channels_last(images: th.Tensor) -> th.Tensor:
    """`contiguous(memory_format=channels_last)`, but faster for few channels, and also effective for just one."""
    return th.stack(images.unbind(dim=1), dim=-1).permute(0, 3, 1, 2)


def _with_python_sizes(space: Any) -> Any:
    """`torch.compile` takes NumPy's integers for tensors, and would break its graph to read them."""
    space = copy(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        vars(space).update({name: vars(space)[name].tolist() for name in vars(space).keys() & {"n", "nvec"}})
    return space


class Feeder:
    """Prepares observations for extractors like those of `q_nets`, with the shortcuts that leave results as they are.

    :param key: The part of a Dict observation that it serves, if the extractors treat each part on its own.
    """

    def __init__(self, q_nets: list[Any], config: AccelerationConfig, key: str | None = None) -> None:
        extractors = [q_net.features_extractor for q_net in q_nets]
        space, self._device = q_nets[0].observation_space, q_nets[0].device
        if key is not None:
            extractors, space = [whole.extractors[key] for whole in extractors], space[key]
        self._spaces = {key: _with_python_sizes(part) for key, part in split_space(space).items()}
        self._images = image_keys(space) if list(extractors[0].parameters()) else []
        self._scaled = {
            key for key, part in self._spaces.items() if q_nets[0].normalize_images and is_image_space(part)
        }
        self._is_plain = all(map(is_plain, extractors))
        # Only pixels are safe in bf16: other inputs may differ in no more than their last digits.
        self._may_lower = bool(self._images) and all(map(is_image_space, self._spaces.values()))
        # Unknown code may mix rows, draw random numbers or count what it sees.
        self._drops_repeats = (
            config.uses("distinct_images") and bool(self._images) and self._is_plain and self._device.type == "cpu"
        )
        self._is_channels_last = config.uses("channels_last") and bool(self._images)
        if self._is_channels_last and not self._is_plain:
            self._is_channels_last = self._takes_channels_last(extractors[0])

    def _takes_channels_last(self, extractor: nn.Module) -> bool:
        """Flattening with `view` needs the usual layout. The trial is on a copy, so that it leaves no trace."""
        zeros = {key: np.zeros((2, *part.shape), part.dtype) for key, part in self._spaces.items()}
        parts = {key: th.tensor(part, device=self._device) for key, part in zeros.items()}
        if any(module._forward_hooks or module._forward_pre_hooks for module in extractor.modules()):
            return False  # A copy would call them too.
        try:
            with th.no_grad(), generators.left_as_they_were():
                deepcopy(extractor)(self._preprocess(parts, th.float32))
        except Exception:  # It runs the user's code.
            return False
        return True

    def __call__(self, observations: Any, bf16: bool) -> PreparedObservations:
        parts, places = split(observations), None
        # A compiled graph has fixed shapes.
        if self._drops_repeats and not th.compiler.is_compiling() and (found := distinct_rows(list(parts.values()))):
            rows, places = found
            parts = {key: part.index_select(0, rows) for key, part in parts.items()}
        is_lowered = bf16 and self._may_lower
        shared = self._preprocess(parts, th.bfloat16 if is_lowered else th.float32) if self._is_plain else None

        def through(extractor: nn.Module) -> th.Tensor:
            inputs = shared
            if inputs is None:  # Unknown code may do arithmetic on its input, in place and before any layer.
                inputs = self._preprocess({key: part.clone() for key, part in parts.items()}, th.float32)
            with th.autocast(self._device.type, th.bfloat16) if is_lowered else nullcontext():
                features = extractor(inputs)
            features = features.float() if is_lowered else features
            return features if places is None else features.index_select(0, places)

        return PreparedObservations(through)

    def _preprocess(self, parts: dict[Any, th.Tensor], image_dtype: th.dtype) -> Any:
        """SB3's preprocessing, with images converted straight to their final layout and type."""
        inputs: dict[Any, Any] = {}
        for key, part in parts.items():
            if key in self._images and self._is_channels_last:
                part = _channels_last(part)
            if key in self._scaled:
                inputs[key] = part.to(image_dtype, copy=True).div_(255)
            else:
                inputs[key] = preprocess_obs(part, self._spaces[key], normalize_images=False)
        return join(inputs)


class DictFeeder:
    """SB3's extractor for Dict observations only joins its parts, so each can have its own shortcuts."""

    def __init__(self, q_nets: list[Any], config: AccelerationConfig) -> None:
        self._feeders = {key: Feeder(q_nets, config, key) for key in q_nets[0].features_extractor.extractors}

    def __call__(self, observations: Any, bf16: bool) -> PreparedObservations:
        prepared = {key: feed(observations[key], bf16) for key, feed in self._feeders.items()}

        def through(whole: Any) -> th.Tensor:
            # SB3's own code does the joining.
            fed: Any = SimpleNamespace(
                extractors={key: partial(_fed_to, part) for key, part in whole.extractors.items()}
            )
            return CombinedExtractor.forward(fed, prepared)  # type: ignore[arg-type]

        return PreparedObservations(through)


def _fed_to(extractor: nn.Module, prepared: PreparedObservations) -> th.Tensor:
    return prepared.through(extractor)
