"""Finds the online episodes that are about as good as the best demonstration, and so are worth imitating too.

A few demonstrations leave most states uncovered. The agent's own best play covers those that it really visits, as in
self-imitation learning (Oh et al., 2018).
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from sb3_dqnplus.replay.streams import Streams

SLACK = 0.05  # Of the range of all scores so far.
ROUNDING = 1e-5  # Of a score.


class BestEpisodes:
    """Scores the episodes that begin in `streams` from now on."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        # For each slot, its episode's score, or NaN until that is known. Unwritten slots take no memory.
        self._scores = np.zeros(len(streams.links))
        self._scores[: streams.n_added] = np.nan
        self._extremes: list[float] = []
        self._open: dict[Hashable, tuple[int, float]] = {}  # The number of an episode's first step, and its score.

    def add(self, names: Sequence[Hashable], gaps: list[int], rewards: np.ndarray, dones: np.ndarray) -> None:
        """Note the steps that the streams have just been given, by the `gaps` that they returned."""
        links, n_added = self._streams.links, self._streams.n_added
        steps = zip(names, gaps, rewards.tolist(), dones.tolist(), strict=True)
        for number, (name, gap, reward, done) in enumerate(steps, n_added - len(gaps)):
            self._scores[number % len(links)] = np.nan
            first, score = self._open.pop(name, (number, np.nan))
            first, score = (first, score + reward) if gap else (number, reward)
            if not done:
                self._open[name] = first, score
            elif not np.isnan(score):
                self._extremes = extremes([*self._extremes, score])
                if n_added - first <= len(links):
                    self._scores[slot := first % len(links)] = score
                    while link := links[slot]:
                        self._scores[slot := slot + link] = score

    def include(self, slots: np.ndarray, demonstrated: Sequence[float]) -> np.ndarray:
        """Whether each is of one of the best episodes, given the extremes of the demonstrations' scores.

        None is once an episode has clearly beaten those. Either the agent has no more need of a teacher, or scores are
        a matter of luck, and the best episodes are the gambles that paid.
        """
        lowest, highest = extremes([*self._extremes, *demonstrated])
        slack = SLACK * (highest - lowest)
        is_useful = slack > ROUNDING * abs(highest) and highest <= demonstrated[-1] + slack
        return is_useful & (self._scores[slots] > highest - slack)

    def state_dict(self, n_slots: int) -> dict[str, Any]:
        return {"scores": self._scores[:n_slots], "extremes": self._extremes, "open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores[: len(state["scores"])] = state["scores"]
        self._extremes, self._open = list(state["extremes"]), dict(state["open"])


def extremes(scores: list[float]) -> list[float]:
    return [min(scores), max(scores)]
