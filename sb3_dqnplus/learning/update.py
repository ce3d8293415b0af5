"""The one gradient step."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.batch import Batch, MaskedBatch
from sb3_dqnplus.learning.augmentation import shifted
from sb3_dqnplus.learning.compiling import compiled
from sb3_dqnplus.learning.optimizer_step import OptimizerStep
from sb3_dqnplus.learning.support_watch import SupportWatch
from sb3_dqnplus.learning.targets import Greedy, Munchausen, take
from sb3_dqnplus.networks.forward import Inputs, TunedForward, has_native_bf16
from sb3_dqnplus.networks.heads import CategoricalHead, Distribution
from sb3_dqnplus.networks.layers import current_noise
from sb3_dqnplus.parts import image_keys, join, split, split_space
from sb3_dqnplus.tape.player import Player


class Switches(NamedTuple):
    """The arguments of DQNPlus that shape its update."""

    double_q: bool
    loss: str
    munchausen: bool
    munchausen_alpha: float
    munchausen_temperature: float
    munchausen_clip: float
    random_shift: int
    precision: str
    compile: bool


class Outcome(NamedTuple):
    """Means over the batch by the names they are logged under, and (B,) priorities, valid until the next update."""

    means: dict[str, float]
    priorities: np.ndarray


class Update:
    def __init__(self, policy: DQNPolicy, online: TunedForward, target: TunedForward, switches: Switches) -> None:
        self._policy, self._online, self._target, self._switches = policy, online, target, switches
        self._bf16 = has_native_bf16(policy.device) if switches.precision == "auto" else switches.precision == "bf16"
        self._bf16 &= online.has_images
        self._device_type = policy.device.type
        self._rule: Greedy | Munchausen = Greedy()
        if switches.munchausen:
            self._rule = Munchausen(
                switches.munchausen_alpha, switches.munchausen_temperature, switches.munchausen_clip
            )
        head = online.head
        self._support_watch = SupportWatch(head.low, head.high) if isinstance(head, CategoricalHead) else None
        self._weights = online.snapshot.weights
        self._keys = list(split_space(policy.observation_space))
        self._shifted_keys = image_keys(policy.observation_space) if switches.random_shift else []
        self._first_action = int(policy.q_net.action_space.start)
        self._losses = compiled(self.losses) if switches.compile else self.losses
        self._player = Player(self._differentiate)
        self._optimizer_step = OptimizerStep()
        self.draws_random_numbers = bool(self._shifted_keys) or online.snapshot.may_be_random
        # glibc keeps freed memory up to twice the largest block it has seen freed, if that is under 32 MiB. Without
        # this, it returns a large network's gradients to the system after each update, to be faulted in again.
        np.empty(31 * 2**20, np.uint8)

    def __call__(self, batch: Batch, max_grad_norm: float) -> Outcome:
        """Learn from `batch`. A gradient that is not finite raises an error before it reaches the weights."""
        before, after = split(batch.observations), split(batch.next_observations)
        tensors: list[Any] = [batch.actions, batch.dones, batch.rewards, batch.discounts, batch.weights]
        tensors += [side[key] for side in (before, after) for key in self._keys]
        if isinstance(batch, MaskedBatch):
            tensors += [batch.masks, batch.next_masks]
        if self._can_be_taped(len(batch.indices)):
            names, report, gradients = self._player([tensor.numpy() for tensor in tensors], current_noise.mode)
            for weight, gradient in zip(self._weights, gradients, strict=True):
                weight.grad = gradient
        else:
            names, report, gradients = self._differentiate(*tensors)

        norm, *values = report[: 1 + len(names)].tolist()
        means = dict(zip(names, values, strict=True))
        if not math.isfinite(norm + sum(values)):
            raise ValueError(
                f"The loss is {means['loss']} and its gradient's norm {norm}, so training stopped before applying it. "
                "Lower `learning_rate`, or scale the rewards and observations."
            )
        if norm > max_grad_norm:
            th._foreach_mul_([gradient for gradient in gradients if gradient is not None], max_grad_norm / norm)
        self._optimizer_step(self._policy.optimizer)
        if self._support_watch:
            self._support_watch.note(means["cut_off"])
        return Outcome(means, report[1 + len(names) :])

    def _can_be_taped(self, batch_size: int) -> bool:
        return (
            not (self._switches.compile or self._shifted_keys)
            and self._online.can_be_taped(batch_size, backward=True)
            and self._target.can_be_taped(batch_size)
        )

    def _differentiate(self, *tensors: th.Tensor) -> tuple[list[str], np.ndarray, list[Any]]:
        """Return the names of the means, all that the host needs as one array, and the gradients."""
        actions, dones, rewards, discounts, weights, *rest = tensors
        n_keys = len(self._keys)
        before, after = (join(dict(zip(self._keys, rest[start:], strict=False))) for start in (0, n_keys))
        for weight in self._weights:
            weight.grad = None
        batch = Batch(before, actions, after, dones, rewards, discounts, weights, indices=None)  # type: ignore[arg-type]
        means, priorities = self._losses(batch, *rest[2 * n_keys :])
        means["loss"].backward()

        gradients = [weight.grad for weight in self._weights]
        # Unlike torch's norms, a dot product uses every thread.
        flat = [gradient.reshape(-1) for gradient in gradients if gradient is not None]
        norm = th.stack([values.dot(values) for values in flat]).sum().sqrt()
        summary = th.stack([norm, *(mean.detach() for mean in means.values())])
        return list(means), th.cat([summary, priorities.view(-1)]).cpu().numpy(), gradients

    def losses(
        self, batch: Batch, masks: th.Tensor | None = None, next_masks: th.Tensor | None = None
    ) -> tuple[dict[str, th.Tensor], th.Tensor]:
        """Return the loss among other means, and (B, 1) priorities. It never waits for the device."""
        online, target, head = self._online, self._target, self._online.head
        chooser = online if self._switches.double_q else target
        before, after = self._inputs(batch.observations), self._inputs(batch.next_observations)
        actions = batch.actions.long() - self._first_action
        fractions, next_fractions = (head.draw_fractions(len(actions)) for _ in range(2))

        # Within this, autocast lowers each weight once. The pass that needs gradients must be the one to do it.
        with th.autocast(self._device_type, enabled=False) if self._bf16 else nullcontext():
            self._set_training_mode(True)
            outputs = online(before(online), fractions)
            with th.no_grad():
                # Choose as when acting: without dropout, and without moving batch norm's statistics.
                self._set_training_mode(False)
                valued = target(after(target), next_fractions)
                next_q = head.q_values(valued if chooser is target else online(after(online)))

        with th.no_grad():
            future = self._rule.future(head, valued, next_q, next_masks)
            rewards = self._rule.rewards(
                batch.rewards,
                actions,
                lambda: head.q_values(outputs if chooser is online else target(before(target))),
                masks,
            )
            carried = (1 - batch.dones) * batch.discounts
            wanted = Distribution(rewards + carried * future.returns, future.chances)

        taken = take(outputs, actions)
        fit = head.fit(taken, wanted, fractions, self._switches.loss)
        q_values = head.q_values(taken.detach())
        td_errors = (wanted.mean() - q_values).abs()
        means = {"loss": (batch.weights * fit.losses).mean(), "mean_q": q_values.mean(), "td_error": td_errors.mean()}
        if fit.cut_off is not None:
            # What each bootstrap cuts off adds up over the horizon.
            means["cut_off"] = (fit.cut_off / (1 - carried).clamp(min=0.01)).mean()
        return means, td_errors if fit.priorities is None else fit.priorities

    def _inputs(self, observations: Any) -> Callable[[TunedForward], Inputs]:
        """Augment observations, and return a function that prepares them for either network."""
        parts = split(observations)
        parts = parts | {key: shifted(parts[key], self._switches.random_shift) for key in self._shifted_keys}
        if self._online.snapshot.is_plain and self._target.snapshot.is_plain:
            shared = self._online.prepare(join(parts), self._bf16)
            return lambda _: shared
        # An unknown extractor may scale its input in place.
        return lambda network: network.prepare(join({key: part.clone() for key, part in parts.items()}), self._bf16)

    def _set_training_mode(self, training: bool) -> None:
        if not self._online.snapshot.is_plain:
            self._policy.set_training_mode(training)
