"""Files saved by a release must open in every later one. Add fixtures for a new format; never replace these."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dqnplus import DQNPlus
from tests.toys import VECTOR, Counter, everything, flat

FIXTURES = Path(__file__).parent / "fixtures"


def make_env():
    space = spaces.Dict(count=VECTOR, picture=spaces.Box(0, 255, (16, 16), np.uint8))
    return gym.wrappers.TransformObservation(
        Counter(), lambda count: {"count": count, "picture": np.full((16, 16), count[0], np.uint8)}, space
    )


def test_format_1_opens_whole_and_trains_on():
    model = DQNPlus.load(FIXTURES / "model_v1", make_env(), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v1.pkl")
    assert model.q_values(make_env().reset()[0]) == pytest.approx([-0.6638491153717041, -0.19681337475776672], abs=1e-6)
    assert (model.num_timesteps, model.gamma, model.tau, model.n_steps) == (100, 0.5, 0.005, 3)
    batch, counts = everything(model.replay_buffer), [*range(70, 100), *range(30, 70)]
    assert flat(batch.observations["count"]) == flat(batch.observations["picture"][:, 9, 9]) == counts
    assert flat(batch.rewards)[26:31] == [1.75, 1.75, 1.5, 1, 1.75]
    assert set(model.replay_buffer.sample(32).indices) == {7}
    assert model.learn(20, reset_num_timesteps=False)._n_updates == 25
