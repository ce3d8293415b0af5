import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sb3_dqnplus.acceleration.images import has_native_bf16
from sb3_dqnplus.networks.prediction import predict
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
    return small_model(Noise(space), "MultiInputPolicy", train_freq=4, policy_kwargs=policy_kwargs, **kwargs)


class Watch(TorchFunctionMode):
    """Keeps the input and output of each call of `function`. A hook would turn the speed tricks off."""

    def __init__(self, function=th.conv2d):
        self.function, self.inputs, self.outputs = function, [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if function is self.function:
            self.inputs.append(args[0]), self.outputs.append(output)
        return output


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
        (lambda: small_model(Noise(IMAGE), "CnnPolicy", layer_norm=False), repeated_images, 3),
        (custom_model, repeated_images, 32),
        (lambda: small_model(Noise(MIXED), "MultiInputPolicy", layer_norm=False), lambda: mixed(th.rand(32, 3)), 3),
        (lambda: custom_model(space=MIXED), lambda: mixed(th.rand(2, 3).repeat(16, 1)), 32),
    ],
)
def test_known_extractors_compute_each_distinct_image_once_with_the_same_values_and_gradients(
    make_model, make_observations, n_computed
):
    model, observations, scale = make_model(), make_observations(), th.randn(32, 3)
    prepared = model.learner.fast_update().prepare(observations)
    with Watch() as watch:
        actual = predict(model.q_net, prepared).q_values()
    expected, weights = model.q_net(observations), list(model.q_net.parameters())
    assert len(watch.inputs[0]) == n_computed
    th.testing.assert_close(actual, expected)
    th.testing.assert_close(*(th.autograd.grad((values * scale).sum(), weights) for values in (actual, expected)))


def silent_batch_norm():
    layer = nn.BatchNorm2d(4, track_running_stats=False)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    "then", [lambda: nn.BatchNorm2d(4), silent_batch_norm, nn.Dropout, FunctionalDropout, RareNoise]
)
def test_repeats_are_kept_where_dropping_them_would_change_the_result(then):
    model = custom_model(then)
    with Watch() as watch:
        predict(model.q_net, model.learner.fast_update().prepare(repeated_images()))
    assert len(watch.inputs[-1]) == 32


def test_a_hook_on_a_known_extractor_sees_every_row():
    model, seen = small_model(Noise(IMAGE), "CnnPolicy"), []
    model.q_values(repeated_images().numpy())
    model.q_net.features_extractor.cnn[0].register_forward_hook(lambda _, __, output: seen.append(len(output)))
    model.q_values(repeated_images().numpy())
    assert seen == [32]


def test_batch_norm_sees_each_batch_once_and_nothing_else():
    model = custom_model(lambda: nn.BatchNorm2d(4)).learn(40)
    assert model.q_net.features_extractor.then.num_batches_tracked == model._n_updates == 6


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16"])
def test_precision_reaches_image_extractors_only(precision):
    model = small_model(Noise(MIXED), "MultiInputPolicy", precision=precision, learning_starts=100).learn(20)
    with Watch() as convolutions, Watch(F.linear) as products:
        model.train(1, 8)
    lowered = {"auto": has_native_bf16(model.device), "fp32": False, "bf16": True}[precision]
    assert convolutions.outputs[0].dtype == (th.bfloat16 if lowered else th.float32)
    assert convolutions.outputs[0].is_contiguous(memory_format=th.channels_last)
    assert (products.inputs[-1].dtype, products.outputs[-1].dtype) == (th.float32, th.float32)


def test_without_acceleration_every_image_is_computed_in_fp32_and_the_usual_layout():
    model = small_model(Noise(IMAGE), "CnnPolicy", precision="bf16", accelerate=False, learning_starts=100).learn(4)
    with Watch() as watch:
        model.train(1, 32)
    assert {(len(each), each.dtype, each.is_contiguous()) for each in watch.outputs} == {(32, th.float32, True)}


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
