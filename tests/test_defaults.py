"""What is left out follows from what is given, and an argument of SB3's means what it means there."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import PLAIN_DQN, DQNPlus, MlpPolicy
from tests.toys import (
    IMAGE,
    VECTOR,
    Counter,
    Game,
    Noise,
    assert_same_weights,
    crashed,
    logged_episode,
    small_model,
    stop_at,
)


def rates_used(model, *calls):
    rates = []
    model.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    for n_steps in calls:
        model.learn(n_steps, reset_num_timesteps=False)
    return np.array(rates) / model.lr_schedule(1)


def test_plain_dqn_has_sb3s_settings_and_network():
    ours, theirs = DQNPlus("MlpPolicy", "CartPole-v1", **PLAIN_DQN), DQN("MlpPolicy", "CartPole-v1")
    names = ["learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "train_freq", "n_steps"]
    names += ["gradient_steps", "target_update_interval", "max_grad_norm"]
    names += ["exploration_fraction", "exploration_initial_eps", "exploration_final_eps"]
    assert {name: getattr(ours, name) for name in names} == {name: getattr(theirs, name) for name in names}
    assert (ours.lr_cooldown, ours.replay_ratio, ours.cut_returns) == (0, None, False)
    ours.policy.load_state_dict(theirs.policy.state_dict())


@pytest.mark.parametrize("n_envs", [1, 3, 16])
@pytest.mark.parametrize("ratio", [None, 0.1, 2])
def test_updates_for_each_step_do_not_depend_on_the_number_of_envs(n_envs, ratio):
    model = small_model(make_vec_env(Counter, n_envs), replay_ratio=ratio, learning_starts=0).learn(96)
    assert model._n_updates == pytest.approx((ratio or 0.25) * model.num_timesteps, abs=1)
    assert (1 - model.tau) ** (1 / model.replay_ratio) == pytest.approx(0.96)


@pytest.mark.parametrize(("kwargs", "n_updates"), [({"train_freq": 2}, 12), ({"gradient_steps": 3}, 18)])
@pytest.mark.parametrize("how", ["constructor", "load"])
def test_sb3s_pace_counts_steps_of_the_vector_env(kwargs, n_updates, how, tmp_path):
    envs = make_vec_env(Counter, 4)
    small_model(make_vec_env(Counter, 16), learning_starts=0).save(tmp_path / "model")
    model = DQNPlus.load(tmp_path / "model", envs, **kwargs)
    model = model if how == "load" else small_model(envs, learning_starts=0, **kwargs)
    assert (model.learn(96)._n_updates, model.tau) == (n_updates, 0.005)


def test_assigning_one_of_sb3s_settings_overrules_ours():
    model = small_model(Counter(), learning_starts=0)
    model.gradient_steps, model.learning_rate, model.n_steps = 2, 0.01, 3
    assert (model.replay_ratio, model.lr_cooldown, model.cut_returns) == (None, 0, False)
    assert rates_used(model, 40).tolist() == [1] * 20
    model.replay_ratio = 1
    assert model.tau == pytest.approx(0.04)


def test_two_ways_to_count_updates_are_refused():
    with pytest.raises(ValueError, match="`replay_ratio` or `gradient_steps`, not both"):
        small_model(Counter(), replay_ratio=1, gradient_steps=1)


def test_the_rate_cools_down_in_each_call_and_is_whole_between_calls():
    model = small_model(Counter(), learning_starts=0, lr_cooldown=0.5)
    assert rates_used(model, 16, 16, 16) == pytest.approx([1, 1, 1, 0.5] * 3)
    assert model.policy.optimizer.param_groups[0]["lr"] == model.learning_rate
    model.train(1, 8)
    assert model.logger.name_to_value["train/learning_rate"] == model.learning_rate


def test_a_rate_or_schedule_of_the_users_is_used_as_it_is():
    assert rates_used(small_model(Counter(), learning_rate=0.01), 40).tolist() == [1] * 6
    model = small_model(Counter())
    model.lr_schedule = lambda _: 0.01
    assert rates_used(model, 40).tolist() == [1] * 6


def test_a_flattened_grid_gets_the_defaults_of_a_vector():
    grid, vector, image = (
        DQNPlus(policy, Noise(space))
        for policy, space in [("MlpPolicy", spaces.Box(0, 1, (5, 5, 2))), ("MlpPolicy", VECTOR), ("CnnPolicy", IMAGE)]
    )
    assert grid.replay_ratio == vector.replay_ratio > image.replay_ratio


def test_a_users_extractor_is_left_as_it_is_and_gets_raw_observations():
    class Embedding(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.table = th.nn.Embedding(50, 4)
            self.layers = th.nn.Sequential(th.nn.Linear(4, 4), th.nn.ReLU())

        def forward(self, observations):
            assert th.equal(observations, observations.round())
            return self.layers(self.table(observations[:, 0].long()))

    model = small_model(Counter(), policy_kwargs={"features_extractor_class": Embedding}).learn(40)
    assert len(model.q_net.features_extractor.layers) == 2
    assert model.q_net.value_scale.unit != 1


def test_tuning_priorities_turns_them_on(tmp_path):
    small_model(Counter()).save(tmp_path / "model")
    assert DQNPlus.load(tmp_path / "model", per_alpha=0.5).prioritized
    assert [small_model(Counter(), **kwargs).prioritized for kwargs in ({}, {"per_alpha": 0.5})] == [False, True]


@pytest.mark.parametrize(
    ("kwargs", "n_rewards", "rate"), [({}, 0, 1), ({}, 15, 0.25), ({"exploration_fraction": 0.3}, 0, 0.01)]
)
def test_by_default_exploration_goes_on_while_rewards_are_few(kwargs, n_rewards, rate):
    env = gym.wrappers.TransformReward(counter := Counter(), lambda _: float(counter.count <= n_rewards))
    assert small_model(env, **kwargs).learn(60).exploration_rate == pytest.approx(rate)


def test_a_reward_that_only_the_buffer_makes_ends_the_wait():
    class Bits(BitFlippingEnv):
        def compute_reward(self, *args):
            return super().compute_reward(*args) + 1

    model = small_model(Bits(20), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, learning_starts=24).learn(
        120
    )
    assert not model.replay_buffer.rewards.any()
    assert model.exploration_rate == 0.01


def test_a_call_after_an_early_stop_and_a_call_of_one_rollout_start_at_the_whole_rate():
    assert rates_used(small_model(Counter()).learn(1000, stop_at(198)), 18, 4, 4)[-3:].tolist() == pytest.approx(
        [4 / 18, 1, 1]
    )


def test_a_cooldown_that_is_asked_for_applies_to_a_schedule_too():
    model = small_model(Counter(), learning_starts=0, learning_rate=lambda _: 0.01, lr_cooldown=1)
    assert rates_used(model, 16).tolist() == [1, 0.75, 0.5, 0.25]


def test_a_network_that_a_policy_swaps_in_overrules_the_defaults_but_not_the_user():
    class Swapping(MlpPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.q_net, self.q_net_target = DQNPolicy.make_q_net(self), DQNPolicy.make_q_net(self)
            self.optimizer = th.optim.Adam(self.q_net.parameters())

    model = small_model(Counter(), Swapping).learn(40)
    assert (model.layer_norm, model.auto_scale) == (False, False)
    with pytest.raises(ValueError, match="ignores `auto_scale=True`"):
        small_model(Counter(), Swapping, auto_scale=True)


def test_a_run_resumes_exactly_between_bursts_and_with_what_a_callback_turned_back_on(tmp_path, monkeypatch):
    def retune(local, _):
        if (model := local["self"]).num_timesteps == 22:
            model.learning_rate, model.lr_cooldown = 0.01, 1
        return True

    monkeypatch.setattr("sb3_dqnplus.training.progress.STEPS_BEFORE_BURSTS", 20)
    whole = small_model(Counter(7)).learn(100, retune)
    crashed(small_model(Counter(7), checkpoint_dir=tmp_path), 100, 42, ConvertCallback(retune))
    assert_same_weights(small_model(Counter(7), checkpoint_dir=tmp_path, auto_resume=True).learn(100), whole)
    assert whole._n_updates == 21


@pytest.mark.parametrize(
    ("action_space", "kwargs", "horizons"),
    [
        (spaces.Discrete(2), {}, [100] * 4),
        (spaces.Discrete(2), {"gamma_warmup": 0.8, "gamma": 1 - 1 / 32}, [4, 8, 16, 32]),
        (spaces.Discrete(2), {"gamma_warmup": 0.8, "gamma": 0}, [1] * 4),
        (spaces.MultiBinary(8), {"gamma": 1 - 1 / 16}, [4, 8, 16, 16]),
        (spaces.MultiBinary(8), {"gamma_warmup": 0}, [100] * 4),
    ],
)
def test_the_horizon_warms_up_by_equal_factors_and_only_once(action_space, kwargs, horizons):
    seen = {}

    def note(_, batch, __):
        seen[model.num_timesteps] = 1 / (1 - batch.discounts[0].item())
        return 0

    model = small_model(Game(action_space, lambda _: 1), n_steps=1, extra_loss=note, **kwargs)
    model.learn(100)
    assert [seen[step] for step in (20, 40, 60, 80)] == pytest.approx(horizons, rel=1e-4)
    assert model.gamma == kwargs.get("gamma", 0.99)
    model.learn(100)
    assert seen[20] == pytest.approx(horizons[-1], rel=1e-4)


def test_demonstrations_bring_a_warm_up_of_the_horizon():
    model = small_model(Counter(5)).add_episodes([logged_episode(Counter(5))], demonstrations=True)
    assert model.learn(100, stop_at(32)).logger.name_to_value["train/gamma"] == pytest.approx(
        1 - 0.5 * 0.02 ** (28 / 60)
    )


def test_values_that_have_been_learned_get_no_warm_up():
    trained, copied = (small_model(Game(spaces.MultiBinary(8), np.sum)) for _ in range(2))
    copied.set_parameters(trained.learn(40).get_parameters())
    taught_later = small_model(Counter(5)).learn(10_000, stop_at(40))
    taught_later.add_episodes([logged_episode(Counter(5))], demonstrations=True)
    for model in (copied, taught_later):
        assert {"train/gamma", "train/loss"} & model.learn(100).logger.name_to_value.keys() == {"train/loss"}
