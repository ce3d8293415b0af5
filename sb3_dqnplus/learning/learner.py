"""The learner: it moves the online network by batches, and the target network after it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import generators
from sb3_dqnplus.acceleration.update import FastUpdate
from sb3_dqnplus.config import AccelerationConfig, LearnerConfig, LossConfig
from sb3_dqnplus.data import Batch
from sb3_dqnplus.learning.loss import TDLoss
from sb3_dqnplus.learning.scaling import Scaler
from sb3_dqnplus.learning.support_watch import SupportWatch
from sb3_dqnplus.networks.layers import noise_on
from sb3_dqnplus.networks.prediction import head_of
from sb3_dqnplus.networks.scaling import value_scale_of

_loss_settings = attrgetter(*(each.name for each in fields(LossConfig)))
# A smaller gap to the best action may be only noise. It is a share of the batch's mean TD error.
SMALLEST_CLEAR_GAP = 1.0
# The weight of the largest priority in that of a sequence, as in R2D2. The rest goes to their mean.
SHARE_OF_LARGEST = 0.9


class UpdateResult(NamedTuple):
    """Means over the batch, by the names that they are logged under, and (B,) results for its transitions.

    `are_off_policy` marks the actions that the network now holds to be clearly worse than the best.
    """

    metrics: dict[str, float]
    priorities: np.ndarray
    are_off_policy: np.ndarray


class Learner:
    """Trains `policy`, and is the only part that touches its optimizer and its target network. It needs no env.

    :param rng: The source of its noise, dropout and augmentation.
    """

    def __init__(
        self,
        policy: DQNPolicy,
        config: LearnerConfig | None = None,
        acceleration: AccelerationConfig | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.policy = policy
        self.config, self.acceleration = config or LearnerConfig(), acceleration or AccelerationConfig()
        self.rng = rng or generators.new_generator()
        self.steps_since_target_update = 0
        self._support_watch = SupportWatch()
        self._fast: FastUpdate | None = None
        self._scaler: Scaler | None = None
        TDLoss(policy, self.config)  # Settings that do not suit the policy are refused now.

    def fast_update(self) -> FastUpdate:
        """The loss with its speed tricks, made anew if the networks or the settings have changed."""
        config, key = self.config, _loss_settings(self.config)
        if self._fast is None or not self._fast.is_current(self.policy, self.acceleration, key):
            is_ours = isinstance(config.loss, str) and config.extra_loss is None
            loss = TDLoss(self.policy, config)
            self._fast = FastUpdate(self.policy, self.acceleration, key, loss, is_ours)
            self._scaler = Scaler(self.policy) if value_scale_of(self.policy.q_net) else None
        return self._fast

    def step(self, batch: Batch) -> UpdateResult:
        """Make one gradient step. A gradient that is not finite raises an error before it reaches the weights."""
        fast, scaler = self.fast_update(), self._scaler
        if scaler:
            scaler.before_update(batch)
        with self._own_randomness() if fast.may_be_random or self.config.random_shift else nullcontext():
            names, on_device, gradients = fast.run(partial(self._differentiate, fast), batch)

        summary = (on_device if on_device.is_cpu else on_device.cpu()).numpy()
        norm, *means = summary[: 1 + len(names)].tolist()
        metrics = dict(zip(names, means, strict=True))
        if not math.isfinite(norm + sum(means)):
            raise ValueError(
                f"The loss is {metrics['loss']} and its gradient's norm {norm}, so training stopped before that "
                "update. Lower `learning_rate`, or scale the rewards and observations."
            )
        for weight, gradient in zip(fast.online.weights, gradients, strict=True):
            if norm > self.config.max_grad_norm and gradient is not None:
                gradient.mul_(self.config.max_grad_norm / norm)
            if weight.grad is not gradient:  # A tape's are in place from its last run, unless a user cleared them.
                weight.grad = gradient
        fast.step_optimizer(self.policy.optimizer)
        priorities, targets, gaps = summary[1 + len(names) :].reshape(3, -1)
        if scaler:
            scaler.after_update(targets)
        if "cut_off" in metrics:
            self._support_watch.note(metrics["cut_off"], head_of(self.policy.q_net))
        if batch.states is not None:
            steps = priorities.reshape(-1, len(batch.states))
            steps[:] = SHARE_OF_LARGEST * steps.max(axis=0) + (1 - SHARE_OF_LARGEST) * steps.mean(axis=0)
        return UpdateResult(metrics, priorities.copy(), gaps > SMALLEST_CLEAR_GAP * metrics["td_error"])

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        with noise_on(), generators.torch_seeded_by(self.rng, self.policy.device):
            yield

    def _differentiate(self, fast: FastUpdate, batch: Batch) -> tuple[list[str], th.Tensor, list[Any]]:
        """Return the names of the means, all that the host needs as one tensor, and the gradients."""
        self.policy.optimizer.zero_grad()
        for weight in fast.online.weights:  # The optimizer may hold only some of them.
            weight.grad = None
        objective, means, *each_transition = fast.loss(batch)
        objective.backward()

        gradients = [weight.grad for weight in fast.online.weights]
        # Unlike torch's norms, a dot product uses every thread.
        flat = [gradient.reshape(-1) for gradient in gradients if gradient is not None]
        norm = th.stack([values.dot(values) for values in flat]).sum().sqrt()
        summary = th.stack([norm, *(mean.detach() for mean in means.values())])
        return list(means), th.cat([summary, *each_transition]), gradients

    def update_target(self, n_steps: int = 0) -> None:
        """Count `n_steps` more steps, and make the Polyak updates that are due, all in one pass."""
        n_due, self.steps_since_target_update = divmod(
            self.steps_since_target_update + n_steps, self.config.target_update_interval
        )
        if n_due:
            fast = self.fast_update()
            fast.move_target(1 - (1 - self.config.tau) ** n_due)
            for online, target in zip(fast.online.buffers, fast.target.buffers, strict=True):
                target.copy_(online)  # Such as batch norm's statistics.

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": self.policy.state_dict(),
            "optimizer": self.policy.optimizer.state_dict(),
            "steps_since_target_update": self.steps_since_target_update,
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self.policy.optimizer.load_state_dict(deepcopy(state["optimizer"]))  # Torch would share its tensors.
        self.steps_since_target_update = state["steps_since_target_update"]
        self.rng.bit_generator.state = state["rng"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fast": None, "_scaler": None}  # A copy has weights of its own.
