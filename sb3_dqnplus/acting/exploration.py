"""Ways to depart from the greedy action. They deal in choices, which number a network's outputs from 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from xxhash import xxh3_64_intdigest

from sb3_dqnplus.arguments import NON_NEGATIVE, NONE, clean, require_instance
from sb3_dqnplus.spaces.branches import Branches
from sb3_dqnplus.spaces.observations import Observations, split

ZIPF_EXPONENT = 2
LONGEST_HOLD = 100


@dataclass(slots=True)
class Decision:
    """What is known when B envs must each choose among A actions. The network runs only if it is asked.

    With D `branches`, each env makes a choice in every one, so choices are (B, D) where they would be (B,).
    """

    observations: Observations
    size: int  # B
    n_choices: int  # A
    masks: np.ndarray | None  # (B, A), or None if every action is legal.
    episode_starts: np.ndarray | None  # (B,), which `predict` has only if it was given them.
    exploration_rate: float
    is_training: bool  # False in `predict`, whose envs are not the training envs.
    q_values: Callable[[], np.ndarray]  # (B, A), and minus infinity where an action is illegal.
    greedy_choices: Callable[[], np.ndarray]  # (B,)
    branches: Branches | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the choices."""
        return (self.size, self.branches.count) if self.branches else (self.size,)

    def best(self, values: np.ndarray) -> np.ndarray:
        """The choices with the largest of (B, A) `values`."""
        return self.branches.argmax(values) + self.branches.first_columns if self.branches else values.argmax(axis=1)

    def random_choices(self, rng: np.random.Generator, where: np.ndarray | None = None) -> np.ndarray:
        """Uniform legal choices: all of them, or those `where` is True."""
        if self.branches:
            choices = self.best((1 - rng.random((self.size, self.n_choices))) * (self.masks is None or self.masks))
            return choices if where is None else choices[where]
        if self.masks is None:
            return rng.integers(self.n_choices, size=self.size if where is None else np.count_nonzero(where))
        masks = self.masks if where is None else self.masks[where]
        return ((1 - rng.random(masks.shape)) * masks).argmax(axis=1)


class Exploration:
    """The base of all ways to explore. Its attributes are saved with the model."""

    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        """Return legal choices. Draw only from `rng`, so that runs repeat and resume exactly."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class EpsilonGreedy(Exploration):
    """Each choice is a random legal one with probability epsilon, which is the exploration rate."""

    @override
    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        draws, epsilon = rng.random(math.prod(decision.shape)).tolist(), decision.exploration_rate
        explores = [draw < epsilon for draw in draws]
        if all(explores):
            return decision.random_choices(rng)
        choices = decision.greedy_choices()
        if any(explores):
            where = np.reshape(explores, decision.shape)
            choices[where] = decision.random_choices(rng, where)
        return choices


# A choice, the steps that are left of it, and a digest of the observation that it was last made at. Saved as it is.
type Hold = tuple[int, int, int]


class EzGreedy(EpsilonGreedy):
    """Holds each random action for a Zipf-distributed number of steps (Dabney et al., 2021), and so gets further.

    A hold ends early once its action changes nothing. The exploration rate is still the share of steps that explore.
    """

    def __init__(self) -> None:
        self._holds: dict[int, Hold] = {}  # By the choice's place among those of all envs.
        self._n_holds = self._n_steps_held = 1

    @override
    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        if not decision.is_training:  # Nothing says that one call of `predict` follows on from another.
            return super().choose(decision, rng)
        rate, mean_length = decision.exploration_rate, self._n_steps_held / self._n_holds
        probability = rate / (rate + (1 - rate) * mean_length) if rate < 1 else 1.0
        shape, digest = decision.shape, _Digests(decision)
        holds = self._continued(decision, digest) if self._holds else {}
        draws = rng.random(math.prod(shape)).tolist()
        if any(starts := [draw < probability and place not in holds for place, draw in enumerate(draws)]):
            where = np.reshape(starts, shape)
            random_choices = decision.random_choices(rng, where).tolist()
            for place, choice in zip(np.flatnonzero(where).tolist(), random_choices, strict=True):
                n_steps = min(rng.zipf(ZIPF_EXPONENT), LONGEST_HOLD)
                holds[place] = choice, n_steps - 1, digest[place * decision.size // len(draws)]
                self._n_holds += 1
        choices = decision.greedy_choices() if len(holds) < len(draws) else np.zeros(shape, np.int64)
        for place, (choice, *_) in holds.items():
            choices.flat[place] = choice
        self._holds, self._n_steps_held = holds, self._n_steps_held + len(holds)
        return choices

    def _continued(self, decision: Decision, digest: _Digests) -> dict[int, Hold]:
        holds, starts, masks = {}, decision.episode_starts, decision.masks
        n_branches = decision.branches.count if decision.branches else 1
        for place, (choice, n_left, last_digest) in self._holds.items():
            env = place // n_branches
            is_open = (
                n_left and decision.exploration_rate and env < decision.size and (starts is None or not starts[env])
            )
            if is_open and (masks is None or masks[env, choice]) and digest[env] != last_digest:
                holds[place] = choice, n_left - 1, digest[env]
        return holds


class _Digests(dict[int, int]):
    """Of each env's observation, worked out when first needed."""

    def __init__(self, decision: Decision) -> None:
        self._observations = decision.observations

    def __missing__(self, env: int) -> int:
        self[env] = xxh3_64_intdigest(b"".join(part[env].tobytes() for part in split(self._observations).values()))
        return self[env]


class Boltzmann(Exploration):
    """Draws each legal action with probability softmax(Q / temperature).

    :param temperature: In the units of the Q-values. By default it is the exploration rate, and follows its schedule.
    """

    def __init__(self, temperature: float | None = None) -> None:
        self.temperature = clean("temperature", temperature, NON_NEGATIVE | NONE)

    @override
    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        temperature = decision.exploration_rate if self.temperature is None else self.temperature
        q_values = decision.q_values() / math.prod(decision.shape[1:])  # An action's value is its branches' mean.
        # The Gumbel-max trick needs no exponentials, and holds down to a temperature of 0.
        return decision.best(q_values + temperature * rng.gumbel(size=q_values.shape))


EXPLORATIONS = {"ez_greedy": EzGreedy, "epsilon_greedy": EpsilonGreedy, "boltzmann": Boltzmann}


def make_exploration(exploration: Any) -> Exploration:
    """From the `exploration` argument: a name, a class or an instance."""
    if isinstance(exploration, str):
        return EXPLORATIONS[exploration]()
    if isinstance(exploration, Exploration) or not callable(exploration):
        return require_instance("exploration", exploration, Exploration)
    return require_instance("exploration", exploration(), Exploration)
