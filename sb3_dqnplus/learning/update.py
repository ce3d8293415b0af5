"""The one gradient step."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.batch import Batch
from sb3_dqnplus.learning.compiling import compiled
from sb3_dqnplus.learning.optimizer_step import OptimizerStep
from sb3_dqnplus.learning.targets import LOSSES, td_targets
from sb3_dqnplus.networks.forward import TunedForward, has_native_bf16
from sb3_dqnplus.parts import join, split, split_space
from sb3_dqnplus.tape.player import Player


class Switches(NamedTuple):
    double_q: bool
    loss: str
    precision: str
    compile: bool


class Outcome(NamedTuple):
    """Means over the batch, and (B,) each transition's absolute TD error, which the next update may overwrite."""

    loss: float
    mean_q: float
    td_error: float
    td_errors: np.ndarray


class Update:
    def __init__(self, policy: DQNPolicy, online: TunedForward, target: TunedForward, switches: Switches) -> None:
        self._policy, self._online, self._target, self._switches = policy, online, target, switches
        self._bf16 = has_native_bf16(policy.device) if switches.precision == "auto" else switches.precision == "bf16"
        self._weights = online.snapshot.weights
        self._keys = list(split_space(policy.observation_space))
        self._first_action = int(policy.q_net.action_space.start)
        self._losses = compiled(self.losses) if switches.compile else self.losses
        self._player = Player(self._differentiate)
        self._optimizer_step = OptimizerStep()
        # glibc keeps freed memory up to twice the largest block it has seen freed, if that is under 32 MiB. Without
        # this, it returns a large network's gradients to the system after each update, to be faulted in again.
        np.empty(31 * 2**20, np.uint8)

    def __call__(self, batch: Batch, max_grad_norm: float) -> Outcome:
        """Learn from `batch`. A gradient that is not finite raises an error before it reaches the weights."""
        before, after = split(batch.observations), split(batch.next_observations)
        tensors = [batch.actions, batch.dones, batch.rewards, batch.discounts, batch.weights]
        tensors += [side[key] for side in (before, after) for key in self._keys]
        if self._can_be_taped(len(batch.indices)):
            report, gradients = self._player([tensor.numpy() for tensor in tensors])
            for weight, gradient in zip(self._weights, gradients, strict=True):
                weight.grad = gradient
        else:
            report, gradients = self._differentiate(*tensors)

        norm, loss, mean_q, td_error = report[:4].tolist()
        if not math.isfinite(norm + loss):
            raise ValueError(
                f"The loss is {loss} and its gradient's norm {norm}, so training stopped before applying it. "
                "Lower `learning_rate`, or scale the rewards and observations."
            )
        if norm > max_grad_norm:
            th._foreach_mul_([gradient for gradient in gradients if gradient is not None], max_grad_norm / norm)
        self._optimizer_step(self._policy.optimizer)
        return Outcome(loss, mean_q, td_error, report[4:])

    def _can_be_taped(self, batch_size: int) -> bool:
        return (
            not self._switches.compile
            and self._online.can_be_taped(batch_size, backward=True)
            and self._target.can_be_taped(batch_size)
        )

    def _differentiate(self, *tensors: th.Tensor) -> tuple[np.ndarray, list[Any]]:
        """Return the gradients, and in one array, so that the device is waited for once, all that the host needs."""
        actions, dones, rewards, discounts, weights, *parts = tensors
        n_keys = len(self._keys)
        before, after = (join(dict(zip(self._keys, side, strict=True))) for side in (parts[:n_keys], parts[n_keys:]))
        for weight in self._weights:
            weight.grad = None
        loss, q_values, td_errors = self._losses(before, actions, after, dones, rewards, discounts, weights)
        loss.backward()

        gradients = [weight.grad for weight in self._weights]
        norm = th.nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None], foreach=True)
        summary = th.stack([norm, loss.detach(), q_values.mean(), td_errors.mean()])
        return th.cat([summary, td_errors.view(-1)]).cpu().numpy(), gradients

    def losses(
        self,
        observations: Any,
        actions: th.Tensor,
        next_observations: Any,
        dones: th.Tensor,
        rewards: th.Tensor,
        discounts: th.Tensor,
        weights: th.Tensor,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Return the loss, and (B, 1) Q-values and absolute TD errors. It never waits for the device."""
        with th.no_grad():
            if self._switches.double_q:
                # Choose as when acting: without dropout, and without moving batch norm's statistics.
                self._set_training_mode(False)
                choosing_q = self._online(self._own_copy(next_observations), self._bf16)
                valuing_q = self._target(next_observations, self._bf16)
            else:
                choosing_q = valuing_q = self._target(next_observations, self._bf16)
            targets = td_targets(rewards, dones, discounts, choosing_q, valuing_q)

        self._set_training_mode(True)
        q_values = self._online(observations, self._bf16).gather(1, actions.long() - self._first_action)
        loss = (weights * LOSSES[self._switches.loss](q_values, targets)).mean()
        return loss, q_values.detach(), (targets - q_values.detach()).abs()

    def _set_training_mode(self, training: bool) -> None:
        if not self._online.snapshot.is_plain:
            self._policy.set_training_mode(training)

    def _own_copy(self, observations: Any) -> Any:
        """An unknown extractor may scale its input in place."""
        if self._online.snapshot.is_plain:
            return observations
        return join({key: part.clone() for key, part in split(observations).items()})
