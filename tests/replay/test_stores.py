import itertools
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_dqnplus.replay.stores import ArrayStore, FrameStore, make_store
from tests.toys import everything, small_model


class NumberedFrames(gym.Env):
    """Episodes of 1, 2 and 6 steps, with both kinds of ending."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.lengths, self.endings = itertools.cycle([1, 2, 6]), itertools.cycle([(True, False), (False, True)])
        self.numbers = itertools.count(1)

    def frame(self):
        frame = np.full(self.observation_space.shape, next(self.numbers) % 251, np.uint8)
        frame.flat[self.np_random.integers(frame.size, size=9)] = 255
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = next(self.lengths)
        return self.frame(), {}

    def step(self, action):
        self.remaining -= 1
        return self.frame(), 0.0, *((False, False) if self.remaining else next(self.endings)), {}


def envs(shape, wrap=lambda env: env):
    return DummyVecEnv([lambda: wrap(NumberedFrames(shape))] * 2)


def gym_stack(env):
    return gym.wrappers.FrameStackObservation(env, 4)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: envs((1, 20, 20)),
        lambda: envs((20, 20)),
        lambda: VecFrameStack(envs((20, 20, 1)), 4),
        lambda: VecFrameStack(envs((20, 20, 3)), 4),
        lambda: envs((20, 20), gym_stack),
        lambda: envs((20, 20, 3), gym_stack),
    ],
)
def test_each_sampled_stack_is_the_one_that_the_agent_saw(make_env):
    ours, theirs = (
        small_model(make_env(), buffer_size=300, learning_starts=1000, n_steps=1, replay_buffer_class=kind).learn(800)
        for kind in (None, ReplayBuffer)
    )
    assert isinstance(ours.replay_buffer._stores[None], FrameStore)
    batch = everything(ours.replay_buffer)
    # The two models draw different actions, which these envs ignore.
    np.testing.assert_array_equal(batch.observations, np.concatenate(theirs.replay_buffer.observations))
    np.testing.assert_array_equal(batch.next_observations, np.concatenate(theirs.replay_buffer.next_observations))


def fill(store, frames, n_rows, n_steps):
    for step in range(n_steps):
        first = step % (len(frames) - 5)
        store.write([step % n_rows], [0], frames[None, first : first + 4], frames[None, first + 1 : first + 5])


def test_frames_that_do_not_compress_are_still_kept_once():
    frames = np.random.default_rng(0).integers(0, 256, (645, 32, 32), np.uint8)
    store = make_store(640, (4, 32, 32), np.uint8)
    fill(store, frames, 640, 640)
    assert len(pickle.dumps(store.state_dict(640))) < 1.15 * frames.nbytes
    np.testing.assert_array_equal(store.read(np.array([70]), np.array([639])), [[frames[70:74]], [frames[640:644]]])


def test_overwritten_frames_are_freed():
    frames = np.random.default_rng(0).integers(0, 256, (105, 32, 32), np.uint8)
    store = make_store(200, (4, 32, 32), np.uint8)
    tracemalloc.start()
    fill(store, frames, 200, 400)
    after_two_wraps = tracemalloc.get_traced_memory()[0]
    fill(store, frames, 200, 1600)  # A whole number of segments too.
    after_ten_wraps = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert after_ten_wraps < 1.05 * after_two_wraps


@pytest.mark.parametrize(("shape", "dtype"), [((3, 7, 7), np.uint8), ((128,), np.uint8), ((4, 84, 84), np.float32)])
def test_other_observations_are_kept_plain_and_take_no_memory_until_written(shape, dtype):
    assert isinstance(make_store(10**12, shape, dtype), ArrayStore)
