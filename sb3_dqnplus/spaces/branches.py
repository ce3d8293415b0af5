"""Arithmetic within each branch of a network's outputs, for arrays and tensors alike.

A branch is a stretch of the A columns, from which one choice is made. B is the batch size and D the number of branches.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch as th


class Branches:
    """Neighbours of one size are handled together, and none is padded, so the work grows with the sum of the sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = np.array(sizes)
        self.first_columns = self.sizes.cumsum() - self.sizes
        self.count, self.n_columns = len(sizes), sum(sizes)
        self._runs = [(size, len(list(alike))) for size, alike in groupby(sizes)]

    def blocks(self, values: Any) -> Iterator[Any]:
        """(B, A) `values` as (B, branches, size), for each run of equal branches."""
        start = 0
        for size, count in self._runs:
            yield values[:, start : (start := start + size * count)].reshape(-1, count, size)

    def argmax(self, values: Any) -> Any:
        """The (B, D) place of each branch's largest value, counted from the start of that branch."""
        return joined([block.argmax(2) for block in self.blocks(values)])

    def any(self, masks: Any) -> Any:
        """(B, D)."""
        return joined([block.any(2) for block in self.blocks(masks)])

    def log_softmax(self, values: th.Tensor) -> th.Tensor:
        """(B, A)."""
        return joined([block.log_softmax(2).flatten(1) for block in self.blocks(values)])


def joined(parts: list[Any]) -> Any:
    """Side by side."""
    if len(parts) == 1:
        return parts[0]
    return th.cat(parts, dim=1) if isinstance(parts[0], th.Tensor) else np.concatenate(parts, axis=1)
