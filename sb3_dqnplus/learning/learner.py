"""Everything that is derived from a policy's networks, built together so that it goes stale together."""

from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.learning.target_network import TargetNetwork
from sb3_dqnplus.learning.update import Switches, Update
from sb3_dqnplus.networks.forward import TunedForward
from sb3_dqnplus.networks.q_function import QFunction


class Learner:
    def __init__(self, policy: DQNPolicy, switches: Switches) -> None:
        self._policy, self._switches = policy, switches
        self.online, self._target = TunedForward(policy.q_net), TunedForward(policy.q_net_target)
        self.q_function = QFunction(policy, self.online)
        self.update = Update(policy, self.online, self._target, switches)
        self.target_network = TargetNetwork(policy.q_net, policy.q_net_target)

    def can_act_for(self, policy: DQNPolicy) -> bool:
        return (
            policy is self._policy
            and policy._modules["q_net"] is self.online.q_net
            and self.online.snapshot.is_current()
        )

    def can_train(self, policy: DQNPolicy, switches: tuple) -> bool:
        return (
            self.can_act_for(policy)
            and switches == self._switches
            and policy._modules["q_net_target"] is self._target.q_net
            and self._target.snapshot.is_current()
        )

    def __reduce__(self) -> tuple:
        """A copy has weights of its own, so it is built anew."""
        return Learner, (self._policy, self._switches)
