"""Whole runs, to a score."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqnplus import DQNPlus
from tests.toys import Lamp


def score(model):
    return evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=0), 10)[0]


def test_the_defaults_learn_to_balance():
    """Random play lasts 22 steps."""
    assert score(DQNPlus("MlpPolicy", "CartPole-v1", seed=0).learn(10_000)) > 150


def test_the_defaults_learn_from_images():
    np.testing.assert_allclose(
        DQNPlus("CnnPolicy", Lamp(), seed=0).learn(1200).q_values(Lamp.IMAGES), np.eye(2), atol=0.1
    )


@pytest.mark.slow
def test_short_sessions_without_the_buffer_go_on_learning(tmp_path):
    DQNPlus("MlpPolicy", "CartPole-v1", learning_starts=500, seed=0).learn(6000).save(tmp_path / "model")
    for _ in range(10):
        model = DQNPlus.load(tmp_path / "model", make_vec_env("CartPole-v1"))
        n_updates = model._n_updates
        model.learn(500, reset_num_timesteps=False).save(tmp_path / "model")
        assert model._n_updates - n_updates > 60
    assert score(model) > 100
