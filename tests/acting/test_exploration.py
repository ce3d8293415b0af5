import numpy as np
import pytest

from sb3_dqnplus import Decision, EzGreedy

GREEDY = 0


def choices(rate, n_steps=4000, observe=float, is_start=False, masks=None, is_training=True):
    """(steps, envs) choices among so many that a random one is seldom the greedy one, or the one before."""
    exploration, rng, greedy = EzGreedy(), np.random.default_rng(0), lambda: np.full(4, GREEDY)
    return np.array(
        [
            exploration.choose(
                Decision(
                    np.full((4, 1), observe(step)),
                    *(4, 1000, masks and masks(step), np.full(4, is_start), rate, is_training, None, greedy),
                ),
                rng,
            )
            for step in range(n_steps)
        ]
    )


def share_repeated(made):
    return np.mean((made[1:] == made[:-1])[made[1:] != GREEDY])


@pytest.mark.parametrize("rate", [0, 0.2, 0.7, 1])
@pytest.mark.parametrize("is_start", [False, True])
def test_the_rate_is_the_share_of_steps_that_explore(rate, is_start):
    assert np.mean(choices(rate, is_start=is_start) != GREEDY) == pytest.approx(rate, rel=0.15)


def test_a_random_action_is_held_for_a_zipf_number_of_steps():
    made = choices(1).T
    lengths = np.concatenate([np.diff(np.flatnonzero(np.diff(row))) for row in made])
    assert [np.mean(lengths == length) for length in (1, 2)] == pytest.approx([6 / np.pi**2, 1.5 / np.pi**2], abs=0.03)


@pytest.mark.parametrize("kwargs", [{"observe": lambda _: 0}, {"is_start": True}, {"is_training": False}])
def test_no_action_is_held_if_it_changes_nothing_or_across_episodes_or_in_predict(kwargs):
    assert share_repeated(choices(1, 500, **kwargs)) < 0.01


def test_a_held_action_is_dropped_when_it_becomes_illegal():
    made = choices(1, 200, masks=lambda step: np.tile(np.arange(1000) % 2 == step % 2, (4, 1)))
    assert (made % 2 == np.arange(200)[:, None] % 2).all()
