"""With `auto_scale`, an env's units change nothing but the units of the Q-values."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.learning.scaling import Scaler
from sb3_dqnplus.networks.scaling import Standardizer
from tests.toys import HEADS, MIXED, VECTOR, Counter, Noise, flat, small_model


class Bandit(Counter):
    """One-step episodes. `pay` gives the reward from the action and the number of the step."""

    def __init__(self, pay, n_actions=3):
        self.pay, self.action_space, self.n_steps = pay, spaces.Discrete(n_actions), 0

    def step(self, action):
        self.n_steps += 1
        return np.zeros(1, np.float32), self.pay(action, self.n_steps), True, False, {}


def learned(env, n_steps=600, **kwargs):
    settings = {"batch_size": 32, "buffer_size": n_steps, "replay_ratio": 0.5, "exploration_final_eps": 1}
    return small_model(env, hidden_size=32, **settings | kwargs).learn(n_steps)


@pytest.mark.parametrize(
    "kwargs", [*({"head": head} for head in HEADS), {"munchausen": True}, {"loss": "huber", "prioritized": True}]
)
def test_a_run_in_other_units_takes_the_same_actions(kwargs):
    """Scaling by powers of two rounds nothing, so the two runs can be compared closely."""
    scale, pay = np.float32([1024, 1, 64, 1 / 128]), 2.0**-12
    odd = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs * scale, None)
    plain, odd = (
        small_model(env, exploration_schedule=lambda remaining: float(remaining > 0.8), **kwargs).learn(120)
        for env in ("CartPole-v1", gym.wrappers.TransformReward(odd, lambda reward: reward * pay))
    )
    assert flat(odd.replay_buffer.actions) == flat(plain.replay_buffer.actions)
    observation = np.float32([0.01, 0.2, -0.03, 0.1])
    assert odd.q_values(observation * scale) / pay == pytest.approx(plain.q_values(observation), rel=1e-4)
    assert odd.logger.name_to_value["train/mean_q"] / pay == pytest.approx(plain.logger.name_to_value["train/mean_q"])


def test_the_standardizer_agrees_with_numpy_far_from_the_origin():
    features = np.random.default_rng(0).normal([5e4, 0, -90], [3, 1e-6, 50], (640, 3)).astype(np.float32)
    standardizer = Standardizer(th.ones(3, dtype=th.bool))
    assert th.equal(standardizer(th.tensor(features)), th.tensor(features))
    for batch in th.tensor(features).split(32):
        standardizer.fit(batch)
    exact = features.astype(np.float64)
    expected = (exact - exact.mean(axis=0)) / exact.std(axis=0)
    np.testing.assert_allclose(standardizer(th.tensor(features)), expected, atol=0.01)


def test_a_feature_is_ignored_while_constant_and_stays_bounded_when_it_wakes():
    standardizer = Standardizer(th.tensor([True, False]))
    for _ in range(100):
        standardizer.fit(th.full((7, 2), 0.1))
    assert flat(standardizer(th.tensor([[1e6, 1e6]]))) == [0, 1e6]
    standardizer.fit(th.tensor([[0.2, 0.1]]))
    assert flat(standardizer(th.tensor([[1e6, 1e6]]))) == [10, 1e6]


def test_in_a_dict_all_but_the_images_features_are_standardized():
    model = small_model(Noise(MIXED), "MultiInputPolicy", train_freq=4).learn(60)
    network, batch = model.q_net, model.replay_buffer.sample(500)
    features = network.extract_features(batch.observations, network.features_extractor)
    scaled, is_raw = network.standardizer(features), network.standardizer.is_raw
    assert is_raw.sum() == 3 + 4
    assert th.equal(scaled[:, ~is_raw], features[:, ~is_raw])
    assert flat(scaled[:, is_raw].std(dim=0)) == pytest.approx([1] * 7, abs=0.35)


@pytest.mark.parametrize("head", HEADS)
def test_rewards_of_101_102_and_104_are_told_apart(head):
    model = learned(Bandit(lambda action, _: [101, 102, 104][action]), 2000, head=head)
    assert model.q_values([0.0]) == pytest.approx([101, 102, 104], abs=0.4)


@pytest.mark.parametrize("head", ["scalar", "categorical"])
def test_a_late_first_reward_sets_the_scale(head):
    model = learned(Bandit(lambda action, step: 1e-5 * action * (step > 200)), 1500, buffer_size=100, head=head)
    assert model.q_values([0.0]) == pytest.approx([0, 1e-5, 2e-5], abs=1e-6)


def test_one_freak_reward_does_not_blur_the_other_actions():
    model = learned(Bandit(lambda action, step: 1e7 if step == 150 else action), 1000)
    is_spared = np.arange(3) != model.replay_buffer.actions[149].item()
    assert model.q_values([0.0])[is_spared] == pytest.approx(np.arange(3)[is_spared], abs=0.25)


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize("freak", [1e6, 3e38])
def test_one_freak_observation_does_not_flatten_its_feature(freak, step):
    standardizer, batches = Standardizer(th.tensor([True])), th.randn(40, 128, 1)
    batches[step::8, 0] = freak
    for batch in batches:
        standardizer.fit(batch)
    assert standardizer.gain.item() == pytest.approx(1, rel=0.2)
    for batch in batches[1:5].repeat(10, 1, 1):
        standardizer.fit(1000 * batch)
    assert standardizer.gain.item() < 0.002


def test_a_rare_jackpot_counts_in_full():
    model = learned(Bandit(lambda action, step: 1.0 if action else 1000.0 * (step % 101 == 0), 2), 2000, batch_size=128)
    buffer = model.replay_buffer
    expected = buffer.rewards[buffer.actions[..., 0] == 0].mean()
    assert model.q_values([0.0])[0] == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    ("env", "gamma", "bounds"),
    [
        (Counter(reward=2), 0.9, [0, 20]),
        (Counter(reward=-1), 1, [-np.inf, 0]),
        (Bandit(lambda action, _: action - 1.0), 0.99, [-1, 1]),
    ],
)
def test_targets_stay_within_what_the_rewards_can_add_up_to(env, gamma, bounds):
    model = small_model(env, gamma=gamma, learning_rate=0, tau=0).learn(60)
    assert flat(model.q_net.value_scale.bounds) == pytest.approx(bounds, rel=1e-5)
    model.q_net_target.q_net[-1].bias.data[0] = 1e6
    batch = model.replay_buffer.sample(20)
    assert model.learner.fast_update().loss(batch).targets.max() <= bounds[1] + 1e-4


@pytest.mark.parametrize("kwargs", [{}, {"noisy": True}, {"head": "implicit"}, {"head": "categorical"}])
def test_a_new_scale_keeps_the_values_of_both_networks(kwargs):
    model = learned(Noise(VECTOR), 200, **kwargs)
    networks, observation, scaler = (model.q_net, model.q_net_target), th.tensor([[0.3]]), Scaler(model.policy)
    before, unit = [flat(network(observation)) for network in networks], model.q_net.value_scale.unit.item()
    highest = getattr(model.q_net.head, "high", None)
    model.q_net.value_scale.n_updates.zero_()
    scaler.before_update(model.replay_buffer.sample(256))
    scaler.after_update(np.float32([0, highest or 9 * unit]))
    assert model.q_net.value_scale.unit.item() > 1.1 * unit
    assert highest is None or model.q_net.head.high > highest
    for network, values in zip(networks, before, strict=True):
        assert flat(network(observation)) == pytest.approx(values, rel=0.01 if highest is None else 0.1)


def test_a_frozen_last_layer_is_not_rescaled():
    model = small_model(Counter(reward=50))
    before = model.q_net.q_net[-1].requires_grad_(False).weight.clone()
    assert th.equal(model.learn(100).q_net.q_net[-1].weight, before)


@pytest.mark.parametrize("head", ["scalar", "categorical"])
def test_the_scales_are_saved_with_the_model_and_with_the_policy(head, tmp_path):
    model = small_model(Counter(reward=1e4), head=head).learn(60)
    model.save(tmp_path / "model"), model.policy.save(tmp_path / "policy")
    np.testing.assert_array_equal(DQNPlus.load(tmp_path / "model").q_values([30.0]), model.q_values([30.0]))
    policy = type(model.policy).load(tmp_path / "policy", "cpu")
    assert flat(policy.q_net(th.tensor([[30.0]]))) == pytest.approx(model.q_values([30.0]), rel=1e-5)


def test_the_inputs_of_a_frozen_first_layer_keep_their_scale():
    model = small_model(Counter()).learn(40)
    model.q_net.q_net[0].requires_grad_(False)
    before = model.q_net.standardizer(th.tensor([[9.0]]))
    assert model.learn(200).q_net.standardizer(th.tensor([[9.0]])) == before
