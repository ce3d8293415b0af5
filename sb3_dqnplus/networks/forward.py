"""Runs a Q-network with its image extractors on the fast path."""

from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.dqn.policies import QNetwork

from sb3_dqnplus.networks.branch import Branch, Prepared
from sb3_dqnplus.networks.heads import Head
from sb3_dqnplus.networks.q_network import QNetworkPlus
from sb3_dqnplus.networks.snapshot import Snapshot

# A tape keeps every intermediate result, and on a large batch the arithmetic dominates anyway.
LARGEST_TAPED_BATCH = 1024


def has_native_bf16(device: th.device) -> bool:
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (th.cpu._is_avx512_bf16_supported() or th.cpu._is_amx_tile_supported())


class Inputs(NamedTuple):
    observations: Any
    prepared: list[Prepared] | None  # For each branch, if the network is run by its branches.


class TunedForward:
    """Computes `q_net`'s (B, A, K) outputs while `snapshot` is current. Outside image extractors, all is fp32."""

    def __init__(self, q_net: QNetwork) -> None:
        self.q_net = q_net
        kind = QNetworkPlus if isinstance(q_net, QNetworkPlus) else QNetwork
        self.head = q_net.head if isinstance(q_net, QNetworkPlus) else Head()
        self._branches: dict[str | None, Branch] = {}
        self._skipped_hooks: list[dict] = []  # Of the modules that running the branches would not call.
        # A network that computes its Q-values in its own way cannot be taken apart.
        if all(getattr(type(q_net), name) is getattr(kind, name) for name in ("forward", "extract_features")):
            space: Any = q_net.observation_space
            whole = q_net.features_extractor
            # SB3's extractor for Dict observations only joins its parts, so each key can be tuned on its own.
            parts: dict[Any, Any] = dict(whole.extractors) if type(whole) is CombinedExtractor else {None: whole}
            for module in {q_net, whole} - set(parts.values()):
                self._skipped_hooks += [module._forward_hooks, module._forward_pre_hooks]
            self._branches = {
                key: Branch(part, space if key is None else space[key], q_net.normalize_images, q_net.device)
                for key, part in parts.items()
            }
        self.has_images = any(branch.images for branch in self._branches.values())
        self.snapshot = Snapshot(q_net)

    def can_be_taped(self, batch_size: int, backward: bool = False) -> bool:
        """Whether a call gains from a tape, and does the same operations whatever it is given."""
        if self.has_images and backward:
            return False
        largest = 1 if self.has_images else LARGEST_TAPED_BATCH  # Which images repeat differs from batch to batch.
        return 0 < batch_size <= largest and self.snapshot.can_be_taped(backward)

    def prepare(self, observations: Any, bf16: bool = False) -> Inputs:
        """The work that needs no weights. The result also suits a twin of this network, if both are plain."""
        if not self._branches or any(self._skipped_hooks):
            return Inputs(observations, None)
        branches = self._branches.items()
        return Inputs(
            observations,
            [each.prepare(observations if key is None else observations[key], bf16) for key, each in branches],
        )

    def __call__(self, inputs: Inputs, fractions: th.Tensor | None = None) -> th.Tensor:
        q_net = self.q_net
        if inputs.prepared is not None and not any(self._skipped_hooks):
            parts = [branch(each) for branch, each in zip(self._branches.values(), inputs.prepared, strict=True)]
            features = th.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        elif type(self.head) is Head:
            return q_net(inputs.observations)[:, :, None]
        else:
            features = q_net.extract_features(inputs.observations, q_net.features_extractor)
        if isinstance(q_net, QNetworkPlus):
            return q_net.outputs(features, fractions)
        return self.head.outputs(q_net.q_net, features, fractions)
