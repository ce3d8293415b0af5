"""Keeps the target network trailing the online one."""

import torch as th
from torch import nn


class TargetNetwork:
    def __init__(self, online: nn.Module, target: nn.Module) -> None:
        self._online_weights: list[th.Tensor] = list(online.parameters())
        self._target_weights: list[th.Tensor] = list(target.parameters())
        self._statistics = list(zip(online.buffers(), target.buffers(), strict=True))

    def follow(self, tau: float, times: int = 1) -> None:
        """Apply `target <- tau * online + (1 - tau) * target`, `times` over, in one pass. Copy statistics whole."""
        with th.no_grad():
            th._foreach_lerp_(self._target_weights, self._online_weights, 1 - (1 - tau) ** times)
        for online, target in self._statistics:
            target.copy_(online)
