"""The one gradient step."""

from typing import NamedTuple

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.batch import Batch
from sb3_dqnplus.learning.targets import LOSSES, td_targets
from sb3_dqnplus.networks.forward import TunedForward


class Outcome(NamedTuple):
    """The loss, and for each transition (B, 1) its Q-value and absolute TD error."""

    loss: th.Tensor
    q_values: th.Tensor
    td_errors: th.Tensor


class Update:
    """Turns a batch into gradients, and those into new weights. Neither half waits for the device."""

    def __init__(self, policy: DQNPolicy, forward: TunedForward, *, double_q: bool, loss: str, bf16: bool) -> None:
        self._policy, self._forward = policy, forward
        self._online, self._target = policy.q_net, policy.q_net_target
        self._parameters = list(self._online.parameters())
        self._first_action = int(self._online.action_space.start)
        self._double_q, self._loss, self._bf16 = double_q, LOSSES[loss], bf16

    def compute_gradients(self, batch: Batch) -> Outcome:
        with th.no_grad():
            valuing_q = choosing_q = self._forward(self._target, batch.next_observations, self._bf16)
            if self._double_q:
                # Choose as when acting: without dropout, and without moving batch norm's statistics.
                self._policy.set_training_mode(False)
                choosing_q = self._forward(self._online, batch.next_observations, self._bf16)
            targets = td_targets(batch, choosing_q, valuing_q)

        self._policy.set_training_mode(True)
        all_q = self._forward(self._online, batch.observations, self._bf16)
        q_values = all_q.gather(1, batch.actions.long() - self._first_action)
        loss = (batch.weights * self._loss(q_values, targets)).mean()
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        q_values = q_values.detach()
        return Outcome(loss.detach(), q_values, (targets - q_values).abs_())

    def apply_gradients(self, max_grad_norm: float) -> None:
        th.nn.utils.clip_grad_norm_(self._parameters, max_grad_norm, foreach=True)
        self._policy.optimizer.step()
