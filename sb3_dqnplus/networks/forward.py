"""Runs a Q-network with its image extractors on the fast path: channels last, bf16, each distinct image once."""

from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from xxhash import xxh3_128_digest

from sb3_dqnplus.parts import join, split, split_space

# Each batch size has its own convolution kernels to prepare, which a handful of repeats does not pay for.
MOST_DISTINCT_SHARE = 0.8
# A tape keeps every intermediate result, and on a large batch the arithmetic dominates anyway.
LARGEST_TAPED_BATCH = 1024


def has_native_bf16(device: th.device) -> bool:
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (th.cpu._is_avx512_bf16_supported() or th.cpu._is_amx_tile_supported())


def distinct_rows(parts: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor] | None:
    """Return one row of each content and every row's place among those, or None if few rows repeat."""
    if len(parts[0]) == 1:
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


class Branch:
    """How to feed one extractor, as found by trying a copy of it on a few observations."""

    def __init__(self, extractor: nn.Module, space: spaces.Space, normalize_images: bool, device: th.device) -> None:
        self.spaces = split_space(space)
        has_weights = next(extractor.parameters(), None) is not None
        self.images = {key for key, part in self.spaces.items() if has_weights and len(part.shape) == 3}
        self.scaled = {key for key, part in self.spaces.items() if normalize_images and is_image_space(part)}
        self.channels_last = True
        self.drops_repeats = False
        if self.images:
            with th.no_grad(), th.random.fork_rng([device] if device.type == "cuda" else []):
                self._try_out(deepcopy(extractor).train(), space, device)

    def _try_out(self, extractor: nn.Module, space: spaces.Space, device: th.device) -> None:
        space = deepcopy(space)
        space.seed(0)
        samples = [split(space.sample()) for _ in range(2)]
        pair = {key: th.as_tensor(np.array([sample[key] for sample in samples]), device=device) for key in self.spaces}

        def features(*rows: int) -> th.Tensor:
            return extractor(self.prepare(join({key: part[list(rows)] for key, part in pair.items()})))

        rng_state = th.get_rng_state()
        try:
            distinct = features(0, 1)
        except RuntimeError:  # Flattening with `view` needs the usual layout.
            self.channels_last = False
            distinct = features(0, 1)
        # Batch norm fails the first test; dropout and augmentation, as modules or as functions, fail the second.
        rows_are_independent = th.allclose(features(0, 0, 0, 1), distinct[[0, 0, 0, 1]], rtol=1e-4, atol=1e-5)
        draws_no_noise = th.equal(rng_state, th.get_rng_state())
        self.drops_repeats = rows_are_independent and draws_no_noise and device.type == "cpu"

    def select(self, observations: PyTorchObs) -> tuple[PyTorchObs, th.Tensor | None]:
        """The rows worth computing, and each given row's place among them if repeats were dropped."""
        parts = split(observations)
        # A compiled graph has fixed shapes.
        if self.drops_repeats and not th.compiler.is_compiling() and (found := distinct_rows(list(parts.values()))):
            rows, places = found
            return join({key: part.index_select(0, rows) for key, part in parts.items()}), places
        return observations, None

    def prepare(self, observations: PyTorchObs, image_dtype: th.dtype = th.float32) -> PyTorchObs:
        """SB3's preprocessing, with images converted straight to their final layout and type."""
        parts = dict(split(observations))
        for key, part in parts.items():
            if key in self.images:
                image = _channels_last(part) if self.channels_last else part
                parts[key] = image.to(image_dtype, copy=True).div_(255) if key in self.scaled else image.to(image_dtype)
            else:
                parts[key] = preprocess_obs(part, self.spaces[key], normalize_images=key in self.scaled)
        return join(parts)


class TunedForward:
    """Computes the Q-values of any network built like `q_net`. Outside image extractors everything is fp32."""

    def __init__(self, q_net: QNetwork) -> None:
        self.device = q_net.device
        self._branches: dict[str | None, Branch] = {}
        # A network that computes its Q-values in its own way cannot be taken apart.
        if all(getattr(type(q_net), name) is getattr(QNetwork, name) for name in ("forward", "extract_features")):
            space: Any = q_net.observation_space
            self._branches = {
                key: Branch(extractor, space if key is None else space[key], q_net.normalize_images, self.device)
                for key, extractor in _extractors(q_net).items()
            }
        self.has_images = any(branch.images for branch in self._branches.values())

    def suits_a_tape(self, batch_size: int) -> bool:
        """Whether a call is short enough to gain from a tape, and does the same operations whatever it is given."""
        return 0 < batch_size <= (1 if self.has_images else LARGEST_TAPED_BATCH)

    def __call__(self, q_net: QNetwork, observations: Any, bf16: bool = False) -> th.Tensor:
        if not self.has_images:
            return q_net(observations)
        features = []
        for key, extractor in _extractors(q_net).items():
            branch = self._branches[key]
            lowered = bf16 and bool(branch.images)
            distinct, places = branch.select(observations if key is None else observations[key])
            with th.autocast(self.device.type, th.bfloat16) if lowered else nullcontext():
                output = extractor(branch.prepare(distinct, th.bfloat16 if lowered else th.float32)).float()
            features.append(output if places is None else output.index_select(0, places))
        return q_net.q_net(th.cat(features, dim=1) if len(features) > 1 else features[0])


def _extractors(q_net: QNetwork) -> dict[Any, nn.Module]:
    """SB3's extractor for Dict observations only joins its parts, so each key can be tuned on its own."""
    extractor = q_net.features_extractor
    return dict(extractor.extractors) if type(extractor) is CombinedExtractor else {None: extractor}
