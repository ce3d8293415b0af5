import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dqnplus import DQNPlus, ReplayBufferPlus, machine
from tests.toys import VECTOR, Counter, Lamp, Noise, add_steps, everything, flat, small_buffer

MEMORY = 2**28
NOISY = spaces.Box(0, 255, (1, 36, 36), np.uint8)


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: MEMORY)


def many_masked_actions():
    env = Noise(VECTOR)
    env.action_space = spaces.Discrete(10_000)
    return ActionMasker(env, lambda _: np.ones(10_000, bool))


@pytest.mark.parametrize(
    ("make_env", "policy", "n_bytes"),
    [
        (lambda: Noise(spaces.Box(0, 1, (4000,))), "MlpPolicy", 32_000),
        (many_masked_actions, "MlpPolicy", 20_000),
        (lambda: Noise(NOISY), "CnnPolicy", 36 * 36),
    ],
)
def test_the_default_size_gives_way_and_one_that_was_asked_for_is_refused_early(make_env, policy, n_bytes):
    buffer = DQNPlus(policy, make_env(), learning_starts=1000).learn(512).replay_buffer
    assert MEMORY / 10 < buffer.capacity * n_bytes <= MEMORY / 4
    assert buffer.n_stored == 512
    with pytest.raises(ValueError, match="`buffer_size` must be at most"):
        DQNPlus(policy, make_env(), buffer_size=1_000_000, learning_starts=1000).learn(512)


@pytest.mark.parametrize("env", [Lamp(), Counter()])
def test_what_fits_keeps_its_size(env, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 2 * MEMORY)
    assert DQNPlus("MlpPolicy", env, learning_starts=1000).learn(600).replay_buffer.capacity == 1_000_000


def test_sb3s_buffer_fits_too():
    model = DQNPlus("MlpPolicy", Noise(spaces.Box(0, 1, (4000,))), replay_buffer_class=ReplayBuffer)
    assert 2 * model.replay_buffer.observations.nbytes <= MEMORY / 4


@pytest.mark.parametrize("prioritized", [False, True, "rank", "greedy"])
def test_a_shrunk_buffer_wraps_and_saves_as_one_made_that_small(prioritized):
    shrunk, small = (add_steps(small_buffer(size, prioritized=prioritized), range(5)) for size in (64, 8))
    shrunk.shrink(8)
    for buffer in (shrunk, small):
        add_steps(buffer, range(5, 19)).load_state_dict(buffer.state_dict())
    assert flat(everything(shrunk).rewards) == flat(everything(small).rewards)
    assert flat(shrunk.sample(20).observations) == flat(small.sample(20).observations)


def test_a_buffer_that_the_user_made_keeps_its_size():
    model = DQNPlus("CnnPolicy", Noise(NOISY), learning_starts=1000)
    model.replay_buffer = ReplayBufferPlus(100_000, NOISY, model.action_space)
    assert model.learn(512).replay_buffer.capacity == 100_000
