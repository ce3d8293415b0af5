import numpy as np
import pytest
import torch as th

from tests.toys import add_steps, flat, frequencies, small_buffer

KINDS = [False, "proportional", "rank", "greedy"]


def buffer_with(priorities, capacity=16, **kwargs):
    buffer = add_steps(small_buffer(capacity, **kwargs), range(len(priorities)))
    buffer.update_priorities(np.arange(len(priorities)), priorities)
    return buffer


@pytest.mark.parametrize("capacity", [3, 5, 4096])
def test_draws_follow_priorities_in_a_wrapped_buffer(capacity):
    buffer = add_steps(small_buffer(capacity, per_alpha=1), range(capacity + 2))
    buffer.update_priorities(np.arange(capacity), np.zeros(capacity))
    slots = [0, capacity // 2, capacity - 1]
    buffer.update_priorities(slots, [1, 2, 5])
    assert frequencies(buffer)[slots] == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.005)


@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer_of_one_row_gives_that_row(kind):
    batch = add_steps(small_buffer(1, prioritized=kind), [1, 2, 3]).sample(4)
    assert (flat(batch.rewards), flat(batch.weights)) == ([3] * 4, [1] * 4)


def test_a_new_row_gets_the_highest_priority_with_alpha_applied_once():
    buffer = add_steps(buffer_with([6.25, 1], per_alpha=0.5), [0])
    assert frequencies(buffer) == pytest.approx(np.array([2.5, 1, 2.5]) / 6, abs=0.005)


def test_a_new_row_does_not_take_a_priority_that_came_after_it():
    buffer = add_steps(buffer_with([2], per_alpha=1), [0])
    buffer.update_priorities([0], [6])
    assert frequencies(buffer) == pytest.approx([0.75, 0.25], abs=0.005)


def test_weights_are_scaled_within_the_batch():
    batch = buffer_with([1e-6, 1, 2, 4], per_alpha=1, per_beta=1).sample(32)
    assert dict(zip(batch.indices, flat(batch.weights), strict=True)) == {1: 1, 2: 0.5, 3: 0.25}


def test_beta_softens_the_weights():
    assert set(flat(buffer_with([1, 4], per_alpha=1, per_beta=0.5).sample(32).weights)) == {1, 0.5}


def test_nearly_all_priority_on_the_newest_row_is_no_trouble():
    batch = buffer_with([1e-9] * 7 + [1e9], capacity=8, n_steps=5).sample(32)
    assert (flat(batch.rewards), flat(batch.discounts)) == ([7] * 32, [0.5] * 32)


@pytest.mark.parametrize("kwargs", [{"per_alpha": 0}, {"per_alpha": 0, "prioritized": "rank"}, {"prioritized": False}])
def test_uniform_draws_have_weight_one(kwargs):
    buffer = buffer_with([0, 1, 10, 100], **kwargs)
    assert frequencies(buffer) == pytest.approx([0.25] * 4, abs=0.01)
    assert set(flat(buffer.sample(32).weights)) == {1}


def test_all_zero_priorities_are_drawn_evenly():
    assert frequencies(buffer_with([0, 0])) == pytest.approx([0.5, 0.5], abs=0.005)


def test_rank_ignores_how_large_priorities_are_and_shares_ties():
    masses = 1 / np.array([2.5, 1, 4, 2.5])
    buffer = buffer_with([5, 1e6, 0.1, 5], prioritized="rank", per_alpha=1)
    assert frequencies(buffer) == pytest.approx(masses / masses.sum(), abs=0.005)


def test_rank_follows_updates_between_its_sorts():
    rng = np.random.default_rng(0)
    priorities = rng.random(2000)
    buffer = buffer_with(priorities, capacity=2000, prioritized="rank", per_alpha=0.7)
    for _ in range(60):
        slots = rng.choice(2000, 8, replace=False)
        priorities[slots] = rng.random(8)
        buffer.update_priorities(slots, priorities[slots])
        exact = (1.0 + (-priorities).argsort().argsort()) ** -0.7
        actual = buffer.sampler.tree.leaves[:2000]
        assert np.abs(exact / exact.sum() - actual / actual.sum()).sum() / 2 < 0.05


def test_greedy_takes_the_largest_errors_and_spreads_the_rest():
    priorities = np.random.default_rng(0).normal(size=3000)
    buffer = buffer_with(priorities, capacity=3000, prioritized="greedy")
    order = (-np.abs(priorities)).argsort()
    batch = buffer.sample(10)
    assert set(batch.indices[:6]) == set(order[:6])
    assert flat(batch.weights) == [1] * 10
    buffer.update_priorities(order[:6], np.zeros(6))
    assert set(buffer.sample(10).indices[:6]) == set(order[6:12])
    rest = np.concatenate([buffer.sample(100).indices[60:] for _ in range(100)])
    assert np.bincount(rest // 1000) / 4000 == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize("fraction", [0, 1])
def test_greedy_fraction_may_be_at_either_end(fraction):
    batch = buffer_with([0, 0, 3], prioritized="greedy", greedy_fraction=fraction).sample(64)
    assert set(batch.indices) == {0, 1, 2}


def test_priorities_may_be_tensors_that_carry_gradients():
    buffer = buffer_with([1, 1], per_alpha=1)
    buffer.update_priorities(th.tensor([0, 1]), th.tensor([[-3.0], [1.0]], requires_grad=True))
    assert frequencies(buffer) == pytest.approx([0.75, 0.25], abs=0.005)


@pytest.mark.parametrize(
    ("indices", "priorities", "message"),
    [([0, 1], [9, np.nan], "Priority 1 is not finite"), ([0, 2], [9, 9], "from 0 to 1"), ([0, 1], [9], "2 indices")],
)
def test_bad_priorities_are_refused_whole(indices, priorities, message):
    buffer = buffer_with([1, 1])
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(indices, priorities)
    assert frequencies(buffer) == pytest.approx([0.5, 0.5], abs=0.005)
