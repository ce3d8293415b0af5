"""Trees over the buffer's slots. They are wide and shallow, since NumPy charges by the call more than by the number."""

from itertools import pairwise

import numpy as np

FAN_OUT = 32
WIDEST_TOP = 1024


class Tree:
    """Non-negative float64 leaves, 0 while empty, under nodes that each `combine` their children."""

    combine: np.ufunc

    def __init__(self, capacity: int) -> None:
        width, depth = capacity, 0
        while width > WIDEST_TOP:
            width, depth = -(-width // FAN_OUT), depth + 1
        self.__setstate__(([np.zeros(width * FAN_OUT**height) for height in range(depth, -1, -1)], []))

    def __getstate__(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Pickle would turn the views between levels into copies."""
        return self._levels, self._changed

    def __setstate__(self, state: tuple[list[np.ndarray], list[np.ndarray]]) -> None:
        # From the leaves up. Row i of a level's `families` holds the children of node i of the next level.
        self._levels, self._changed = state
        self.leaves, self._top = self._levels[0], self._levels[-1]
        self._links = [(children.reshape(-1, FAN_OUT), parents) for children, parents in pairwise(self._levels)]

    def set(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        """Write leaves. Their parents catch up before the next search, for several writes at once."""
        self.leaves[slots] = values
        self._changed.append(slots.copy())
        if len(self._changed) > 8:
            self._refresh()

    def _refresh(self) -> None:
        """Recompute parents from their children, so that rounding errors never build up."""
        if not self._changed:
            return
        nodes, self._changed = np.concatenate(self._changed), []
        for families, parents in self._links:
            nodes = nodes // FAN_OUT if len(nodes) < len(parents) else np.arange(len(parents))
            parents[nodes] = self.combine.reduce(families.take(nodes, axis=0), axis=1)


class SumTree(Tree):
    combine = np.add

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slots at these fractions of the total mass. No rounding can lead to an empty slot."""
        self._refresh()
        # Scaling by this keeps a position strictly inside the last node that has mass.
        just_inside = 1 - 2**-52
        ends = self._top.cumsum()
        positions = np.minimum(fractions, just_inside) * ends[-1]
        nodes = ends.searchsorted(positions, side="right")
        positions -= ends[nodes] - self._top[nodes]
        starts = np.arange(0, len(nodes) * FAN_OUT, FAN_OUT)
        for families, _ in reversed(self._links):
            masses = families.take(nodes, axis=0)
            ends = masses.cumsum(axis=1)
            positions = np.minimum(np.abs(positions), ends[:, -1] * just_inside)
            children = (ends > positions[:, None]).argmax(axis=1)
            chosen = starts + children
            positions -= ends.take(chosen) - masses.take(chosen)
            nodes = nodes * FAN_OUT + children
        return nodes


class MaxTree(Tree):
    combine = np.maximum

    def largest(self, count: int) -> np.ndarray:
        """The slots of the `count` largest leaves, which lie under the `count` largest nodes of every level."""
        self._refresh()
        nodes = _largest(self._top, count)
        for families, _ in reversed(self._links):
            parents, children = np.divmod(_largest(families.take(nodes, axis=0).ravel(), count), FAN_OUT)
            nodes = nodes[parents] * FAN_OUT + children
        return nodes


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.arange(len(values)) if count >= len(values) else (-values).argpartition(count)[:count]
