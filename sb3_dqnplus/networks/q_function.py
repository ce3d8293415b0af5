"""The online network as a function from NumPy observations to NumPy Q-values."""

from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dqnplus.arguments import checked_masks
from sb3_dqnplus.networks.forward import TunedForward
from sb3_dqnplus.networks.layers import current_noise
from sb3_dqnplus.networks.policies import DQNPlusPolicy
from sb3_dqnplus.parts import Observations, join, split, split_space
from sb3_dqnplus.tape.player import Player


class QFunction:
    def __init__(self, policy: DQNPolicy, forward: TunedForward) -> None:
        self._policy, self._forward = policy, forward
        self._shapes = {key: part.shape for key, part in split_space(policy.observation_space).items()}
        self._first_action = policy.q_net.action_space.start
        self._player = Player(self._compute)
        self._tapes_in_use = Lock()  # A tape has one set of buffers, and servers predict from many threads.
        # Otherwise the policy has its own way to choose.
        self._gives_the_actions = type(policy.q_net)._predict is QNetwork._predict and all(
            getattr(type(policy), name) is getattr(DQNPlusPolicy, name)
            for name in ("predict", "_predict", "obs_to_tensor")
        )

    def __call__(self, observation: Observations) -> np.ndarray:
        """Shape (actions,) for one observation and (B, actions) for a batch of B."""
        arrays, is_batch = self._as_batch(observation)
        if self._forward.can_be_taped(len(arrays[0])):
            with self._tapes_in_use:
                q_values = self._player(arrays, current_noise.mode)
                return (q_values if is_batch else q_values[0]).copy()
        q_values = self._compute(*self._as_tensors(arrays))
        return q_values if is_batch else q_values[0]

    def best_actions(
        self, observation: Observations, state: Any, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, Any]:
        """`policy.predict`, among the actions that `masks` allow."""
        if masks is None and not self._gives_the_actions:
            actions, state = self._policy.predict(observation, state, episode_start, deterministic)
            return np.asarray(actions), state
        q_values = self(observation)
        if masks is not None:
            q_values = np.where(checked_masks(masks, q_values.shape, "observation"), q_values, -np.inf)
        return np.asarray(q_values.argmax(axis=-1) + self._first_action), state

    @th.no_grad()
    def distribution(self, observation: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Ascending returns and their chances, each with one more axis than the Q-values."""
        arrays, is_batch = self._as_batch(observation)
        returns, chances = self._forward.head.distribution(self._outputs(self._as_tensors(arrays)))
        if chances is None:
            returns, chances = returns.sort().values, th.full_like(returns, 1 / returns.shape[-1])
        rows = slice(None) if is_batch else 0
        return returns[rows].cpu().numpy().copy(), chances[rows].cpu().numpy()

    @th.no_grad()
    def _compute(self, *parts: th.Tensor) -> np.ndarray:
        return self._forward.head.q_values(self._outputs(parts)).float().cpu().numpy()

    def _outputs(self, parts: Sequence[th.Tensor]) -> th.Tensor:
        self._policy.set_training_mode(False)
        return self._forward(self._forward.prepare(join(dict(zip(self._shapes, parts, strict=True)))))

    def _as_tensors(self, arrays: list[np.ndarray]) -> list[th.Tensor]:
        return [th.tensor(np.ascontiguousarray(array), device=self._policy.device) for array in arrays]

    def _as_batch(self, observation: Any) -> tuple[list[np.ndarray], bool]:
        parts = split(observation)
        if parts.keys() != self._shapes.keys():
            raise ValueError(f"The observation {observation!r} does not fit {self._policy.observation_space}.")
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("Got a tuple as the observation: gymnasium's `reset` returns `observation, info`.")
        arrays, is_single, is_batch = [], True, True
        for key, shape in self._shapes.items():
            arrays.append(array := np.asarray(parts[key]))
            is_single &= array.shape == shape
            is_batch &= array.shape == arrays[0].shape[:1] + shape
        if is_single:
            return [array[None] for array in arrays], False
        if is_batch:
            return arrays, True
        # SB3 transposes channels-last images, and explains any other mismatch.
        tensors, is_batch = self._policy.obs_to_tensor(join(dict(zip(self._shapes, arrays, strict=True))))
        return [part.cpu().numpy() for part in split(tensors).values()], is_batch
