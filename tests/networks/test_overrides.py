"""What a user changes in a network holds in training, `predict`, `q_values` and ONNX alike."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dqnplus import DQNPlus, DQNPlusPolicy, QNetworkPlus
from sb3_dqnplus.export import export
from sb3_dqnplus.learning.augmentation import RandomShift
from tests.toys import HEADS, IMAGE, VECTOR, Counter, Noise, assert_same_weights, flat, small_model

BONUS = th.tensor([0.0, 50.0])


class WithBonus(QNetworkPlus):
    def forward(self, obs):
        return super().forward(obs) + BONUS


class BonusPolicy(DQNPlusPolicy):
    def make_q_net(self):
        return WithBonus(**self._update_features_extractor(self.net_args), design=self.design)


def with_bonus(how, **kwargs):
    model = small_model(Counter(), BonusPolicy if how == "forward" else "MlpPolicy", learning_rate=0, **kwargs)
    model.learn(40)  # Any shortcut has been taken by now.
    for network in (model.q_net, model.q_net_target) * (how == "hook"):
        network.register_forward_hook(lambda _, __, q_values: q_values + BONUS)
    return model


@pytest.mark.filterwarnings("ignore:Returns reach beyond")
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("how", ["forward", "hook"])
def test_a_changed_q_value_is_the_one_that_acts_and_trains(how, head):
    model, observations = with_bonus(how, head=head, gamma=0.5, n_steps=1, auto_scale=False), np.float32([[0], [1]])
    q_values = model.q_net(th.tensor(observations)).detach().numpy()
    assert q_values[:, 1].min() > 45
    np.testing.assert_allclose(model.q_values(observations), q_values, atol=1e-4)
    np.testing.assert_allclose(np.prod(model.return_distribution(observations), axis=0).sum(-1), q_values, atol=1e-3)
    assert flat(model.predict(observations, deterministic=True)[0]) == flat(model.policy.predict(observations)[0])

    batch = model.replay_buffer.transitions([0])._replace(actions=th.tensor([[1]]))
    metrics = model.learner.step(batch).metrics
    tolerance = 0.3 if head == "implicit" else 1e-3  # It trains at random fractions.
    assert metrics["mean_q"] == pytest.approx(q_values[0, 1], abs=tolerance)
    assert metrics["td_error"] == pytest.approx(q_values[0, 1] - 1 - 0.5 * q_values[1, 1], abs=tolerance)


@pytest.mark.parametrize("how", ["forward", "hook"])
def test_a_changed_q_value_is_exported(how, tmp_path):
    model, observations = with_bonus(how, head="quantile"), np.float32([[0], [1], [2]])
    export(model, tmp_path / "agent.onnx")
    q_values, actions = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, {"observations": observations})
    np.testing.assert_allclose(q_values, model.q_values(observations), atol=1e-4)
    assert flat(actions) == [1, 1, 1]


def test_a_policys_own_rule_chooses_among_the_legal_actions():
    class Worst(DQNPlusPolicy):
        def _predict(self, obs, deterministic=True):
            return self.q_net(obs).argmin(dim=1)

    model = small_model(ActionMasker(Noise(VECTOR), lambda _: [1, 0, 1]), Worst).learn(40)
    assert 1 not in model.replay_buffer.actions[:40]
    worst, middle, _ = model.q_values([1.0]).argsort()
    assert model.predict([1.0], deterministic=True, action_masks=[1, 1, 1])[0] == worst
    assert model.predict([1.0], deterministic=True, action_masks=np.arange(3) != worst)[0] == middle


@pytest.mark.parametrize(
    ("network", "setting"),
    [(QNetworkPlus, {"dueling": False}), (QNetwork, {"noisy": True}), (QNetwork, {"head": "quantile"})],
)
def test_a_make_q_net_that_drops_a_setting_is_refused(network, setting):
    class AsInSB3(DQNPlusPolicy):
        def make_q_net(self):
            return network(**self._update_features_extractor(self.net_args))

    assert small_model(Counter(), AsInSB3).learn(20)._n_updates == 1
    with pytest.raises(ValueError, match=r"AsInSB3\.make_q_net ignores .*design=self\.design"):
        small_model(Counter(), AsInSB3, **setting)


def test_the_networks_design_cannot_be_assigned(tmp_path):
    model = small_model(Counter())
    with pytest.raises(ValueError, match="`head` must stay 'scalar'"):
        model.head = "categorical"
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(DQNPlus.load(tmp_path / "model").q_values([1.0]), model.q_values([1.0]))


def test_the_policy_may_be_compiled_as_in_sb3s_docs():
    model = small_model(Counter())
    model.policy = policy = th.compile(model.policy)
    model.learn(40).policy = policy._orig_mod
    assert_same_weights(model, small_model(Counter()).learn(40))


def test_an_extractor_may_be_a_partial():
    extractor = partial(NatureCNN, features_dim=7)
    model = small_model(Noise(IMAGE), "CnnPolicy", policy_kwargs={"features_extractor_class": extractor}).learn(20)
    assert (model.q_net.features_dim, model._n_updates) == (7, 1)


def test_layer_norm_goes_before_an_activation_of_the_users():
    class Sine(nn.Module):
        def forward(self, values):
            return values.sin()

    layers = small_model(Counter(), layer_norm=True, policy_kwargs={"activation_fn": Sine}).q_net.q_net
    assert list(map(type, layers)) == [nn.Linear, nn.LayerNorm, Sine] * 2 + [nn.Linear]


def test_a_shift_of_channels_last_images_leaves_each_channel_in_its_place():
    images = th.arange(3.0) * 100 + th.arange(40.0)[:, None, None].expand(16, 40, 40, 3)
    moved = RandomShift(spaces.Box(0, 255, (40, 40, 3), np.float32), 4)(images)
    th.testing.assert_close(moved // 100, images // 100)
    assert not moved.equal(images)
