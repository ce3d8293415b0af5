"""Ways to choose slots of a ring buffer. A sampler knows priorities and nothing else about a transition."""

from contextlib import suppress
from typing import Any, override

import numpy as np

from sb3_dqnplus.arguments import require_instance
from sb3_dqnplus.config import ReplayConfig
from sb3_dqnplus.replay.trees import MaxTree, SumTree, Tree

# A filled slot always has some mass, so that 0 in a tree means empty and every weight is finite.
LEAST_MASS = 1e-100


class Sampler:
    """Uniform sampling, and the base of all samplers. Slots fill in order from 0, and wrap.

    :param rng: Draw only from this, so that runs repeat and resume exactly.
    """

    def __init__(self, capacity: int, rng: np.random.Generator, config: ReplayConfig) -> None:
        self.capacity, self.rng, self.config = capacity, rng, config
        self.reset()

    def reset(self) -> None:
        """Start with no slot filled."""
        self.n_added = 0

    @property
    def size(self) -> int:
        return min(self.n_added, self.capacity)

    def add(self, count: int) -> None:
        """Note that the next `count` slots have been written."""
        self.n_added += count

    def draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` slots and their importance weights, the largest of which is 1."""
        return (self.rng.random(count) * self.size).astype(np.int64), np.ones(count)

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of `slots`."""

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which any kind of sampler can carry on."""
        return {"n_added": self.n_added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_added = state["n_added"]


class PrioritySampler(Sampler):
    """Keeps each slot's priority, and its mass in a tree. New slots get the highest priority seen so far."""

    tree: Tree

    @override
    def reset(self) -> None:
        super().reset()
        self._priorities = np.zeros(self.capacity, np.float32)
        self._highest = 1.0
        self._n_admitted = 0

    @override
    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._admit_new_slots()
        self._highest = max(self._highest, float(priorities.max()))
        self._set(slots, priorities)

    @override
    def state_dict(self) -> dict[str, Any]:
        # Admitting the new slots here would let saving change when ranks are renewed.
        priorities = self._priorities[: min(self._n_admitted, self.capacity)]
        return super().state_dict() | {
            "priorities": priorities,
            "highest": self._highest,
            "n_admitted": self._n_admitted,
        }

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "priorities" in state:
            self._n_admitted, self._highest = state.get("n_admitted", self.n_added), state["highest"]
            self._set(np.arange(len(state["priorities"])), state["priorities"])

    def _admit_new_slots(self) -> None:
        """Adding only counts. All slots added since the last call enter the tree here, in one write."""
        if self._n_admitted < self.n_added:
            slots = np.arange(max(self._n_admitted, self.n_added - self.capacity), self.n_added) % self.capacity
            self._n_admitted = self.n_added
            self._set(slots, self._highest)

    def _set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self._priorities[slots] = priorities
        masses = self.masses(self._priorities[slots].astype(np.float64))
        if type(self) not in SAMPLERS.values() and not _are_amounts(masses):
            raise ValueError(f"{type(self).__name__}.masses must return finite numbers of at least 0.")
        self.tree.set(slots, np.maximum(masses, LEAST_MASS))

    def masses(self, priorities: np.ndarray) -> np.ndarray:
        """What the tree holds for these priorities."""
        return priorities


class ProportionalSampler(PrioritySampler):
    """P(i) is proportional to priority ** alpha (Schaul et al., 2016)."""

    tree: SumTree

    @override
    def reset(self) -> None:
        super().reset()
        self.tree = SumTree(self.capacity)

    @override
    def draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        self._admit_new_slots()
        # One draw from each of `count` equal parts of the mass.
        slots = self.tree.find((np.arange(count) + self.rng.random(count)) / count)
        masses = self.tree.leaves[slots]
        return slots, (masses.min() / masses) ** beta

    @override
    def masses(self, priorities: np.ndarray) -> np.ndarray:
        return priorities**self.config.per_alpha


class RankSampler(ProportionalSampler):
    """P(i) is proportional to rank ** -alpha, where the highest priority has rank 1 and ties share their mean rank.

    A written slot is ranked at once against a sorted copy of the priorities. The copy and all ranks are renewed
    when a sixteenth of the slots have been written, which costs O(log n) a write.
    """

    @override
    def reset(self) -> None:
        super().reset()
        self._sorted = np.zeros(0)
        self._writes_since_sort = 0

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sorted": self._sorted, "writes_since_sort": self._writes_since_sort}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "sorted" in state:
            self._sorted, self._writes_since_sort = state["sorted"], state["writes_since_sort"]
            super()._set(np.arange(len(state["priorities"])), state["priorities"])

    @override
    def _set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self._writes_since_sort += len(slots)
        if 16 * self._writes_since_sort >= self.size:
            self._priorities[slots] = priorities
            # In sorted order, the searches below walk through memory instead of jumping about in it.
            slots = self._priorities[: self.size].argsort()
            priorities = self._sorted = self._priorities[slots].astype(np.float64)
            self._writes_since_sort = 0
        super()._set(slots, priorities)

    @override
    def masses(self, priorities: np.ndarray) -> np.ndarray:
        n_below = self._sorted.searchsorted(priorities, side="left")
        n_above = len(self._sorted) - self._sorted.searchsorted(priorities, side="right")
        n_others_tied = np.maximum(len(self._sorted) - n_below - n_above - 1, 0)
        return (1 + n_above + n_others_tied / 2) ** -self.config.per_alpha


class GreedySampler(PrioritySampler):
    """`greedy_fraction` of each batch are the slots of highest priority; the rest are uniform. Weights are 1."""

    tree: MaxTree

    @override
    def reset(self) -> None:
        super().reset()
        self.tree = MaxTree(self.capacity)

    @override
    def draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        self._admit_new_slots()
        slots, weights = super().draw(count, beta)
        n_greedy = min(round(self.config.greedy_fraction * count), self.size)
        slots[:n_greedy] = self.tree.largest(n_greedy)
        return slots, weights


SAMPLERS: dict[Any, type[Sampler]] = {
    False: Sampler,
    True: ProportionalSampler,
    "proportional": ProportionalSampler,
    "rank": RankSampler,
    "greedy": GreedySampler,
}


def _are_amounts(values: np.ndarray) -> bool:
    return bool(np.all(np.isfinite(values) & (values >= 0)))


def checked_draw(sampler: Sampler, drawn: Any) -> tuple[np.ndarray, np.ndarray]:
    """The slots and weights that a user's `sampler` has `drawn`."""
    with suppress(TypeError, ValueError):
        slots, weights = map(np.asarray, drawn)
        weights = weights.reshape(len(slots))
        if slots.dtype.kind in "iu" and 0 <= slots.min() <= slots.max() < sampler.size and _are_amounts(weights):
            return slots, weights
    raise ValueError(
        f"{type(sampler).__name__}.draw must return two arrays of one length: slots, which must be from 0 to "
        f"{sampler.size - 1}, and their weights, which must be finite and at least 0."
    )


def make_sampler(capacity: int, rng: np.random.Generator, config: ReplayConfig) -> Sampler:
    """The one that `config.prioritized` names."""
    factory = config.prioritized if callable(config.prioritized) else SAMPLERS[config.prioritized]
    return require_instance("prioritized", factory(capacity, rng, config), Sampler)
