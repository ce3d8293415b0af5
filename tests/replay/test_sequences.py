"""Each step observes 100 times the number of its run, plus its place in that run. Its state is the same number."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dqnplus import Steps
from tests.toys import VECTOR, add_steps, flat, small_buffer

LENGTH, BURN_IN = 4, 2


def filled(capacity, n_steps=150, space=VECTOR, **kwargs):
    """Two streams at their own paces. A run ends with its episode, or is broken off with no flag."""
    buffer = small_buffer(capacity, space, **{"sequence_length": LENGTH, "burn_in": BURN_IN} | kwargs)
    rng, numbers, n_runs, added = np.random.default_rng(0), [100, 200], 2, []

    def observe(number):
        return np.float32([[number]]) if space is VECTOR else np.full(space.shape, divmod(number, 100), np.uint8)[None]

    for stream in rng.choice(2, n_steps, p=[0.3, 0.7]):
        number, (is_done, is_broken) = numbers[stream], rng.random(2) < 0.06
        buffer.add_steps(Steps(observe(number), [0], [number], observe(number + 1), [is_done]), [stream])
        buffer.add_states([[number]])
        added.append(number)
        n_runs += is_done or is_broken
        numbers[stream] = 100 * n_runs if is_done or is_broken else number + 1
    return buffer, added[-capacity:]


@pytest.mark.parametrize("burn_in", [0, BURN_IN, 7])
@pytest.mark.parametrize("capacity", [41, 200])
def test_a_sequence_is_a_stretch_of_one_run_from_its_stored_state(capacity, burn_in):
    buffer, stored = filled(capacity, burn_in=burn_in)
    batch = pickle.loads(pickle.dumps(buffer)).sample(200 * LENGTH)
    histories, is_used = batch.histories.view(burn_in + LENGTH + 1, -1).numpy(), flat(batch.weights[:200] > 0)
    assert any(is_used)
    assert all(is_used) == (capacity == 200)
    for history, state in zip(histories.T[is_used], batch.states[is_used, 0], strict=True):
        first = history[0]
        assert first % LENGTH == 0
        assert state == (first if first % 100 else 0)
        last = max(number for number in stored if number // 100 == first // 100) + 1
        assert history.tolist() == np.minimum(first + np.arange(len(history)), last).tolist()

    assert th.equal(batch.histories[batch.rows], batch.observations)
    starts, stops = flat(batch.observations), flat(batch.histories[batch.next_rows])
    for start, stop, reward, limit in zip(
        starts, stops, flat(batch.rewards), np.tile(histories[-1], LENGTH), strict=True
    ):
        assert stop == min(start + 3, limit)
        assert reward == sum(0.5**delay * (start + delay) for delay in range(int(stop - start)))
    is_after_burn_in = (batch.rows.view(LENGTH, -1) // 200 >= burn_in).all(dim=0).numpy()
    assert (is_after_burn_in | (histories[0] % 100 == 0))[is_used].all()


@pytest.mark.parametrize("prioritized", [False, True])
def test_every_transition_counts_equally_wherever_it_lies_in_its_run(prioritized):
    buffer, stored = filled(200, 60, prioritized=prioritized, per_beta=1)
    buffer.update_priorities(np.arange(60), np.linspace(1, 3, 60))
    batch, totals = buffer.sample(120_000), Counter()
    for number, weight in zip(flat(batch.observations), flat(batch.weights), strict=True):
        totals[number] += weight
    np.testing.assert_allclose([totals[number] / totals.total() * 60 for number in stored], 1, atol=0.15)


def test_frames_are_stored_as_they_are_without_sequences():
    space = spaces.Box(0, 255, (1, 128, 2), np.uint8)
    buffer, plain = (filled(200, space=space, sequence_length=length)[0] for length in (LENGTH, None))
    assert buffer.bytes_per_observation_pair() == plain.bytes_per_observation_pair()
    batch = buffer.sample(40)
    assert th.equal(batch.observations, plain.transitions(batch.indices).observations)


def test_transitions_that_were_stored_without_states_start_from_none():
    buffer = add_steps(small_buffer(8), [1] * 11)
    buffer.configure(sequence_length=LENGTH, burn_in=0)
    batch = buffer.sample(100)
    assert batch.states.shape == (25, 0)
    assert {tuple(history) for history in batch.histories.view(5, -1).T.tolist()} == {
        (3, 4, 5, 6, 7),
        (7, 8, 9, 10, 11),
    }
