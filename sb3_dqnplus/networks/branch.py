"""Feeds one feature extractor on the fast path: channels last, bf16, and each distinct image once."""

import pickle
from contextlib import nullcontext
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from xxhash import xxh3_128_digest

from sb3_dqnplus import generators
from sb3_dqnplus.networks.snapshot import is_plain
from sb3_dqnplus.parts import image_keys, join, split, split_space

# Each batch size has its own convolution kernels to prepare, which a handful of repeats does not pay for.
MOST_DISTINCT_SHARE = 0.8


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


class Prepared(NamedTuple):
    """An extractor's inputs, and if repeats were dropped, the place among them of each original row."""

    inputs: PyTorchObs
    places: th.Tensor | None
    is_lowered: bool


class Branch:
    """An extractor with the shortcuts that leave its results as they are. An unknown one is tried out first."""

    def __init__(self, extractor: nn.Module, space: spaces.Space, normalize_images: bool, device: th.device) -> None:
        self._extractor, self._device = extractor, device
        self._spaces = {key: _with_python_sizes(part) for key, part in split_space(space).items()}
        has_weights = next(extractor.parameters(), None) is not None
        self.images = set(image_keys(space) if has_weights else ())
        self._scaled = {key for key, part in self._spaces.items() if normalize_images and is_image_space(part)}
        # Only pixels are safe in bf16: other inputs may differ in no more than their last digits.
        self._may_lower = self.images == self._spaces.keys() and all(map(is_image_space, self._spaces.values()))
        self._is_plain = is_plain(extractor)
        self._channels_last = True
        self._drops_repeats = bool(self.images) and device.type == "cpu"
        if self.images and not self._is_plain:
            with th.no_grad(), generators.left_as_they_were():
                self._try_out(deepcopy(space))

    def _try_out(self, space: spaces.Space) -> None:
        space.seed(0)
        samples = [split(space.sample()) for _ in range(2)]
        pair = {key: np.array([sample[key] for sample in samples]) for key in self._spaces}

        def features(*rows: int) -> th.Tensor:
            parts = {key: th.tensor(part[list(rows)], device=self._device) for key, part in pair.items()}
            return self._extractor(self._preprocess(parts, th.float32))

        modes = {module: module.training for module in self._extractor.modules()}
        statistics = [(buffer, buffer.clone()) for buffer in self._extractor.buffers()]
        drawn = pickle.dumps(generators.global_states())
        self._extractor.train()
        try:
            distinct = features(0, 1)
        except RuntimeError:  # Flattening with `view` needs the usual layout.
            self._channels_last = False
            distinct = features(0, 1)
        self._drops_repeats &= (
            not any(
                isinstance(module, nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd) for module in modes
            )
            # Normalizing, dropout and augmentation can also be plain functions.
            and th.allclose(features(0, 0, 0, 1), distinct[[0, 0, 0, 1]], rtol=1e-4, atol=1e-5)
            and pickle.dumps(generators.global_states()) == drawn
            and all(th.equal(buffer, before) for buffer, before in statistics)
        )
        for buffer, before in statistics:
            buffer.copy_(before)
        for module, training in modes.items():
            module.training = training

    def prepare(self, observations: PyTorchObs, bf16: bool) -> Prepared:
        parts, places = split(observations), None
        # A compiled graph has fixed shapes.
        if self._drops_repeats and not th.compiler.is_compiling() and (found := distinct_rows(list(parts.values()))):
            rows, places = found
            parts = {key: part.index_select(0, rows) for key, part in parts.items()}
        lowered = bf16 and self._may_lower
        # An unknown extractor may do arithmetic of its own on its input, before autocast's first layer.
        return Prepared(
            self._preprocess(parts, th.bfloat16 if lowered and self._is_plain else th.float32), places, lowered
        )

    def __call__(self, prepared: Prepared) -> th.Tensor:
        """Return fp32 features."""
        with th.autocast(self._device.type, th.bfloat16) if prepared.is_lowered else nullcontext():
            features = self._extractor(prepared.inputs).float()
        return features if prepared.places is None else features.index_select(0, prepared.places)

    def _preprocess(self, parts: dict[Any, th.Tensor], image_dtype: th.dtype) -> PyTorchObs:
        """SB3's preprocessing, with images converted straight to their final layout and type."""
        inputs: dict[Any, Any] = {}
        for key, part in parts.items():
            if key in self.images and self._channels_last:
                part = _channels_last(part)
            if key in self._scaled:
                inputs[key] = part.to(image_dtype, copy=True).div_(255)
            else:
                inputs[key] = preprocess_obs(part, self._spaces[key], normalize_images=False)
        return join(inputs)
