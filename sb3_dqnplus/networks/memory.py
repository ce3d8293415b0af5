"""The LSTM between a network's extractor and its last layers, and the way that its state gets in and out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch as th
from torch import nn

# The hidden state and the cell state, each (layers, envs, width), as in sb3-contrib's RecurrentPPO. Then, if the
# network recalls its actions, (1, envs, choices) flags for the last one.
type State = tuple[np.ndarray, ...]


@dataclass
class Memory:
    """The (S, state size) states that S sequences start from, and once a network has run, those that they end in.

    `choices` are the (rows - S, D) that led to each step after the first.
    """

    states: th.Tensor
    choices: th.Tensor | None = None
    next_states: Any = None


class _Current(threading.local):
    def __init__(self) -> None:
        self.memory: Memory | None = None


_current = _Current()


@contextmanager
def recalling(states: th.Tensor, choices: th.Tensor | None = None) -> Iterator[Memory]:
    """Let a network take its rows as steps of S sequences: the first step of each, then the second, and so on.

    The states are no argument of `forward`, so that a user's own `forward` and hooks need know nothing of them.
    """
    outer, _current.memory = _current.memory, (memory := Memory(states, choices))
    try:
        yield memory
    finally:
        _current.memory = outer


class LstmCore(nn.Module):
    """Gives a summary of each step's features, and beside it, what it remembers of the steps so far.

    :param n_recalled: The number of choices, if each step's input is to include the choices before it. Without them,
        the agent could not tell what the world did from what it did itself, least of all in replayed exploration.
    """

    def __init__(
        self, features_dim: int, activation: type[nn.Module], hidden_size: int, n_layers: int, n_recalled: int = 0
    ) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(features_dim + n_recalled, hidden_size), activation())
        self.lstm = nn.LSTM(hidden_size, hidden_size, n_layers)
        self._shape, self._lstm_size, self.n_recalled = (
            (2, n_layers, hidden_size),
            2 * n_layers * hidden_size,
            n_recalled,
        )
        self.width, self.state_size = 2 * hidden_size, self._lstm_size + n_recalled
        for layer in range(n_layers):  # A forget gate that starts out open lets gradients reach further back.
            getattr(self.lstm, f"bias_hh_l{layer}").data[hidden_size : 2 * hidden_size] += 1

    @override
    def forward(self, features: th.Tensor) -> th.Tensor:
        """Outside `recalling`, each row is the first step of an episode."""
        memory = _current.memory or Memory(features.new_zeros(features.shape[0], self.state_size))
        of_lstm, flags = memory.states.split_with_sizes([self._lstm_size, self.n_recalled], dim=1)
        hidden, cell = of_lstm.unflatten(1, self._shape).permute(1, 2, 0, 3).contiguous().unbind()
        if self.n_recalled:
            all_flags = flags if memory.choices is None else th.cat([flags, self._flags(memory.choices, flags)])
            features = th.cat([features, all_flags], dim=1)
        inputs = self.embedding(features)
        outputs, last = self.lstm(inputs.unflatten(0, (-1, hidden.shape[1])), (hidden, cell))
        memory.next_states = th.cat([th.cat(last).transpose(0, 1).flatten(1), flags], dim=1)
        return th.cat([inputs, outputs.flatten(0, 1)], dim=1)

    def _flags(self, choices: th.Tensor, like: th.Tensor) -> th.Tensor:
        return like.new_zeros(choices.shape[0], self.n_recalled).scatter(1, choices, 1.0)

    def packed_after(self, states: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """The `next_states` of a run, which are complete only once its (S, D) `choices` are known."""
        return (
            th.cat([states[:, : self._lstm_size], self._flags(choices, states)], dim=1) if self.n_recalled else states
        )

    def after(self, state: State, choices: np.ndarray) -> State:
        """The same, for `predict`'s state."""
        if not self.n_recalled:
            return state
        flags = np.zeros_like(state[2])
        flags[0, np.arange(len(choices))[:, None], choices.reshape(len(choices), -1)] = 1
        return *state[:2], flags

    def packed(self, state: State | None, episode_starts: Any, n_envs: int) -> np.ndarray:
        """`predict`'s arguments as (n_envs, state size), with zeros where there is no past."""
        if episode_starts is not None and np.size(episode_starts) not in (1, n_envs):
            raise ValueError(
                f"`episode_start` must have a flag for each of {n_envs} observations, not {episode_starts}."
            )
        if state is None:
            return np.zeros((n_envs, self.state_size), np.float32)
        parts = [np.asarray(part, np.float32) for part in state]
        shapes = [(self._shape[1], n_envs, self._shape[2])] * 2 + [(1, n_envs, self.n_recalled)] * bool(self.n_recalled)
        if (given := [part.shape for part in parts]) != shapes:
            raise ValueError(
                f"`state` must be None or what `predict` last returned for these {n_envs} observations: "
                f"arrays of shapes {shapes}, not {given}."
            )
        states = np.concatenate([layer for part in parts for layer in part], axis=1)
        return states if episode_starts is None else np.where(np.reshape(episode_starts, (-1, 1)), 0, states)

    def unpacked(self, states: np.ndarray) -> State:
        hidden, cell = states[:, : self._lstm_size].reshape(-1, *self._shape).transpose(1, 2, 0, 3)
        return (hidden, cell, states[None, :, self._lstm_size :]) if self.n_recalled else (hidden, cell)


def core_of(q_net: nn.Module) -> LstmCore | None:
    core = getattr(q_net, "core", None)
    return core if isinstance(core, LstmCore) else None
