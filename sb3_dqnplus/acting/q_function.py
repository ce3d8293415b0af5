"""The online network as a function of NumPy observations, in whatever form users hold them."""

import threading
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.acceleration.inference import STATES, FastInference
from sb3_dqnplus.config import AccelerationConfig
from sb3_dqnplus.networks.memory import State, core_of, recalling
from sb3_dqnplus.networks.policies import chooses_by_argmax
from sb3_dqnplus.networks.prediction import Prediction, predict
from sb3_dqnplus.spaces.actions import codec_of
from sb3_dqnplus.spaces.observations import join, split, split_space

# Finite, so that a policy's arithmetic on it gives no NaN.
FAR = 1e30


class Rows(NamedTuple):
    """The `parts` of `size` observations, each with a batch axis, and whether they were given with one."""

    parts: dict[Any, np.ndarray]
    size: int
    is_batch: bool
    states: Any = None  # Of a recurrent network, before it sees them.
    q_values: np.ndarray | None = None  # If they are known already.


class QFunction:
    def __init__(self, policy: DQNPolicy, acceleration: AccelerationConfig) -> None:
        self.policy, self._acceleration = policy, acceleration
        self.codec = codec_of(policy)
        self._shapes = {key: part.shape for key, part in split_space(policy.observation_space).items()}
        self._fast: FastInference | None = None
        self._look_for_overrides()

    def _look_for_overrides(self) -> None:
        self._n_attributes = len(vars(self.policy))
        self.core = core_of(self.policy.q_net)
        self._has_own_rule = not chooses_by_argmax(self.policy)
        self._has_own_reader = getattr(self.policy.obs_to_tensor, "__func__", None) is not DQNPolicy.obs_to_tensor

    def refresh(self) -> bool:
        """Catch up with any change to the policy. Return whether it has its own rule for choosing."""
        if self._fast is None or not self._fast.is_current(self.policy, self._acceleration):
            self._fast = FastInference(self.policy, self._acceleration)
            self._look_for_overrides()
        elif not self._fast.is_plain or len(vars(self.policy)) != self._n_attributes:
            self._look_for_overrides()
        return self._has_own_rule

    def rows(self, observation: Any, state: State | None = None, episode_starts: Any = None) -> Rows:
        rows = self._read(observation)
        return rows._replace(states=self.core.packed(state, episode_starts, rows.size)) if self.core else rows

    def _read(self, observation: Any) -> Rows:
        if not self._has_own_reader:
            if type(observation) is np.ndarray and (shape := self._shapes.get(None)) is not None:
                is_batch = observation.ndim > len(shape)
                if observation.shape[is_batch:] == shape:
                    array = observation if is_batch else observation[None]
                    return Rows({None: array}, len(array), is_batch)
            parts = split(observation)
            if parts.keys() != self._shapes.keys():
                raise ValueError(f"The observation {observation!r} does not fit {self.policy.observation_space}.")
            if isinstance(observation, tuple) and isinstance(observation[-1], dict):
                raise ValueError(
                    "Got a tuple as the observation: gymnasium's `reset` returns `observation, info`. "
                    "You are probably mixing Gym API with SB3 VecEnv API."
                )
            arrays, leading, is_single, is_batch = {}, None, True, True
            for key, shape in self._shapes.items():
                arrays[key] = array = np.asarray(parts[key])
                leading = leading or array.shape[:1]
                is_single &= array.shape == shape
                is_batch &= array.ndim > 0 and array.shape == leading + shape
            if is_single:
                return Rows({key: array[None] for key, array in arrays.items()}, 1, False)
            if is_batch:
                return Rows(arrays, len(array), True)
            observation = join(arrays)
        # SB3 transposes channels-last images, and explains any other mismatch.
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        arrays = {key: part.cpu().numpy() for key, part in split(tensors).items()}
        return Rows(arrays, len(next(iter(arrays.values()))), is_batch)

    def q_values(self, rows: Rows) -> np.ndarray:
        """(B, A), as of the last `refresh`."""
        assert self._fast is not None
        if rows.q_values is not None:
            return rows.q_values
        return self._fast.q_values(rows.parts, rows.size) if rows.states is None else self.step(rows)[0]

    def step(self, rows: Rows) -> tuple[np.ndarray, State]:
        """A recurrent network's Q-values, and its next state."""
        assert self._fast is not None
        assert self.core is not None
        both, n_choices = self._fast.q_values(rows.parts | {STATES: rows.states}, rows.size), self.codec.n_choices
        return both[:, :n_choices], self.core.unpacked(both[:, n_choices:])

    @th.no_grad()
    def prediction(self, rows: Rows, actions: Any = None) -> Prediction:
        """For every choice, or for each row's own of `actions`."""
        assert self._fast is not None
        self.policy.set_training_mode(False)
        device = self.policy.device
        with nullcontext() if rows.states is None else recalling(th.tensor(rows.states, device=device)):
            prediction = predict(self.policy.q_net, join(self._fast.as_tensors(rows.parts)))
        if actions is None:
            return prediction
        return prediction.of(th.tensor(self.codec.to_choices(self.codec.checked(actions, rows.size)), device=device))

    def distribution(self, rows: Rows, actions: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """(B, A, K) ascending returns, and their probabilities. With `actions`, (B, K)."""
        returns, probabilities = self.prediction(rows, actions).distribution()
        if probabilities is None:
            probabilities = th.full_like(returns, 1 / returns.shape[-1])
        returns, order = returns.sort(stable=True)
        return returns.numpy(force=True), probabilities.gather(-1, order).numpy(force=True)

    def own_choices(self, ask_policy: Any, rows: Rows, masks: np.ndarray | None) -> np.ndarray:
        """(B, D) choices by a policy's own rule, which knows nothing of `masks`.

        Where it picks an illegal action it is asked again, with those actions' values made the lowest and then the
        highest, since it may seek either. If it still does, the best legal action is taken.
        """
        codec = self.codec
        choices = codec.to_choices(np.asarray(ask_policy()))
        for value in () if masks is None else (-FAR, FAR, None):
            if (is_legal := codec.are_legal(choices, masks)).all():
                break
            if value is None:
                others = codec.best(np.where(masks, self.q_values(rows), -np.inf))  # type: ignore[arg-type]
            else:
                with self.policy.q_net.register_forward_hook(partial(_hide, masks, value, threading.get_ident())):
                    others = codec.to_choices(np.asarray(ask_policy()))
            choices = np.where(is_legal, choices, others)
        return choices


def _hide(masks: Any, value: float, thread: int, _network: Any, _inputs: Any, q_values: th.Tensor) -> th.Tensor:
    if thread != threading.get_ident() or q_values.shape != masks.shape:
        return q_values
    return q_values.where(th.as_tensor(masks, device=q_values.device), value)
