"""The speed tricks of a gradient step, around a loss that knows nothing of them."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.acceleration.compiling import compiled
from sb3_dqnplus.acceleration.fingerprint import have_hooks, requires_grad
from sb3_dqnplus.acceleration.images import has_native_bf16
from sb3_dqnplus.acceleration.network import FastNetworks
from sb3_dqnplus.acceleration.optimizer import OptimizerStep
from sb3_dqnplus.config import AccelerationConfig
from sb3_dqnplus.data import Batch, Columns
from sb3_dqnplus.networks.memory import core_of


def keep_freed_memory() -> None:
    """Keep glibc from returning a large network's gradients to the system after each update, to be faulted in again.

    It holds on to freed memory up to twice the largest block that it has seen freed, if that is under 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


class FastUpdate(FastNetworks):
    """:param is_loss_plain: Whether `loss` is all our code, and does the same operations on any batch."""

    def __init__(
        self,
        policy: DQNPolicy,
        config: AccelerationConfig,
        key: Hashable,
        loss: Callable[..., Any],
        is_loss_plain: bool,
    ) -> None:
        super().__init__(policy, ["q_net", "q_net_target"], config, key)
        self.online, self.target = self.fingerprints
        self._online_data, self._target_data = ([*map(th.detach, each.weights)] for each in self.fingerprints)
        self.may_be_random = self.online.may_be_random or not is_loss_plain
        self.step_optimizer = OptimizerStep(config)

        if config.precision == "auto":
            self._bf16 = self.has_images and config.uses("bf16") and has_native_bf16(policy.device)
        else:
            self._bf16 = self.has_images and bool(config.accelerate) and config.precision == "bf16"
        self._device_type = policy.device.type
        is_compiled = config.compile and bool(config.accelerate)
        self._loss = compiled(loss) if is_compiled else loss
        # Over a sequence, torch's fused LSTM is faster than a tape of its steps.
        if is_compiled or not is_loss_plain or self.has_images or core_of(policy.q_net):
            self.largest_taped_batch = 0
        if config.uses("heap"):
            keep_freed_memory()

    def loss(self, batch: Batch) -> Any:
        # Within this, autocast lowers each weight once. The pass that needs gradients must be the first.
        with th.autocast(self._device_type, enabled=False) if self._bf16 else nullcontext():
            return self._loss(batch, partial(self.prepare, bf16=self._bf16))

    def move_target(self, share: float) -> None:
        """Mix `share` of each online weight into the target's, all in one call."""
        th._foreach_lerp_(self._target_data, self._online_data, share)

    def run[T](self, differentiate: Callable[[Batch], T], batch: Batch) -> T:
        """`differentiate(batch)`, whose results are valid until the next call."""
        if batch.rewards.shape[0] <= self.largest_taped_batch and not have_hooks(self.online.weights):
            inputs = batch.columns()

            def record(columns: Columns) -> T:
                return differentiate(batch.with_columns(columns))

            if not any(map(requires_grad, inputs.values())) and (tape := self._tapes.find(record, inputs)):
                return tape.play(inputs)
        return differentiate(batch)
