"""The actor: it gives actions for observations, and can be sent to another process."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import generators
from sb3_dqnplus.acting.exploration import Decision, EpsilonGreedy, Exploration, EzGreedy, make_exploration
from sb3_dqnplus.acting.q_function import QFunction, Rows
from sb3_dqnplus.config import AccelerationConfig, ActorConfig
from sb3_dqnplus.networks.layers import noise_on
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import Observations, join

WARM_UP = EpsilonGreedy()


class Actor:
    """Acts by the online network of `policy`. A pickled actor holds neither the target network nor the optimizer.

    :param rng: For exploring in training. Other exploring has its own generator, so evaluating cannot change a run.
    """

    def __init__(
        self,
        policy: DQNPolicy,
        config: ActorConfig | None = None,
        acceleration: AccelerationConfig | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.config, self.acceleration = config or ActorConfig(), acceleration or AccelerationConfig()
        self.rng = rng or generators.new_generator()
        self.evaluation_rng = generators.far_ahead_of(self.rng)
        self._exploration = self.config.exploration, make_exploration(self.config.exploration)
        self.policy = policy

    @property
    def policy(self) -> DQNPolicy:
        return self._q_function.policy

    @policy.setter
    def policy(self, policy: DQNPolicy) -> None:
        self._q_function = QFunction(policy, self.acceleration)
        self._codec = ActionCodec(policy.action_space)
        self._is_noisy = hasattr(policy, "design") and getattr(policy.design, "noisy", False)

    @property
    def exploration(self) -> Exploration:
        if self._exploration[0] is not self.config.exploration:
            self._exploration = self.config.exploration, make_exploration(self.config.exploration)
        return self._exploration[1]

    def q_values(self, observation: Observations) -> np.ndarray:
        """Shape (actions,) for one observation and (B, actions) for a batch of B."""
        self._q_function.refresh()
        q_values = self._q_function.q_values(rows := self._q_function.rows(observation))
        return q_values if rows.is_batch else q_values[0]

    def return_distribution(self, observation: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Ascending returns and their probabilities, each with one more axis than the Q-values."""
        self._q_function.refresh()
        returns, probabilities = self._q_function.distribution(rows := self._q_function.rows(observation))
        return (returns, probabilities) if rows.is_batch else (returns[0], probabilities[0])

    def act(
        self,
        observation: Observations,
        exploration_rate: float | None = None,
        masks: Any = None,
        episode_starts: np.ndarray | None = None,
        state: Any = None,
        *,
        is_training: bool = True,
        is_warm_up: bool = False,
    ) -> tuple[np.ndarray, Any]:
        """Return an action for each observation, and the policy's next `state`, as SB3's `predict` does.

        :param exploration_rate: None is greedy play: no exploration, and no noise.
        :param masks: Which actions are legal.
        :param is_warm_up: Act uniformly at random, whatever the exploration.
        """
        q_function, is_greedy = self._q_function, exploration_rate is None and not is_warm_up
        has_own_rule = q_function.refresh()
        rows = q_function.rows(observation)
        if masks is not None:
            masks = self._codec.checked_masks(masks, (rows.size,) * rows.is_batch, "observation").reshape(rows.size, -1)

        next_state = state

        def ask_policy() -> np.ndarray:
            nonlocal next_state
            actions, next_state = self.policy.predict(observation, state, episode_starts, is_greedy)
            return actions

        own_rule = ask_policy if has_own_rule else None
        if is_greedy:
            choices = self._greedy_choices(rows, masks, own_rule)
        else:
            rng = self.rng if is_training else self.evaluation_rng
            q_values = partial(self._legal_q_values, rows, masks)
            greedy_choices = partial(self._greedy_choices, rows, masks, own_rule)
            decision = Decision(
                join(rows.parts),
                rows.size,
                self._codec.n_choices,
                masks,
                episode_starts,
                1.0 if is_warm_up or exploration_rate is None else exploration_rate,
                is_training,
                partial(self._with_noise, rng, q_values) if self._is_noisy else q_values,
                partial(self._with_noise, rng, greedy_choices) if self._is_noisy or has_own_rule else greedy_choices,
            )
            choices = self._explore(WARM_UP if is_warm_up else self.exploration, decision, rng)
        actions = self._codec.to_actions(choices)
        return actions if rows.is_batch else actions.reshape(()), next_state

    def _legal_q_values(self, rows: Rows, masks: np.ndarray | None) -> np.ndarray:
        q_values = self._q_function.q_values(rows)
        return q_values if masks is None else np.where(masks, q_values, -np.inf)

    def _greedy_choices(self, rows: Rows, masks: np.ndarray | None, own_rule: Any) -> np.ndarray:
        if own_rule:
            return self._q_function.own_choices(own_rule, rows, masks)
        return self._legal_q_values(rows, masks).argmax(1)

    def _with_noise(self, rng: np.random.Generator, function: Callable[[], np.ndarray]) -> np.ndarray:
        with noise_on(each_row=True), generators.torch_seeded_by(rng, self.policy.device):
            return function()

    def _explore(self, exploration: Exploration, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        choices = exploration.choose(decision, rng)
        if type(exploration) in (EzGreedy, EpsilonGreedy):
            return choices
        choices = np.array(choices)  # It may keep the array that it returns.
        is_well_formed = choices.shape == (decision.size,) and choices.dtype.kind in "iu"
        if not (is_well_formed and self._codec.are_legal(choices, decision.masks).all()):
            raise ValueError(
                f"{type(exploration).__name__}.choose must return {decision.size} legal choices, "
                f"as integers from 0 to {decision.n_choices - 1}, not {choices!r}."
            )
        return choices

    def seed(self, rng: np.random.Generator) -> None:
        """Go on from the state of `rng`. Whoever shares this actor's generator does too."""
        self.rng.bit_generator.state = rng.bit_generator.state
        self.evaluation_rng = generators.far_ahead_of(rng)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Act by new weights, such as a learner's `policy.q_net.state_dict()`."""
        self.policy.q_net.load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        """All but the weights, which are the learner's."""
        return {
            "rng": self.rng.bit_generator.state,
            "evaluation_rng": self.evaluation_rng.bit_generator.state,
            "exploration": self.exploration.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.evaluation_rng.bit_generator.state = state["evaluation_rng"]
        self.exploration.load_state_dict(state["exploration"])

    def __getstate__(self) -> dict[str, Any]:
        policy = copy(self.policy)
        policy._modules = {name: module for name, module in policy._modules.items() if name != "q_net_target"}
        vars(policy).pop("optimizer", None)
        return vars(self) | {"_q_function": policy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.policy = state["_q_function"]
