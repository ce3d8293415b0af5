"""Ways to depart from the greedy action. They deal in choices, which number an env's actions from 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from sb3_dqnplus.arguments import NON_NEGATIVE, NONE, clean, require_instance
from sb3_dqnplus.spaces.observations import Observations


@dataclass(slots=True)
class Decision:
    """What is known when B envs must each choose among A actions. The network runs only if it is asked."""

    observations: Observations
    size: int  # B
    n_choices: int  # A
    masks: np.ndarray | None  # (B, A), or None if every action is legal.
    episode_starts: np.ndarray | None  # (B,), which `predict` has only if it was given them.
    exploration_rate: float
    is_training: bool  # False in `predict`, whose envs are not the training envs.
    q_values: Callable[[], np.ndarray]  # (B, A), and minus infinity where an action is illegal.
    greedy_choices: Callable[[], np.ndarray]  # (B,)

    def random_choices(self, rng: np.random.Generator, where: np.ndarray | None = None) -> np.ndarray:
        """A uniform legal choice for each env, or for those `where` is True."""
        if self.masks is None:
            return rng.integers(self.n_choices, size=self.size if where is None else np.count_nonzero(where))
        masks = self.masks if where is None else self.masks[where]
        return ((1 - rng.random(masks.shape)) * masks).argmax(axis=1)


class Exploration:
    """The base of all ways to explore. Its attributes are saved with the model."""

    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        """Return (B,) legal choices. Draw only from `rng`, so that runs repeat and resume exactly."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class EpsilonGreedy(Exploration):
    """Each env takes a random legal action with probability epsilon, which is the exploration rate."""

    @override
    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        draws, epsilon = rng.random(decision.size).tolist(), decision.exploration_rate
        explores = [draw < epsilon for draw in draws]
        if all(explores):
            return decision.random_choices(rng)
        choices = decision.greedy_choices()
        if any(explores):
            where = np.array(explores)
            choices[where] = decision.random_choices(rng, where)
        return choices


class Boltzmann(Exploration):
    """Draws each legal action with probability softmax(Q / temperature).

    :param temperature: In the units of the Q-values. By default it is the exploration rate, and follows its schedule.
    """

    def __init__(self, temperature: float | None = None) -> None:
        self.temperature = clean("temperature", temperature, NON_NEGATIVE | NONE)

    @override
    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        temperature = decision.exploration_rate if self.temperature is None else self.temperature
        q_values = decision.q_values()
        # The Gumbel-max trick needs no exponentials, and holds down to a temperature of 0.
        return (q_values + temperature * rng.gumbel(size=q_values.shape)).argmax(axis=1)


EXPLORATIONS = {"epsilon_greedy": EpsilonGreedy, "boltzmann": Boltzmann}


def make_exploration(exploration: Any) -> Exploration:
    """From the `exploration` argument: a name, a class or an instance."""
    if isinstance(exploration, str):
        return EXPLORATIONS[exploration]()
    if isinstance(exploration, Exploration) or not callable(exploration):
        return require_instance("exploration", exploration, Exploration)
    return require_instance("exploration", exploration(), Exploration)
