"""The LSTM between a network's extractor and its last layers, and the way that its state gets in and out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch as th
from torch import nn

# The hidden state and the cell state, each (layers, envs, width), as in sb3-contrib's RecurrentPPO.
type State = tuple[np.ndarray, ...]


@dataclass
class Memory:
    """The (S, state size) states that S sequences start from, and once a network has run, those that they end in."""

    states: th.Tensor
    next_states: Any = None


class _Current(threading.local):
    def __init__(self) -> None:
        self.memory: Memory | None = None


_current = _Current()


@contextmanager
def recalling(states: th.Tensor) -> Iterator[Memory]:
    """Let a network take its rows as steps of S sequences: the first step of each, then the second, and so on.

    The states are no argument of `forward`, so that a user's own `forward` and hooks need know nothing of them.
    """
    outer, _current.memory = _current.memory, (memory := Memory(states))
    try:
        yield memory
    finally:
        _current.memory = outer


class LstmCore(nn.Module):
    """Gives a summary of each step's features, and beside it, what it remembers of the steps so far."""

    def __init__(self, features_dim: int, activation: type[nn.Module], hidden_size: int, n_layers: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(features_dim, hidden_size), activation())
        self.lstm = nn.LSTM(hidden_size, hidden_size, n_layers)
        self.width, self.state_size = 2 * hidden_size, 2 * n_layers * hidden_size
        self._shape = 2, n_layers, hidden_size
        for layer in range(n_layers):  # A forget gate that starts out open lets gradients reach further back.
            getattr(self.lstm, f"bias_hh_l{layer}").data[hidden_size : 2 * hidden_size] += 1

    @override
    def forward(self, features: th.Tensor) -> th.Tensor:
        """Outside `recalling`, each row is the first step of an episode."""
        memory = _current.memory or Memory(features.new_zeros(features.shape[0], self.state_size))
        hidden, cell = memory.states.unflatten(1, self._shape).permute(1, 2, 0, 3).contiguous().unbind()
        inputs = self.embedding(features)
        outputs, last = self.lstm(inputs.unflatten(0, (-1, hidden.shape[1])), (hidden, cell))
        memory.next_states = th.cat(last).transpose(0, 1).flatten(1)
        return th.cat([inputs, outputs.flatten(0, 1)], dim=1)

    def packed(self, state: State | None, episode_starts: Any, n_envs: int) -> np.ndarray:
        """`predict`'s arguments as (n_envs, state size), with zeros where there is no past."""
        if episode_starts is not None and np.size(episode_starts) not in (1, n_envs):
            raise ValueError(
                f"`episode_start` must have a flag for each of {n_envs} observations, not {episode_starts}."
            )
        if state is None:
            return np.zeros((n_envs, self.state_size), np.float32)
        both, shape = np.asarray(state, np.float32), (*self._shape[:2], n_envs, self._shape[2])
        if both.shape != shape:
            raise ValueError(
                f"`state` must be None or what `predict` last returned for these {n_envs} observations: "
                f"two arrays of shape {shape[1:]}, not {both.shape[1:]}."
            )
        states = both.transpose(2, 0, 1, 3).reshape(n_envs, -1)
        return states if episode_starts is None else np.where(np.reshape(episode_starts, (-1, 1)), 0, states)

    def unpacked(self, states: np.ndarray) -> State:
        return tuple(states.reshape(-1, *self._shape).transpose(1, 2, 0, 3))


def core_of(q_net: nn.Module) -> LstmCore | None:
    core = getattr(q_net, "core", None)
    return core if isinstance(core, LstmCore) else None
