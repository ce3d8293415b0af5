import numpy as np
import pytest

from sb3_dqnplus.replay.trees import MaxTree, SumTree

CAPACITIES = [1, 3, 5, 1024, 1025, 4096, 40_000]


def random_writes(tree, capacity, rng):
    """Yield a plain array that has had the same writes as `tree`."""
    twin = np.zeros(capacity)
    for _ in range(12):
        for _ in range(rng.integers(1, 12)):
            slots = rng.integers(capacity, size=rng.integers(1, 80))
            values = 10 ** rng.uniform(-3, 3, len(slots))
            tree.set(slots, values)
            twin[slots] = values
        yield twin


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_find_agrees_with_a_cumulative_sum(capacity):
    rng, tree = np.random.default_rng(capacity), SumTree(capacity)
    for twin in random_writes(tree, capacity, rng):
        fractions = rng.random(50)
        assert tree.find(fractions).tolist() == twin.cumsum().searchsorted(fractions * twin.sum()).tolist()


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_largest_agrees_with_a_sort(capacity):
    rng, tree = np.random.default_rng(capacity), MaxTree(capacity)
    for twin in random_writes(tree, capacity, rng):
        count = rng.integers(1, min(np.count_nonzero(twin), 100) + 1)
        assert sorted(tree.largest(count)) == sorted(twin.argsort()[-count:])


@pytest.mark.parametrize("capacity", [8, 40_000])
@pytest.mark.parametrize("masses", [(0.1, 0.2, 0.3), (1, 1, 2), (1e6, 1e-100, 1e-6)])
def test_draws_at_the_edges_land_on_filled_slots(capacity, masses):
    tree, filled = SumTree(capacity), np.array([0, 1, capacity // 4])
    tree.set(filled, np.array(masses))
    edges = np.append(np.cumsum(masses) / sum(masses), [0, 1])
    fractions = np.abs([edges, np.nextafter(edges, 2), np.nextafter(edges, -1)]).ravel()
    assert set(tree.find(fractions)) <= set(filled)


def test_sums_do_not_drift():
    rng, tree = np.random.default_rng(0), SumTree(40_000)
    for _ in range(500):
        tree.set(rng.integers(0, 40_000, 8).repeat(4), 10 ** rng.uniform(-6, 6, 32))
    tree.set(np.arange(40_000), 1.0)
    assert tree.find((np.arange(40_000) + 0.5) / 40_000).tolist() == list(range(40_000))
    assert tree._top.sum() == 40_000
