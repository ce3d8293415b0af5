import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_dqnplus.networks.forward import TunedForward, has_native_bf16
from tests.toys import IMAGE, MIXED, Noise, small_model


class Custom(BaseFeaturesExtractor):
    def __init__(self, space, then=nn.Identity):
        super().__init__(space, 4 * 6 * 6)
        self.convolution, self.then = nn.Conv2d(1, 4, 6, 6), then()

    def forward(self, observations):
        features = self.convolution(observations["image"] if isinstance(observations, dict) else observations)
        return self.then(features).view(len(features), -1)


class FunctionalDropout(nn.Module):
    def forward(self, features):
        return F.dropout(features, 0.5, self.training)


class RareNoise(nn.Module):
    def forward(self, features):
        return features + th.randn_like(features) if th.rand(()) < 1e-3 else features


def custom_model(then=nn.Identity, space=IMAGE, **kwargs):
    policy_kwargs = {"features_extractor_class": Custom, "features_extractor_kwargs": {"then": then}}
    return small_model(Noise(space), "MultiInputPolicy", policy_kwargs=policy_kwargs, **kwargs)


def watch_first_convolution(network):
    outputs = []
    layer = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def repeated_images():
    images = th.randint(256, (1, 1, 36, 36), dtype=th.uint8).repeat(3, 1, 1, 1)
    images[1, 0, 17, 5] ^= 1
    images[2] = images[2].roll(8)
    return images[th.arange(32) % 3]


def mixed(vectors):
    return {"image": repeated_images(), "vector": vectors, "cell": th.zeros(32, 1, dtype=th.long)}


@pytest.mark.parametrize(
    ("make_model", "make_observations", "n_computed"),
    [
        (lambda: small_model(Noise(IMAGE), "CnnPolicy"), repeated_images, 3),
        (custom_model, repeated_images, 3),
        (lambda: small_model(Noise(MIXED), "MultiInputPolicy"), lambda: mixed(th.rand(32, 3)), 3),
        (lambda: custom_model(space=MIXED), lambda: mixed(th.rand(2, 3).repeat(16, 1)), 6),
    ],
)
def test_each_distinct_image_is_computed_once_with_the_same_values_and_gradients(
    make_model, make_observations, n_computed
):
    network, observations = make_model().q_net, make_observations()
    plain, forward, scale = copy.deepcopy(network), TunedForward(network), th.randn(32, 3)
    outputs = watch_first_convolution(network)
    actual, expected = forward(forward.prepare(observations))[:, :, 0], plain(observations)
    (actual * scale).sum().backward(), (expected * scale).sum().backward()
    assert [len(output) for output in outputs] == [n_computed]
    th.testing.assert_close(actual, expected)
    th.testing.assert_close(*([weight.grad for weight in net.parameters()] for net in (network, plain)))


def silent_batch_norm():
    layer = nn.BatchNorm2d(4, track_running_stats=False)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    "then", [lambda: nn.BatchNorm2d(4), silent_batch_norm, nn.Dropout, FunctionalDropout, RareNoise]
)
def test_repeats_are_kept_where_dropping_them_would_change_the_result(then):
    network = custom_model(then).q_net
    forward, outputs = TunedForward(network), watch_first_convolution(network)
    network.train()
    forward(forward.prepare(repeated_images()))
    assert len(outputs[0]) == 32


def test_batch_norm_sees_each_batch_once_and_nothing_else():
    model = custom_model(lambda: nn.BatchNorm2d(4)).learn(40)
    assert model.q_net.features_extractor.then.num_batches_tracked == model._n_updates == 6


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16"])
def test_precision_reaches_image_extractors_only(precision):
    model = small_model(Noise(MIXED), "MultiInputPolicy", precision=precision, learning_starts=100).learn(20)
    outputs, head_types = watch_first_convolution(model.q_net_target), []
    model.q_net_target.q_net.register_forward_hook(lambda _, inputs, q: head_types.extend([inputs[0].dtype, q.dtype]))
    model.train(1, 8)
    lowered = {"auto": has_native_bf16(model.device), "fp32": False, "bf16": True}[precision]
    assert outputs[0].dtype == (th.bfloat16 if lowered else th.float32)
    assert outputs[0].is_contiguous(memory_format=th.channels_last)
    assert head_types == [th.float32] * 2


@pytest.mark.parametrize(
    ("space", "layer_type"),
    [
        (spaces.Box(999, 1001, (1, 36, 36)), th.float32),
        (spaces.Box(0, 999, (1, 36, 36), np.int64), th.float32),
        (MIXED, th.float32),
        (IMAGE, th.bfloat16),
    ],
)
def test_an_unknown_extractor_gets_exact_inputs_and_bf16_only_on_pixels(space, layer_type):
    model, seen = custom_model(space=space, precision="bf16", learning_starts=100).learn(20), []
    layer = model.q_net.features_extractor.convolution
    layer.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].dtype, output.dtype)))
    model.train(1, 8)
    assert set(seen) == {(th.float32, layer_type)}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_an_extractor_that_cannot_be_copied_works():
    assert custom_model(lambda: nn.utils.weight_norm(nn.Conv2d(4, 4, 1))).learn(40)._n_updates == 6
