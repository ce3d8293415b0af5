"""Cuts each unbroken run of steps into sequences for a recurrent network, as in R2D2 (Kapturowski et al., 2019).

With T the `sequence_length` and U the `burn_in`, sequence k starts from the state that the actor had at step kT of the
run, and holds up to U + T steps. The first U have no loss: they bring that state up to date. In sequence 0 the state is
exact, so they have one too. So each step is learned in just one sequence.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_dqnplus.config import ReplayConfig
from sb3_dqnplus.replay import n_step
from sb3_dqnplus.replay.streams import Streams


class Windows(NamedTuple):
    """S sequences, and T transitions from each. Both are in order of time first, so a step's successor is S rows on."""

    slots: np.ndarray  # (U + T, S). A short sequence repeats its last.
    states: np.ndarray  # (S, state size), or (S, 0) if the buffer was never given any.
    rows: np.ndarray  # (T S,) where the transitions are among `slots`.
    n_left: np.ndarray  # (T S,) the steps that follow each in its sequence.
    are_whole: np.ndarray  # (S,) False if its start has been overwritten.


class Sequences:
    """Knows each slot's place in its run, and the states at the places where sequences start."""

    def __init__(self, streams: Streams) -> None:
        """A run that is in `streams` already counts from its oldest step."""
        self._streams, capacity = streams, len(streams.links)
        self._places = np.zeros(capacity, np.int32)
        self._gaps = np.zeros_like(streams.links, shape=capacity)  # Transitions added since the step before.
        self._states: dict[int, np.ndarray] = {}
        for number in range(max(streams.n_added - capacity, 0), streams.n_added):
            if link := int(streams.links[slot := number % capacity]):
                self._places[slot + link], self._gaps[slot + link] = self._places[slot] + 1, link % capacity

    def add(self, gaps: list[int]) -> None:
        """Note the steps that the streams have just been given, by the `gaps` that they returned."""
        capacity = len(self._streams.links)
        for number, gap in enumerate(gaps, self._streams.n_added - len(gaps)):
            slot = number % capacity
            self._places[slot], self._gaps[slot] = self._places[(number - gap) % capacity] + 1 if gap else 0, gap
            self._states.pop(slot, None)

    def add_states(self, states: np.ndarray, sequence_length: int) -> None:
        """Take the states from which the newest steps were chosen, and keep those that start a sequence."""
        if self._states and len(next(iter(self._states.values()))) != len(states[0]):  # They are another network's.
            self._states.clear()
        for number, state in enumerate(states, self._streams.n_added - len(states)):
            place = self._places[slot := number % len(self._streams.links)]
            if place and place % sequence_length == 0:
                self._states[slot] = np.array(state, np.float32)

    def around(self, slots: np.ndarray, dones: np.ndarray, config: ReplayConfig, rng: np.random.Generator) -> Windows:
        """The sequences in which `slots` are learned.

        A sequence is drawn as often as it has steps to learn, and always gives T transitions, evenly spaced over those
        steps. So every transition counts equally, wherever it lies in its episode.
        """
        length, burn_in, count = config.sequence_length, config.burn_in, len(slots)
        assert length
        places = self._places[slots]
        start_places = np.maximum(places - burn_in, 0) // length * length
        starts, are_whole = self._earlier(slots, places - start_places)
        following, last = n_step.windows(starts, self._streams.links, dones, burn_in + length)
        first = np.where(are_whole & (start_places > 0), burn_in, 0)
        n_learned = last + 1 - first
        steps = first + (np.arange(length)[:, None] * n_learned + rng.integers(n_learned)) // length
        stored = [self._states.get(slot) for slot in starts.tolist()]
        blank = np.zeros_like(next((state for state in stored if state is not None), ()), np.float32)
        states = np.stack([blank if state is None else state for state in stored])
        return Windows(
            following.T, states, (steps * count + np.arange(count)).ravel(), (last - steps).ravel(), are_whole
        )

    def _earlier(self, slots: np.ndarray, n_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots `n_steps` before `slots` in their runs, and whether they still hold those steps."""
        newest, capacity = self._streams.n_added - 1, len(self._streams.links)
        numbers = newest - (newest - slots) % capacity
        for goes_back in np.arange(n_steps.max())[:, None] < n_steps:
            numbers -= self._gaps.take(numbers % capacity) * goes_back
        are_whole = newest - numbers < capacity
        return np.where(are_whole, numbers % capacity, slots), are_whole

    def state_dict(self) -> dict[str, Any]:
        n_stored = min(self._streams.n_added, len(self._streams.links))  # The buffer may have shrunk.
        return {"places": self._places[:n_stored], "gaps": self._gaps[:n_stored], "states": self._states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        n_stored, self._states = len(state["places"]), dict(state["states"])
        self._places[:n_stored], self._gaps[:n_stored] = state["places"], state["gaps"]
