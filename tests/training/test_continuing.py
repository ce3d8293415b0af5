"""SB3's ordinary ways to go on with a run."""

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch import nn

from sb3_dqnplus import DQNPlus
from tests.toys import Counter, Rota, assert_same_weights, everything, flat, small_model, stop_at

GREEDY_SOON = {"exploration_fraction": 0.5, "exploration_final_eps": 0, "learning_starts": 40}


def history(model, n_steps, **kwargs):
    """Epsilon, beta and the number of updates, at each step."""
    rows = []
    model.learn(
        n_steps, lambda *_: rows.append((model.exploration_rate, model.beta, model._n_updates)) or True, **kwargs
    )
    return np.array(rows).T


@pytest.mark.parametrize("reset_num_timesteps", [None, False])
@pytest.mark.parametrize("algorithm", [DQNPlus, DQN])
@pytest.mark.parametrize("with_buffer", [False, True])
def test_a_loaded_model_goes_on_with_its_policy(with_buffer, algorithm, reset_num_timesteps, tmp_path):
    first = small_model(Counter(), algorithm=algorithm, **GREEDY_SOON).learn(100)
    first.save(tmp_path / "model"), first.save_replay_buffer(tmp_path / "buffer")
    model = DQNPlus.load(tmp_path / "model", Counter(), learning_rate=0)
    if with_buffer:
        model.load_replay_buffer(tmp_path / "buffer")
    epsilon, beta, _ = history(model, 400, reset_num_timesteps=reset_num_timesteps)
    assert (epsilon.max(), beta.min()) == (0, 1)
    # While a lost buffer refills, updates thin out by the share of the warm-up that is missing.
    assert model._n_updates - first._n_updates == (100 if with_buffer else 95)
    batch = model.replay_buffer.transitions(np.arange(400) + 100 * with_buffer)
    assert flat(batch.actions) == model.predict(batch.observations.cpu().numpy(), deterministic=True)[0].tolist()


def test_chunks_shorter_than_the_warm_up_add_up_and_only_asking_restarts():
    model = small_model(Counter(), **GREEDY_SOON)
    for _ in range(5):
        model.learn(20)
    assert (model.num_timesteps, model._n_updates, model.exploration_rate) == (20, 15, 0)
    epsilon, beta, n_updates = history(model, 100, reset_num_timesteps=True)
    assert (epsilon[0], beta[0], np.count_nonzero(n_updates == 15)) == (1, 0.4, 44)


def test_a_trial_does_not_use_up_the_exploration():
    epsilon, beta, _ = history(small_model(Counter(), **GREEDY_SOON).learn(1), 400)
    assert (epsilon[0], epsilon[100], beta[0]) == pytest.approx((1, 0.5, 0.4), abs=0.01)


@pytest.mark.parametrize("reset_num_timesteps", [None, False])
@pytest.mark.parametrize("how", ["argument", "custom_objects", "attribute"])
def test_a_first_epsilon_that_is_asked_for_wins(how, reset_num_timesteps, tmp_path):
    small_model(Counter(), **GREEDY_SOON).learn(100).save(tmp_path / "model")
    asked = {"exploration_initial_eps": 0.5}
    kwargs = {"argument": asked, "custom_objects": {"custom_objects": asked}, "attribute": {}}[how]
    model = DQNPlus.load(tmp_path / "model", Counter(), **kwargs)
    if how == "attribute":
        model.exploration_initial_eps = 0.5
    epsilon, _, _ = history(model, 100, reset_num_timesteps=reset_num_timesteps)
    assert (epsilon[0], epsilon[25], epsilon[50]) == pytest.approx((0.5, 0.25, 0))


def test_stopping_by_callback_and_continuing_changes_nothing():
    model = small_model(gym.make("CartPole-v1")).learn(200, stop_at(77)).learn(123, reset_num_timesteps=False)
    assert_same_weights(model, small_model(gym.make("CartPole-v1")).learn(200))


def test_continuing_after_an_error_invents_no_transition():
    model = small_model(Counter(), n_steps=1)
    with pytest.raises(ZeroDivisionError):
        model.learn(20, lambda *_: 1 / (model.num_timesteps - 6))
    batch = everything(model.learn(4, reset_num_timesteps=False).replay_buffer)
    assert flat(batch.next_observations - batch.observations) == [1] * 12


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_an_env_that_reuses_its_observation_bootstraps_from_its_last_one(vec_env_cls):
    class Unmasked(Rota):
        action_masks = None
        masks_at = staticmethod(lambda _: np.ones(4, bool))

    envs = make_vec_env(Unmasked, env_kwargs={"length": 3}, vec_env_cls=vec_env_cls)
    batch = everything(small_model(envs, n_steps=1).learn(4).replay_buffer)
    assert (flat(batch.observations), flat(batch.next_observations)) == ([0, 1, 2, 0], [1, 2, 3, 1])
    envs.close()


class DroppingReLU(nn.Dropout):
    def forward(self, values):
        return super().forward(values.relu())


@pytest.mark.parametrize(
    "kwargs", [{}, {"noisy": True, "head": "implicit"}, {"policy_kwargs": {"activation_fn": DroppingReLU}}]
)
def test_evaluating_and_loading_do_not_change_a_seeded_run(kwargs, tmp_path):
    def env():
        return InvalidActionEnvDiscrete(5, 10, 2)  # It draws from NumPy's global generator.

    def meddle(local, _):
        if local["self"].num_timesteps % 25 == 0:
            local["self"].predict(np.arange(5), action_masks=np.ones((5, 5)))
            evaluate_policy(
                DQNPlus.load(tmp_path / "other"), DummyVecEnv([lambda: Monitor(Counter(3))]), 1, deterministic=False
            )
        return True

    small_model(Counter(), noisy=True, seed=5).save(tmp_path / "other")
    assert_same_weights(small_model(env(), **kwargs).learn(100), small_model(env(), **kwargs).learn(100, meddle))


def test_loading_and_continuing_is_repeatable_only_with_a_seed(tmp_path):
    def actions(seed):
        env = InvalidActionEnvDiscrete(9, 10, 4)
        env.action_space.seed(0)
        model = DQNPlus.load(tmp_path / "model", env, seed=seed).learn(40)
        return flat(everything(model.replay_buffer).actions)

    small_model(InvalidActionEnvDiscrete(9, 10, 4), exploration_final_eps=1).learn(20).save(tmp_path / "model")
    assert actions(3) == actions(3)
    assert actions(None) != actions(None)


def test_files_that_sb3s_checkpoint_callback_saves_in_mid_step_continue_rightly(tmp_path):
    small_model(Counter(), n_steps=1).learn(32, CheckpointCallback(30, tmp_path, "at", save_replay_buffer=True))
    model = DQNPlus.load(tmp_path / "at_30_steps", Counter())
    model.load_replay_buffer(tmp_path / "at_replay_buffer_30_steps")
    batch = everything(model.learn(4, reset_num_timesteps=False).replay_buffer)
    assert flat(batch.observations) == flat(batch.next_observations - 1) == [*range(29), *range(4)]
