"""Ways to choose slots of a ring buffer. A sampler knows priorities and nothing else about a transition."""

from typing import Any

import numpy as np

from sb3_dqnplus.replay.trees import MaxTree, SumTree, Tree

# A filled slot always has some mass, so that 0 in a tree means empty and every weight is finite.
LEAST_MASS = 1e-100


class UniformSampler:
    """Every filled slot is equally likely. Slots fill in order from 0, and wrap."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.capacity = capacity
        self.rng = rng
        self._n_added = 0

    @property
    def size(self) -> int:
        return min(self._n_added, self.capacity)

    def add(self, count: int) -> None:
        """Note that the next `count` slots have been written."""
        self._n_added += count

    def draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` slots and their importance weights, the largest of which is 1."""
        return (self.rng.random(count) * self.size).astype(np.int64), np.ones(count)

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of `slots`."""

    def state(self) -> dict[str, Any]:
        """Plain data from which any kind of sampler can carry on."""
        return {"n_added": self._n_added}

    def restore(self, state: dict[str, Any]) -> None:
        self._n_added = state["n_added"]


class PrioritySampler(UniformSampler):
    """Keeps each slot's priority, and its mass in a tree. New slots get the highest priority seen so far."""

    tree: Tree

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        super().__init__(capacity, rng)
        self._priorities = np.zeros(capacity, np.float32)
        self._highest = 1.0
        self._n_admitted = 0

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._admit_new_slots()
        self._highest = max(self._highest, float(priorities.max()))
        self._set(slots, priorities)

    def state(self) -> dict[str, Any]:
        # Admitting the new slots here would let saving change when ranks are renewed.
        priorities = self._priorities[: min(self._n_admitted, self.capacity)]
        return super().state() | {"priorities": priorities, "highest": self._highest, "n_admitted": self._n_admitted}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if "priorities" in state:
            self._n_admitted, self._highest = state.get("n_admitted", self._n_added), state["highest"]
            self._set(np.arange(len(state["priorities"])), state["priorities"])

    def _admit_new_slots(self) -> None:
        """Adding only counts. All slots added since the last call enter the tree here, in one write."""
        if self._n_admitted < self._n_added:
            slots = np.arange(max(self._n_admitted, self._n_added - self.capacity), self._n_added) % self.capacity
            self._n_admitted = self._n_added
            self._set(slots, self._highest)

    def _set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self._priorities[slots] = priorities
        self.tree.set(slots, np.maximum(self._masses(self._priorities[slots].astype(np.float64)), LEAST_MASS))

    def _masses(self, priorities: np.ndarray) -> np.ndarray:
        return priorities


class ProportionalSampler(PrioritySampler):
    """P(i) is proportional to priority ** alpha (Schaul et al., 2016)."""

    tree: SumTree

    def __init__(self, capacity: int, rng: np.random.Generator, alpha: float) -> None:
        super().__init__(capacity, rng)
        self.alpha = alpha
        self.tree = SumTree(capacity)

    def draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        self._admit_new_slots()
        # One draw from each of `count` equal parts of the mass.
        slots = self.tree.find((np.arange(count) + self.rng.random(count)) / count)
        masses = self.tree.leaves[slots]
        return slots, (masses.min() / masses) ** beta

    def _masses(self, priorities: np.ndarray) -> np.ndarray:
        return priorities**self.alpha


class RankSampler(ProportionalSampler):
    """P(i) is proportional to rank ** -alpha, where the highest priority has rank 1 and ties share their mean rank.

    A written slot is ranked at once against a sorted copy of the priorities. The copy and all ranks are renewed
    when a sixteenth of the slots have been written, which costs O(log n) a write.
    """

    def __init__(self, capacity: int, rng: np.random.Generator, alpha: float) -> None:
        super().__init__(capacity, rng, alpha)
        self._sorted = np.zeros(0)
        self._writes_since_sort = 0

    def state(self) -> dict[str, Any]:
        return super().state() | {"sorted": self._sorted, "writes_since_sort": self._writes_since_sort}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if "sorted" in state:
            self._sorted, self._writes_since_sort = state["sorted"], state["writes_since_sort"]
            super()._set(np.arange(len(state["priorities"])), state["priorities"])

    def _set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self._writes_since_sort += len(slots)
        if 16 * self._writes_since_sort >= self.size:
            self._priorities[slots] = priorities
            # In sorted order, the searches below walk through memory instead of jumping about in it.
            slots = self._priorities[: self.size].argsort()
            priorities = self._sorted = self._priorities[slots].astype(np.float64)
            self._writes_since_sort = 0
        super()._set(slots, priorities)

    def _masses(self, priorities: np.ndarray) -> np.ndarray:
        n_below = self._sorted.searchsorted(priorities, side="left")
        n_above = len(self._sorted) - self._sorted.searchsorted(priorities, side="right")
        n_others_tied = np.maximum(len(self._sorted) - n_below - n_above - 1, 0)
        return (1 + n_above + n_others_tied / 2) ** -self.alpha


class GreedySampler(PrioritySampler):
    """A `fraction` of each batch are the slots of highest priority; the rest are uniform. All weights are 1."""

    tree: MaxTree

    def __init__(self, capacity: int, rng: np.random.Generator, fraction: float) -> None:
        super().__init__(capacity, rng)
        self.fraction = fraction
        self.tree = MaxTree(capacity)

    def draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        self._admit_new_slots()
        slots, weights = super().draw(count, beta)
        n_greedy = min(round(self.fraction * count), self.size)
        slots[:n_greedy] = self.tree.largest(n_greedy)
        return slots, weights
