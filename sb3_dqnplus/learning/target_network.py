"""Keeps the target network trailing the online one."""

import torch as th
from torch import nn


class TargetNetwork:
    def __init__(self, online: nn.Module, target: nn.Module) -> None:
        self._weights = list(zip(online.parameters(), target.parameters(), strict=True))
        self._statistics = list(zip(online.buffers(), target.buffers(), strict=True))

    @th.no_grad()
    def follow(self, tau: float, times: int = 1) -> None:
        """Apply `target <- tau * online + (1 - tau) * target`, `times` over, in one pass. Statistics are copied whole."""
        share = 1 - (1 - tau) ** times
        for online, target in self._weights:
            target.lerp_(online, share)
        for online, target in self._statistics:
            target.copy_(online)
