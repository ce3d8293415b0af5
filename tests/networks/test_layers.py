from collections import OrderedDict

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dqnplus.learning.augmentation import shifted
from sb3_dqnplus.networks.extractors import StripCNN
from sb3_dqnplus.networks.layers import NoisyLinear, add_layer_norm, noise_on
from tests.toys import HEADS, IMAGE, MIXED, VECTOR, Lamp, Noise, everything, flat, small_model


def test_noise_is_factorised_and_has_the_papers_scale():
    layer = NoisyLinear(nn.Linear(4, 3), std=0.5)
    inputs = th.tensor([[1.0, -2, 0, 3]]).repeat(100_000, 1)
    means = layer(inputs)
    assert th.equal(means, nn.functional.linear(inputs, layer.weight, layer.bias))
    with noise_on():
        assert len((layer(inputs[:9]) - means[:9]).round(decimals=4).unique(dim=0)) == 1
    with noise_on(each_row=True):
        noise = layer(inputs) - means
    factor_variance = (2 / np.pi) ** 0.5
    expected = 0.25**2 * factor_variance * (factor_variance * 14 + 1)
    assert noise.var(dim=0).tolist() == pytest.approx([expected] * 3, rel=0.03)
    assert noise.mean().abs() < 0.01


@pytest.mark.parametrize("head", HEADS)
def test_noise_explores_in_collection_and_is_learned_but_stays_out_of_greedy_play(head):
    env = Noise(VECTOR)
    env.step = lambda action: (np.zeros(1, np.float32), 0.0, False, False, {})
    model = small_model(env, head=head, n_atoms=5, noisy=True, noisy_std=2, learning_starts=0, train_freq=200)
    std = model.q_net.q_net[0].bias_std.clone()
    model.learn(200)
    assert model.exploration_rate == 0
    assert set(flat(everything(model.replay_buffer).actions)[1:]) == {0, 1, 2}
    assert not th.equal(std, model.q_net.q_net[0].bias_std)
    observations = np.zeros((100, 1), np.float32)
    assert set(model.predict(observations, deterministic=True)[0]) == {model.q_values([0.0]).argmax()}
    assert len(set(model.predict(observations)[0])) == 3


@pytest.mark.parametrize(
    ("policy", "space", "n_norms"),
    [
        ("MlpPolicy", VECTOR, 2),
        ("CnnPolicy", IMAGE, 4),
        ("SmallCnnPolicy", IMAGE, 3),
        ("StripCnnPolicy", IMAGE, 6),
        ("ImpalaPolicy", IMAGE, 7),
        ("MultiInputPolicy", MIXED, 6),
    ],
)
@pytest.mark.parametrize("noisy", [False, True])
def test_every_network_takes_layer_norm_noise_and_shifts(policy, space, n_norms, noisy):
    model = small_model(Noise(space), policy, layer_norm=True, noisy=noisy, random_shift=space is not VECTOR).learn(24)
    kinds = [type(module) for module in model.q_net.modules()]
    assert kinds.count(nn.LayerNorm) + kinds.count(nn.GroupNorm) == n_norms
    assert (nn.Linear in kinds, NoisyLinear in kinds) == (not noisy, noisy)
    assert all(weight.grad.any() for weight in model.q_net.parameters())
    for observation in (space.sample(), space.sample()):
        expected = model.q_net(model.policy.obs_to_tensor(observation)[0])[0].tolist()
        assert model.q_values(observation) == pytest.approx(expected, abs=1e-4)


def test_layer_norm_joins_layers_that_have_names():
    layers = nn.Sequential(OrderedDict(first=nn.Linear(2, 3), bend=nn.Tanh(), last=nn.Linear(3, 1)))
    add_layer_norm(layers)
    assert [type(layer) for layer in layers] == [nn.Linear, nn.LayerNorm, nn.Tanh, nn.Linear]
    assert layers.last is layers[-1]


def test_a_shift_moves_all_channels_of_an_image_together_and_repeats_its_edges():
    image = th.arange(2 * 5 * 6, dtype=th.uint8).view(2, 5, 6)
    padded = np.pad(image, [(0, 0), (2, 2), (2, 2)], "edge")
    expected = {padded[:, top : top + 5, left : left + 6].tobytes() for top, left in np.ndindex(5, 5)}
    assert {each.numpy().tobytes() for each in shifted(image.expand(500, -1, -1, -1), 2)} == expected


def test_shifts_reach_the_update_but_not_the_buffer():
    plain, shifting = (small_model(Noise(IMAGE), "SmallCnnPolicy", random_shift=on).learn(20) for on in (False, True))
    assert th.equal(*(everything(model.replay_buffer).observations for model in (plain, shifting)))
    assert plain.logger.name_to_value["train/loss"] != shifting.logger.name_to_value["train/loss"]


def test_a_cnn_saved_alone_loads_with_its_norms(tmp_path):
    network, images = small_model(Lamp(), "CnnPolicy").q_net, th.tensor(Lamp.IMAGES)
    network.save(tmp_path / "network")
    th.testing.assert_close(type(network).load(tmp_path / "network", device="cpu")(images), network(images))


@pytest.mark.parametrize(("pool", "axis"), [("rows", 2), ("columns", 3)])
def test_pooled_strips_see_how_objects_line_up_wherever_they_are(pool, axis):
    extractor, pooled = StripCNN(spaces.Box(0, 255, (1, 70, 78), np.uint8)), []
    getattr(extractor, pool).register_forward_hook(lambda *call: pooled.append(call[-1]))
    ship, shot = th.zeros(2, 1, 1, 70, 78)
    ship[..., 30:33, 30:33], shot[..., 36:38, 36:38] = 1, 1
    stride = 4
    with th.no_grad():
        extractor(th.cat([ship + shot, (ship + shot).roll(2 * stride, axis), ship + shot.roll(-stride, axis)]))
    here, both_moved, one_moved = pooled[0]
    th.testing.assert_close(both_moved, here)
    assert not th.allclose(one_moved, here, atol=1e-4)
