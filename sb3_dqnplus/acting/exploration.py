"""Ways to depart from the greedy action. They deal in choices, which number an env's actions from 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from xxhash import xxh3_64_intdigest

from sb3_dqnplus.arguments import NON_NEGATIVE, NONE, clean, require_instance
from sb3_dqnplus.spaces.observations import Observations, split

ZIPF_EXPONENT = 2
LONGEST_HOLD = 100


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


# A choice, the steps that are left of it, and a digest of the observation that it was last made at. Saved as it is.
type Hold = tuple[int, int, int]


class EzGreedy(EpsilonGreedy):
    """Holds each random action for a Zipf-distributed number of steps (Dabney et al., 2021), and so gets further.

    A hold ends early once its action changes nothing. The exploration rate is still the share of steps that explore.
    """

    def __init__(self) -> None:
        self._holds: dict[int, Hold] = {}  # By env.
        self._n_holds = self._n_steps_held = 1

    @override
    def choose(self, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        if not decision.is_training:  # Nothing says that one call of `predict` follows on from another.
            return super().choose(decision, rng)
        rate, mean_length = decision.exploration_rate, self._n_steps_held / self._n_holds
        holds = self._continued(decision) if self._holds else {}
        probability = rate / (rate + (1 - rate) * mean_length) if rate < 1 else 1.0
        starts = [
            draw < probability and env not in holds for env, draw in enumerate(rng.random(decision.size).tolist())
        ]
        if any(starts):
            where = np.array(starts)
            for env, choice in zip(
                where.nonzero()[0].tolist(), decision.random_choices(rng, where).tolist(), strict=True
            ):
                holds[env] = choice, min(rng.zipf(ZIPF_EXPONENT), LONGEST_HOLD) - 1, _digest(decision, env)
                self._n_holds += 1
        choices = decision.greedy_choices() if len(holds) < decision.size else np.zeros(decision.size, np.int64)
        for env, (choice, *_) in holds.items():
            choices[env] = choice
        self._holds, self._n_steps_held = holds, self._n_steps_held + len(holds)
        return choices

    def _continued(self, decision: Decision) -> dict[int, Hold]:
        holds, starts, masks = {}, decision.episode_starts, decision.masks
        for env, (choice, n_left, digest) in self._holds.items():
            is_open = (
                n_left and decision.exploration_rate and env < decision.size and (starts is None or not starts[env])
            )
            if is_open and (masks is None or masks[env, choice]) and (now := _digest(decision, env)) != digest:
                holds[env] = choice, n_left - 1, now
        return holds


def _digest(decision: Decision, env: int) -> int:
    return xxh3_64_intdigest(b"".join(part[env].tobytes() for part in split(decision.observations).values()))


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


EXPLORATIONS = {"ez_greedy": EzGreedy, "epsilon_greedy": EpsilonGreedy, "boltzmann": Boltzmann}


def make_exploration(exploration: Any) -> Exploration:
    """From the `exploration` argument: a name, a class or an instance."""
    if isinstance(exploration, str):
        return EXPLORATIONS[exploration]()
    if isinstance(exploration, Exploration) or not callable(exploration):
        return require_instance("exploration", exploration, Exploration)
    return require_instance("exploration", exploration(), Exploration)
