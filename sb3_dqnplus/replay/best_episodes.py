"""Finds the online episodes that are about as good as any so far, which join the demonstrations as ones to imitate.

A few demonstrations leave most states uncovered. The agent's own best play covers those that it really visits, as in
self-imitation learning (Oh et al., 2018), and the bar rises as it does better.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sb3_dqnplus.replay.streams import Streams

# Of the range of all scores so far.
SLACK = 0.05


@dataclass
class BestEpisodes:
    scores: np.ndarray  # For each slot, that of its episode, or minus infinity until that has ended.
    lowest: float = np.inf
    highest: float = -np.inf
    # For each stream: the number of its episode's first step, and its score so far.
    open: dict[Hashable, tuple[int, float]] = field(default_factory=dict)

    def count(self, score: float) -> None:
        self.lowest, self.highest = min(self.lowest, score), max(self.highest, score)

    def add(
        self, ring: Streams, streams: Sequence[Hashable], gaps: list[int], rewards: np.ndarray, dones: np.ndarray
    ) -> None:
        """Note the steps that `ring` has just been given, by the `gaps` that it returned."""
        capacity, steps = len(ring.links), zip(streams, gaps, rewards.tolist(), dones.tolist(), strict=True)
        for number, (stream, gap, reward, done) in enumerate(steps, ring.n_added - len(gaps)):
            self.scores[number % capacity] = -np.inf
            first, score = self.open.pop(stream, (number, 0.0))
            first, score = (first, score + reward) if gap else (number, reward)
            if not done:
                self.open[stream] = first, score
                continue
            self.count(score)
            if ring.n_added - first <= capacity:
                self.scores[slot := first % capacity] = score
                while link := ring.links[slot]:
                    self.scores[slot := slot + link] = score

    def include(self, slots: np.ndarray) -> np.ndarray:
        """Whether each is of one of the best episodes. None is while all have scored the same."""
        return self.scores[slots] > self.highest - SLACK * (self.highest - self.lowest)
