"""The speed tricks of acting: from NumPy observations to NumPy Q-values."""

from threading import Lock
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.acceleration.network import FastNetworks
from sb3_dqnplus.config import AccelerationConfig
from sb3_dqnplus.networks.layers import current_noise
from sb3_dqnplus.networks.memory import recalling
from sb3_dqnplus.spaces.observations import join

LARGEST_PADDING = 64
STATES = ("states",)  # The key of a recurrent network's, which is like that of no observation.


class FastInference(FastNetworks):
    def __init__(self, policy: DQNPolicy, config: AccelerationConfig) -> None:
        super().__init__(policy, ["q_net"], config)
        self._tapes_in_use = Lock()  # A tape has one set of buffers, and servers predict from many threads.

    def q_values(self, arrays: dict[Any, np.ndarray], size: int) -> np.ndarray:
        """(B, A) for the parts of `size` observations. If `arrays` has `STATES`, the next ones follow in each row."""
        if 0 < size <= self.largest_taped_batch:
            # Batches of nearby sizes share a tape. With noise they cannot, as each row draws its own.
            n_rows, noise = size, current_noise.mode
            if size > 2 and noise is None:
                n_rows += -size % min(1 << (size - 1).bit_length(), LARGEST_PADDING)
            with self._tapes_in_use:
                if tape := self._tapes.find(self._compute, arrays, n_rows, noise):
                    return tape.play(arrays)[:size].copy()
        return self._compute(self.as_tensors(arrays))

    def as_tensors(self, arrays: dict[Any, np.ndarray]) -> dict[Any, th.Tensor]:
        device = self._policy.device
        return {key: th.tensor(np.ascontiguousarray(array), device=device) for key, array in arrays.items()}

    @th.no_grad()
    def _compute(self, parts: dict[Any, th.Tensor]) -> np.ndarray:
        self._policy.set_training_mode(False)
        observations = self.prepare(join({key: part for key, part in parts.items() if key != STATES}))
        if STATES not in parts:
            return self._policy.q_net(observations).float().cpu().numpy()
        with recalling(parts[STATES]) as memory:
            return th.cat([self._policy.q_net(observations).float(), memory.next_states], dim=1).cpu().numpy()
