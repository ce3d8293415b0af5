import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

from tests.toys import VECTOR, add_steps, everything, flat, small_buffer


def test_the_tail_of_a_terminated_episode_is_kept():
    buffer = add_steps(add_steps(small_buffer(), [1, 10, 100, 1000], "terminated"), [7, 7, 7])
    batch = everything(buffer)
    assert flat(batch.rewards)[:4] == [31, 310, 600, 1000]
    assert flat(batch.dones)[:4] == [0, 1, 1, 1]
    assert set(buffer.sample(64).indices) == set(range(7))


def test_a_window_cut_by_a_time_limit_is_discounted_by_its_own_length():
    batch = everything(add_steps(add_steps(small_buffer(), [1, 10, 100, 1000], "truncated"), [7, 7, 7]))
    assert flat(batch.rewards + (1 - batch.dones) * batch.discounts * 8)[:4] == [32, 311, 602, 1004]
    assert flat(batch.next_observations)[:4] == [3, 4, 4, 4]


def test_a_window_stops_at_the_write_position():
    batch = everything(add_steps(small_buffer(4), [1, 2, 3, 4, 5, 6]))
    assert flat(batch.observations) == [4, 5, 2, 3]
    assert flat(batch.rewards) == [8, 6, 6.25, 8]
    assert flat(batch.discounts) == [0.25, 0.5, 0.125, 0.125]


def test_rewards_are_clipped_one_by_one_and_stored_whole():
    buffer = add_steps(small_buffer(reward_clip=1), [10, -50, 0.5])
    assert flat(everything(buffer).rewards)[0] == 1 - 0.5 + 0.125
    assert flat(buffer.rewards[:3]) == [10, -50, 0.5]


def test_time_limits_count_as_endings_if_asked():
    buffer = add_steps(small_buffer(handle_timeout_termination=False), [1], "truncated")
    assert flat(everything(buffer).dones) == [1]


@pytest.mark.parametrize("seed", range(5))
def test_agrees_with_sb3s_n_step_buffer(seed):
    rng = np.random.default_rng(seed)
    ours = small_buffer(23, n_steps=4, gamma=0.9)
    theirs = NStepReplayBuffer(23, VECTOR, spaces.Discrete(2), "cpu", n_steps=4, gamma=0.9)
    for _ in range(15):
        rewards, ending = rng.normal(size=rng.integers(1, 8)), rng.choice(["terminated", "truncated", None])
        add_steps(ours, rewards, ending), add_steps(theirs, rewards, ending)
    for our_field, their_field in zip(everything(ours)[:6], everything(theirs), strict=True):
        np.testing.assert_allclose(our_field, their_field, atol=1e-6)
