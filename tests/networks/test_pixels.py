"""With `standardize_pixels`, a fixed background changes nothing."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_dqnplus import PLAIN_DQN, CnnPolicy, DQNPlus
from sb3_dqnplus.networks.pixels import LEAST_VARIANCE, StandardizingConv2d
from tests.toys import IMAGE, MIXED, VECTOR, Lamp, Noise, small_model


class OwnCNN(NatureCNN):
    pass


class OwnPolicy(CnnPolicy):
    def make_features_extractor(self):
        return OwnCNN(self.observation_space)


def first_layer(model):
    return model.q_net.features_extractor.cnn[0]


def test_its_statistics_agree_with_numpy_over_batches_of_any_size():
    images = np.random.default_rng(0).random((60, 2, 3, 3), np.float32) * np.float32([0, 0.1, 1]) + 0.5
    plain = nn.Conv2d(2, 4, 2)
    layer = StandardizingConv2d(plain, (2, 3, 3))
    assert th.equal(layer(th.tensor(images)), plain(th.tensor(images)))
    for batch in th.tensor(images).split([1, 40, 19]):
        layer.fit(batch)
    variance = images.var(axis=0)
    expected = (images - images.mean(axis=0)) / np.sqrt(variance + variance.mean() + LEAST_VARIANCE)
    th.testing.assert_close(layer(th.tensor(images)), plain(th.tensor(expected)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("policy", ["CnnPolicy", "SmallCnnPolicy", "ImpalaPolicy"])
def test_a_background_changes_no_value(policy):
    def values(background):
        env = gym.wrappers.TransformObservation(Lamp(), lambda image: image // 5 + background, IMAGE)
        model = small_model(env, policy, learning_rate=1e-9, exploration_final_eps=1, precision="fp32").learn(50)
        return model.q_values(Lamp.IMAGES // 5 + background)

    on_black = values(np.uint8(0))
    assert np.ptp(on_black, axis=0).max() > 0.01
    assert values(np.random.default_rng(0).integers(200, size=IMAGE.shape, dtype=np.uint8)) == pytest.approx(
        on_black, abs=1e-3
    )


@pytest.mark.parametrize(
    ("policy", "space", "kwargs", "expected"),
    [
        ("CnnPolicy", IMAGE, {}, True),
        ("MultiInputPolicy", MIXED, {}, True),
        ("MlpPolicy", IMAGE, {}, False),
        (OwnPolicy, IMAGE, {}, False),
        ("CnnPolicy", spaces.Box(0, 255, (1, 8, 8), np.uint8), {}, False),
        ("CnnPolicy", IMAGE, PLAIN_DQN, False),
        ("CnnPolicy", IMAGE, {"random_shift": True}, False),
        ("CnnPolicy", IMAGE, {"policy_kwargs": {"features_extractor_class": OwnCNN}}, False),
    ],
)
def test_it_is_the_default_for_stock_cnns(policy, space, kwargs, expected):
    model = small_model(Noise(space), policy, **kwargs).learn(40)
    is_fitted = any(layer.n_images > 0 for layer in model.q_net.modules() if isinstance(layer, StandardizingConv2d))
    assert model.standardize_pixels == is_fitted == expected


def test_the_target_network_follows_and_a_frozen_layer_stays():
    model = small_model(Noise(IMAGE), "CnnPolicy", target_update_interval=1000).learn(40)
    mean = first_layer(model).mean.clone()
    assert mean.mean() == pytest.approx(0.5, abs=0.01)
    assert th.equal(model.q_net_target.features_extractor.cnn[0].mean, mean)
    first_layer(model).requires_grad_(False)
    assert th.equal(first_layer(model.learn(40)).mean, mean)


def test_bf16_rounds_the_images_only_after_they_are_standardized():
    faint = gym.wrappers.TransformObservation(Lamp(), lambda image: 200 + image // 255, IMAGE)
    model = small_model(faint, "CnnPolicy", precision="bf16").learn(50)
    images = th.tensor(200 + Lamp.IMAGES // 255)
    lowered = model.q_net(model.learner.fast_update().prepare(images, bf16=True))
    exact = model.q_net(images)
    assert (lowered - exact).abs().max() < 0.05 * exact.abs().max()


def test_a_network_with_no_place_for_it_is_refused():
    with pytest.raises(ValueError, match="this network has neither"):
        small_model(Noise(VECTOR), standardize_pixels=True)


def test_parameters_without_its_statistics_are_refused_by_name():
    plain = small_model(Lamp(), "CnnPolicy", standardize_pixels=False)
    with pytest.raises(ValueError, match="of a network with `standardize_pixels=False`"):
        small_model(Lamp(), "CnnPolicy").set_parameters(plain.get_parameters())


def test_a_model_whose_first_layer_was_replaced_loads_and_resumes(tmp_path):
    def model():
        built = small_model(Lamp(), "SmallCnnPolicy", checkpoint_dir=tmp_path, auto_resume=True)
        for network in (built.q_net, built.q_net_target):
            network.features_extractor.cnn[0] = nn.Conv2d(1, 16, 8, 4)
        return built

    model().learn(40)
    values = model().learn(60).q_values(Lamp.IMAGES)
    assert DQNPlus.load(tmp_path / "checkpoint").q_values(Lamp.IMAGES) == pytest.approx(values)


def test_a_q_network_saved_alone_loads_with_its_statistics(tmp_path):
    space = spaces.Box(0, 255, (3, 36, 36), np.uint8)
    network, images = small_model(Noise(space), "CnnPolicy").learn(40).q_net, th.tensor(space.sample()[None])
    assert all(values.is_contiguous() for values in network.state_dict().values())
    network.save(tmp_path / "network")
    th.testing.assert_close(type(network).load(tmp_path / "network", device="cpu")(images), network(images))
