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
from sb3_dqnplus.networks.memory import LstmCore, State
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
        self.codec = self._q_function.codec
        self._is_noisy = hasattr(policy, "design") and getattr(policy.design, "noisy", False)

    @property
    def exploration(self) -> Exploration:
        if self._exploration[0] is not self.config.exploration:
            self._exploration = self.config.exploration, make_exploration(self.config.exploration)
        return self._exploration[1]

    @property
    def core(self) -> LstmCore | None:
        """The network's memory, if it has one."""
        return self._q_function.core

    def q_values(
        self, observation: Observations, state: State | None = None, episode_starts: Any = None, actions: Any = None
    ) -> np.ndarray:
        """Shape (choices,) for one observation and (B, choices) for a batch of B. With `actions`, () or (B,)."""
        q_function = self._q_function
        q_function.refresh()
        rows = q_function.rows(observation, state, episode_starts)
        if actions is None:
            q_values = q_function.q_values(rows)
        else:
            q_values = q_function.prediction(rows, actions).q_values().numpy(force=True)
        return q_values if rows.is_batch else q_values[0]

    def return_distribution(
        self, observation: Observations, state: State | None = None, episode_starts: Any = None, actions: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ascending returns and their probabilities, each with one more axis than the Q-values."""
        if actions is None and self.codec.n_branches > 1:
            raise ValueError("With branches, only a whole action has a distribution of returns. Pass `actions`.")
        self._q_function.refresh()
        rows = self._q_function.rows(observation, state, episode_starts)
        returns, probabilities = self._q_function.distribution(rows, actions)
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
        q_function, codec, is_greedy = self._q_function, self.codec, exploration_rate is None and not is_warm_up
        has_own_rule, rng = q_function.refresh(), self.rng if is_training else self.evaluation_rng
        rows = q_function.rows(observation, state, episode_starts)
        if masks is not None:
            masks = codec.checked_masks(masks, (rows.size,) * rows.is_batch, "observation").reshape(rows.size, -1)
            masks = codec.to_choice_masks(masks)

        next_state = state
        if rows.states is not None:  # A memory must see every observation, even where the action is random.
            step = partial(q_function.step, rows)
            known, next_state = self._with_noise(rng, step) if self._is_noisy and not is_greedy else step()
            rows = rows._replace(q_values=known)

        def ask_policy() -> np.ndarray:
            nonlocal next_state
            actions, own_state = self.policy.predict(observation, state, episode_starts, is_greedy)
            next_state = own_state if rows.states is None else next_state
            return actions

        own_rule = ask_policy if has_own_rule else None
        if is_greedy:
            choices = self._greedy_choices(rows, masks, own_rule)
        else:
            q_values = partial(self._legal_q_values, rows, masks)
            greedy_choices = partial(self._greedy_choices, rows, masks, own_rule)
            decision = Decision(
                join(rows.parts),
                rows.size,
                codec.n_choices,
                masks,
                episode_starts,
                1.0 if is_warm_up or exploration_rate is None else exploration_rate,
                is_training,
                partial(self._with_noise, rng, q_values) if self._is_noisy else q_values,
                partial(self._with_noise, rng, greedy_choices) if self._is_noisy or has_own_rule else greedy_choices,
                codec.branches if codec.n_branches > 1 else None,
            )
            choices = self._explore(WARM_UP if is_warm_up else self.exploration, decision, rng)
        if self.core:
            next_state = self.core.after(next_state, choices)
        actions = codec.to_actions(choices)
        return actions if rows.is_batch else actions.reshape(codec.shape), next_state

    def _legal_q_values(self, rows: Rows, masks: np.ndarray | None) -> np.ndarray:
        q_values = self._q_function.q_values(rows)
        return q_values if masks is None else np.where(masks, q_values, -np.inf)

    def _greedy_choices(self, rows: Rows, masks: np.ndarray | None, own_rule: Any) -> np.ndarray:
        if own_rule:
            choices = self._q_function.own_choices(own_rule, rows, masks)
        else:
            choices = self.codec.best(self._legal_q_values(rows, masks))
        return choices if self.codec.n_branches > 1 else choices[:, 0]

    def _with_noise[T](self, rng: np.random.Generator, function: Callable[[], T]) -> T:
        with noise_on(each_row=True), generators.torch_seeded_by(rng, self.policy.device):
            return function()

    def _explore(self, exploration: Exploration, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        choices = exploration.choose(decision, rng)
        if type(exploration) in (EzGreedy, EpsilonGreedy):
            return choices
        choices = np.array(choices)  # It may keep the array that it returns.
        is_well_formed = choices.shape == decision.shape and choices.dtype.kind in "iu"
        if not (is_well_formed and self.codec.are_legal(choices.reshape(decision.size, -1), decision.masks).all()):
            raise ValueError(
                f"{type(exploration).__name__}.choose must return {' by '.join(map(str, decision.shape))} legal "
                f"choices, as integers from 0 to {decision.n_choices - 1}, not {choices!r}."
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
