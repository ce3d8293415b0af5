"""Decides when a tape may stand in for a function, and records it again when the networks have changed."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_dqnplus.tape.recording import Tape

HOOK_KINDS = ("forward", "forward_pre", "backward", "backward_pre")
MOST_TAPES = 8


class Player:
    """Plays back a function whose only inputs are its tensor arguments and the weights of `root`'s `networks`.

    :param networks: Names of the children of `root` that the function uses.
    :param plain_types: Modules known to do the same operations on every call, in training as in evaluation.
        If the networks hold any other, or a hook, or are not on the CPU in fp32, nothing is recorded.
    """

    def __init__(self, root: nn.Module, networks: Sequence[str], plain_types: Collection[type]) -> None:
        self._root, self._networks, self._plain_types = root, networks, plain_types
        self._inspect()

    def _inspect(self) -> None:
        self._tapes: dict[tuple, Tape] = {}
        networks = nn.ModuleList(map(self._root.get_submodule, self._networks))
        # Holding these keeps their ids from being reused.
        self._modules, self._weights = list(networks.modules())[1:], list(networks.parameters())
        self._hooks = [getattr(module, f"_{kind}_hooks") for module in self._modules for kind in HOOK_KINDS]
        members = [
            self._root._modules,
            *(kind for module in self._modules for kind in (module._modules, module._parameters)),
        ]
        self._members = [kind.values() for kind in members if kind]
        self._is_plain = all(type(module) in self._plain_types for module in self._modules) and all(
            weight.is_cpu and weight.dtype == th.float32 and not weight._backward_hooks for weight in self._weights
        )
        self._seen = self._fingerprint()

    def _fingerprint(self) -> list[int]:
        """Changes when a layer or a weight is replaced or frozen; not when a weight is written in place."""
        return [
            *map(id, chain.from_iterable(self._members)),
            *map(th.Tensor.data_ptr, self._weights),
            *map(attrgetter("requires_grad"), self._weights),
        ]

    def can_play(self) -> bool:
        if self._is_plain and self._fingerprint() != self._seen:
            self._inspect()
        return self._is_plain and not any(self._hooks)

    def play(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Any:
        """The outputs of `function`, valid until the next call. Ask `can_play` first."""
        signature = tuple([(array.shape, array.dtype) for array in arrays])
        if (tape := self._tapes.get(signature)) is None:
            if len(self._tapes) == MOST_TAPES:
                self._tapes.popitem()
            tape = self._tapes[signature] = Tape(function, arrays)
        # Even the first result is played back, so that rounding does not depend on when a tape was recorded.
        return tape.play(arrays)

    def __reduce__(self) -> tuple:
        """A copy has weights of its own, so it starts with no tapes."""
        return Player, (self._root, self._networks, self._plain_types)
