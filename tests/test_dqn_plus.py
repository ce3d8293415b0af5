import copy
import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dqnplus import DQNPlus
from tests.toys import IMAGE, MIXED, VECTOR, Counter, Noise, everything, flat, small_model, stop_at

CHANNELS_LAST = spaces.Box(0, 255, (36, 36, 3), np.uint8)


def test_takes_dqns_arguments_in_order():
    theirs = list(inspect.signature(DQN).parameters)
    assert list(inspect.signature(DQNPlus).parameters)[: len(theirs)] == theirs
    assert isinstance(DQNPlus("MlpPolicy", "CartPole-v1"), DQN)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("policy", "space", "wrap"),
    [
        ("MlpPolicy", VECTOR, VecNormalize),
        ("MlpPolicy", VECTOR, lambda env: VecNormalize(VecFrameStack(env, 2))),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), None),
        ("MlpPolicy", spaces.MultiBinary([2, 3]), None),
        ("CnnPolicy", CHANNELS_LAST, lambda env: VecFrameStack(env, 2)),
        ("CnnPolicy", IMAGE, lambda env: VecNormalize(env, norm_obs=False)),
        ("CnnPolicy", CHANNELS_LAST, lambda env: VecFrameStack(VecNormalize(env, norm_obs=False), 2)),
        ("MultiInputPolicy", MIXED, lambda env: VecNormalize(env, norm_obs_keys=["vector"])),
        ("MultiInputPolicy", spaces.Dict(image=CHANNELS_LAST, vector=VECTOR), lambda env: VecFrameStack(env, 2)),
    ],
)
def test_trains_and_acts_on_every_kind_of_observation(policy, space, wrap, n_envs):
    env = make_vec_env(lambda: Noise(copy.deepcopy(space)), n_envs)
    env = wrap(env) if wrap else env
    model = small_model(env, policy)
    observations = env.reset()
    before = model.q_values(observations)
    after = model.learn(60).q_values(observations)
    assert after.shape == (n_envs, 3)
    assert not np.allclose(before, after)
    np.testing.assert_allclose(after, model.q_net(model.policy.obs_to_tensor(observations)[0]).detach(), atol=1e-5)
    assert model.predict(observations, deterministic=True)[0].tolist() == after.argmax(axis=1).tolist()


def test_images_normalized_by_the_env_train_too():
    env = VecNormalize(make_vec_env(lambda: Noise(IMAGE)))
    model = small_model(env, "CnnPolicy", policy_kwargs={"normalize_images": False}).learn(40)
    observations = env.reset()
    np.testing.assert_allclose(model.q_values(observations), model.q_net(th.tensor(observations)).detach(), atol=1e-5)


def test_stacking_normalized_observations_is_refused():
    with pytest.raises(ValueError, match="VecNormalize must wrap VecFrameStack"):
        small_model(VecFrameStack(VecNormalize(make_vec_env(Counter)), 2)).learn(8)


@pytest.mark.parametrize("norm_obs", [True, False])
def test_vec_normalize_applies_to_each_reward_when_sampling(norm_obs):
    env = VecNormalize(make_vec_env(lambda: Counter(reward=100)), norm_obs=norm_obs)
    buffer = small_model(env, gamma=0.5, n_steps=3).learn(20).replay_buffer
    batch = buffer.transitions([4], env)
    assert buffer.rewards[4, 0] == 100
    assert batch.rewards.item() == pytest.approx(1.75 * env.normalize_reward(np.float32(100)))
    assert batch.next_observations.item() == pytest.approx(env.normalize_obs(np.float32([7]))[0])


def test_one_observation_gives_one_action():
    model = small_model(Noise(CHANNELS_LAST), "CnnPolicy")
    observation = CHANNELS_LAST.sample()
    assert model.q_values(observation).shape == (3,)
    assert model.predict(observation)[0].shape == ()


@pytest.mark.parametrize(
    ("observation", "message"), [((np.zeros(1), {}), "tuple"), (np.zeros((2, 5)), "shape"), ({"a": 1}, "does not fit")]
)
def test_a_wrong_observation_is_explained(observation, message):
    with pytest.raises(ValueError, match=message):
        small_model(Counter()).predict(observation)


def test_a_time_limit_bootstraps_from_the_last_observation_not_the_reset():
    batch = small_model(Counter(length=7), n_steps=3).learn(12).replay_buffer.transitions([4, 5, 6, 7])
    assert (flat(batch.next_observations), flat(batch.dones)) == ([7, 7, 7, 3], [0] * 4)


@pytest.mark.parametrize("optimize_memory_usage", [False, True])
@pytest.mark.parametrize("new_env", [False, True])
def test_a_forced_reset_does_not_join_two_episodes(new_env, optimize_memory_usage):
    env = Counter(reward=1)
    model = small_model(env, gamma=0.5, optimize_memory_usage=optimize_memory_usage).learn(4)
    env.reward = 100
    if new_env:
        model.set_env(Counter(reward=100))
    batch = model.learn(4, reset_num_timesteps=not new_env).replay_buffer.transitions([3])
    assert (batch.rewards.item(), batch.discounts.item(), batch.dones.item()) == (1, 0.5, 0)


def test_continuing_after_a_callback_stopped_training_loses_and_invents_nothing():
    model = small_model(Counter(), gamma=0.5, n_steps=3).learn(100, stop_at(6)).learn(6, reset_num_timesteps=False)
    batch = everything(model.replay_buffer)
    assert flat(batch.observations) == list(range(12))
    assert flat(batch.next_observations) == [3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 12, 12]


def test_epsilon_and_beta_anneal_and_continuing_does_not_wind_them_back():
    model = small_model(Counter(), exploration_fraction=0.5, exploration_final_eps=0).learn(1000, stop_at(200))
    assert (model.exploration_rate, model.beta) == pytest.approx((0.6, 0.52))
    model.learn(1500, stop_at(210), reset_num_timesteps=False)
    assert (model.exploration_rate, model.replay_buffer.beta) == pytest.approx((0.6, 0.52))
    model.learn(20, reset_num_timesteps=False)
    assert (model.exploration_rate, model.replay_buffer.beta) == (0, 1)


def test_a_rollout_that_overshoots_does_not_make_the_learning_rate_negative():
    model = small_model(Counter(), learning_rate=lambda remaining: remaining, train_freq=16).learn(20)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


@pytest.mark.parametrize(("fraction", "share_off_policy"), [(0, 0.1), (0.5, 0.5)])
def test_each_env_explores_on_its_own_from_the_first_step(fraction, share_off_policy):
    env = make_vec_env(lambda: Counter(start=3), 400)
    model = small_model(env, learning_starts=0, exploration_fraction=fraction, exploration_final_eps=0.2)
    greedy = model.predict([0.0], deterministic=True)[0]
    model.learn(10_000, stop_at(400))
    assert np.mean(model.replay_buffer.actions[0] != greedy) == pytest.approx(share_off_policy, abs=0.06)
    model.exploration_rate = 0.2
    assert np.mean(model.predict(np.zeros((4000, 1)))[0] != greedy) == pytest.approx(0.1, abs=0.02)


def test_actions_need_not_start_at_zero():
    env = gym.wrappers.TransformAction(
        Noise(spaces.Discrete(1)), lambda action: action + 5, spaces.Discrete(3, start=-5)
    )
    model = small_model(env, gamma=0, learning_rate=0.01, exploration_final_eps=1).learn(1000)
    assert model.q_values(0) == pytest.approx([0, 1, 2], abs=0.05)
    assert model.predict(0, deterministic=True)[0] == -3


def test_reward_clip_changes_what_is_learned_but_not_the_score():
    model = small_model(Counter(length=5, reward=50), reward_clip=True, gamma=0, learning_rate=0.01).learn(800)
    assert model.ep_info_buffer[-1]["r"] == 250
    assert model.q_values([2.0]).max() == pytest.approx(1, abs=0.1)


def test_a_seed_fixes_the_run_and_evaluating_does_not_change_it():
    def run(seed, callback=None):
        return small_model("CartPole-v1", seed=seed).learn(300, callback).policy.parameters_to_vector()

    evaluation = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=50, deterministic=False, verbose=0)
    np.testing.assert_array_equal(run(1), run(1, evaluation))
    assert not np.array_equal(run(1), run(2))


def test_logs_reach_tensorboard_under_the_progress_bar(tmp_path):
    small_model(Counter(length=5), prioritized=True, tensorboard_log=str(tmp_path)).learn(100, progress_bar=True)
    events = EventAccumulator(str(tmp_path / "DQNPlus_1")).Reload()
    assert {"train/loss", "train/mean_q", "train/td_error", "rollout/exploration_rate"} <= set(events.Tags()["scalars"])
    assert events.Scalars("train/per_beta")[-1].value == pytest.approx(0.4 + 0.6 * 0.96)


def test_dicts_that_are_handed_in_are_left_alone():
    given = {
        "policy_kwargs": {
            "normalize_images": False,
            "features_extractor_kwargs": {"features_dim": 8},
            "optimizer_kwargs": {},
        },
        "replay_buffer_kwargs": {"handle_timeout_termination": True},
    }
    untouched = copy.deepcopy(given)
    small_model(Noise(IMAGE), "CnnPolicy", **given)
    assert given == untouched


def test_switches_changed_after_construction_take_effect():
    model = small_model(Counter(reward=50), learning_rate=0, gamma=0, prioritized=True, auto_scale=False).learn(40)
    model.prioritized, model.reward_clip, model.n_steps, model.loss, model.gamma = False, 30, 1, "huber", 0.01
    model.train(1, 8)
    batch = model.replay_buffer.sample(8)
    assert (flat(batch.rewards), flat(batch.weights)) == ([30] * 8, [1] * 8)
    logged = model.logger.name_to_value
    assert logged["train/loss"] == pytest.approx(logged["train/td_error"] - 0.5)
    assert flat(batch.discounts) == pytest.approx([0.01] * 8)


def test_an_assigned_learning_rate_takes_effect():
    model = small_model(Counter()).learn(20)
    model.learning_rate = "1e-5"
    assert model.learn(20).policy.optimizer.param_groups[0]["lr"] == 1e-5
