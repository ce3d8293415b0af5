"""Runs a network on a batch: at its observations, or at those where its returns stop."""

from collections.abc import Callable
from typing import Any, override

import torch as th
from torch import nn

from sb3_dqnplus.data import Batch
from sb3_dqnplus.networks.memory import core_of, recalling
from sb3_dqnplus.networks.prediction import Prediction, predict
from sb3_dqnplus.networks.q_network import PreparedObservations
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import join, split


def _predict(q_net: Any, observations: Any, fractions: th.Tensor | None) -> Prediction:
    if not isinstance(observations, PreparedObservations):  # A user's network may change its input in place.
        observations = join({key: part.clone() for key, part in split(observations).items()})
    return predict(q_net, observations, fractions)


class Passes:
    """For transitions that stand alone. Quantile `fractions` are drawn for `n_rows`.

    :param prepare: Does the work on observations that both networks can share.
    """

    def __init__(self, batch: Batch, prepare: Callable[[Any], Any], codec: ActionCodec) -> None:
        self._obs, self._next_obs = prepare(batch.observations), prepare(batch.next_observations)
        self.n_rows = len(batch.rewards)

    def now(self, q_net: nn.Module, fractions: th.Tensor | None = None) -> Prediction:
        return _predict(q_net, self._obs, fractions)

    def later(self, q_net: nn.Module, fractions: th.Tensor | None = None) -> Prediction:
        return _predict(q_net, self._next_obs, fractions)

    def used_now(self, fractions: th.Tensor) -> th.Tensor:
        """The (B, K) among `fractions` that `now` stands for."""
        return fractions


class SequencePasses(Passes):
    """For a recurrent network, whose one run along the sequences gives both ends of every return."""

    def __init__(self, batch: Batch, prepare: Callable[[Any], Any], codec: ActionCodec) -> None:
        if batch.histories is None or batch.history_actions is None:
            raise ValueError(
                "An LSTM policy learns from sequences, and this batch has single transitions. Sample it from a "
                "ReplayBufferPlus that has a `sequence_length`."
            )
        self._batch: Any = batch
        self._choices = codec.to_choices(batch.history_actions.long())
        self._obs, self._runs = prepare(batch.histories), dict[nn.Module, Prediction]()
        self.n_rows = len(next(iter(split(batch.histories).values())))

    def _run(self, q_net: nn.Module, fractions: th.Tensor | None) -> Prediction:
        if q_net not in self._runs:
            states, core = self._batch.states, core_of(q_net)
            assert core
            are_usable = states.shape[1] == core.state_size  # The buffer may have none, or another network's.
            with recalling(states if are_usable else states.new_zeros(len(states), core.state_size), self._choices):
                self._runs[q_net] = _predict(q_net, self._obs, fractions)
        return self._runs[q_net]

    @override
    def now(self, q_net: nn.Module, fractions: th.Tensor | None = None) -> Prediction:
        return self._run(q_net, fractions).at(self._batch.rows)

    @override
    def later(self, q_net: nn.Module, fractions: th.Tensor | None = None) -> Prediction:
        return self._run(q_net, fractions).at(self._batch.next_rows)

    @override
    def used_now(self, fractions: th.Tensor) -> th.Tensor:
        return fractions.index_select(0, self._batch.rows)
