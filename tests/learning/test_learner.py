import copy

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_dqnplus import PLAIN_DQN, Batch
from tests.toys import IMAGE, MIXED, VECTOR, Counter, Noise, small_model


def constant_model(online, target, **kwargs):
    """A model whose networks give the same Q-values everywhere."""
    model = small_model(Noise(VECTOR), dueling=False, auto_scale=False, policy_kwargs={"net_arch": []}, **kwargs)
    for network, values in ((model.q_net, online), (model.q_net_target, target)):
        network.load_state_dict({"q_net.0.weight": th.zeros(3, 1), "q_net.0.bias": th.tensor(values)})
    return model


def batch_of(rewards, dones, weights):
    rewards, dones, weights = (th.tensor(values, dtype=th.float32)[:, None] for values in (rewards, dones, weights))
    zeros = th.zeros_like(rewards)
    return Batch(zeros, zeros.long(), zeros, dones, rewards, zeros + 0.5, weights, np.arange(len(zeros)))


@pytest.mark.parametrize(("double_q", "target"), [(True, 2.5), (False, 5.5)])
def test_double_lets_the_online_network_choose(double_q, target):
    model = constant_model([1, 5, 2], [9, 3, 4], double_q=double_q)
    result = model.learner.step(batch_of([1], [0], [1]))
    assert result.metrics["mean_q"] + result.metrics["td_error"] == target


@pytest.mark.parametrize(("loss", "expected", "gradient"), [("huber", 0.3125, -0.15), ("mse", 1.025, 0.1)])
def test_weights_scale_the_loss_but_not_the_priorities(loss, expected, gradient):
    model = constant_model([0, 0, 0], [9, 9, 9], loss=loss)
    result = model.learner.step(batch_of([0.5, -3], [1, 1], [1, 0.2]))
    assert result.metrics["loss"] == pytest.approx(expected)
    assert result.priorities.tolist() == [0.5, 3]
    assert model.q_net.q_net[0].bias.grad.tolist() == pytest.approx([gradient, 0, 0])


def test_train_writes_td_errors_back_as_priorities():
    model = constant_model([0, 0, 0], [0, 0, 0], n_steps=1, learning_rate=0, per_eps=0, train_freq=20, batch_size=40)
    buffer = model.learn(20).replay_buffer
    assert buffer.sampler.state_dict()["priorities"].tolist() == buffer.rewards[:20, 0].tolist()


@pytest.mark.parametrize("max_grad_norm", [0.05, 10])
@pytest.mark.parametrize(
    ("policy", "space"), [("MlpPolicy", VECTOR), ("CnnPolicy", IMAGE), ("MultiInputPolicy", MIXED)]
)
def test_with_every_switch_off_updates_match_sb3s(policy, space, max_grad_norm):
    # With Adam's tiny default epsilon, a gradient that is all rounding error would move its weight by a full step.
    shared = {
        "learning_rate": 1e-3,
        "max_grad_norm": max_grad_norm,
        "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-4}},
    }
    ours = small_model(Noise(space), policy, precision="fp32", learning_starts=100, **PLAIN_DQN | shared).learn(40)
    theirs = small_model(Noise(space), policy, DQN, **shared)
    for weight in ours.q_net_target.parameters():
        weight.data += 0.01 * th.randn_like(weight)
    theirs.policy.load_state_dict(ours.policy.state_dict())
    theirs.set_logger(Logger(None, []))
    start = th.nn.utils.parameters_to_vector(ours.q_net.parameters())

    for batch in [ours.replay_buffer.sample(16) for _ in range(4)]:
        ours.replay_buffer.sample = lambda *_, batch=batch, **__: batch
        theirs.replay_buffer.sample = lambda *_, batch=batch, **__: ReplayBufferSamples(*batch[:5])
        ours.train(1, 16), theirs.train(1, 16)
        assert ours.logger.name_to_value["train/loss"] == pytest.approx(theirs.logger.name_to_value["train/loss"], 1e-5)
    th.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=1e-6)
    assert (th.nn.utils.parameters_to_vector(ours.q_net.parameters()) - start).abs().max() > 1e-3


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    model = small_model(Counter(reward=1e30), loss="mse", target_update_interval=1000)
    before = copy.deepcopy([*model.policy.parameters()])
    with pytest.raises(ValueError, match=r"The loss is (inf|nan)"):
        model.learn(40)
    th.testing.assert_close([*model.policy.parameters()], before, rtol=0, atol=0)


def test_an_extractor_that_scales_in_place_sees_each_observation_scaled_once():
    seen = []

    class Halving(FlattenExtractor):
        def forward(self, observations):
            seen.append(observations.item())
            return observations.div_(2)

    model = small_model(Noise(VECTOR), policy_kwargs={"features_extractor_class": Halving})
    batch = batch_of([1], [0], [1])._replace(observations=th.ones(1, 1), next_observations=th.ones(1, 1))
    model.learner.step(batch)
    assert seen == [1, 1, 1]


def test_an_action_is_off_policy_if_it_falls_short_of_the_best_legal_one_by_more_than_the_mean_error():
    model = constant_model([5, 4.5, 1], [0, 0, 0], learning_rate=0)
    batch = batch_of([4, 3.5, 0], [1, 1, 1], [1, 1, 1])._replace(actions=th.tensor([[0], [1], [2]]))
    assert model.learner.step(batch).are_off_policy.tolist() == [False, False, True]
    batch = batch._replace(masks=th.eye(3, dtype=th.bool), next_masks=th.eye(3, dtype=th.bool))
    assert not model.learner.step(batch).are_off_policy.any()
