"""A GPU must give what the CPU gives. Each test skips without one."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import DQN

from sb3_dqnplus import DQNPlus
from tests.test_contract import Case
from tests.toys import (
    HEADS,
    IMAGE,
    MIXED,
    VECTOR,
    Counter,
    Lamp,
    Noise,
    assert_same_weights,
    logged_episode,
    small_model,
    stop_at,
)

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore:Returns reach beyond"),
]
NETWORKS = [
    ("MlpPolicy", VECTOR, {}),
    ("MlpPolicy", spaces.MultiDiscrete([2, 3]), {"head": "quantile", "munchausen": True, "double_q": False}),
    ("CnnPolicy", IMAGE, {"loss": "huber", "max_grad_norm": 0.01}),
    ("StripCnnPolicy", IMAGE, {"head": "categorical"}),
    ("ImpalaPolicy", IMAGE, {"head": "categorical", "layer_norm": True}),
    ("MultiInputPolicy", MIXED, {"munchausen": True}),
]


@pytest.fixture
def without_tf32():
    with th.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_same_updates(first, second, space, **tolerances):
    first.learn(40)
    for number in range(3):
        for weight in first.policy.parameters():
            weight.data += 0.02 * th.randn_like(weight)
        second.policy.load_state_dict(first.policy.state_dict())
        batch, observation, results = first.replay_buffer.sample(8), space.sample(), []
        for model in (first, second):
            model.set_random_seed(number)
            columns = {name: column.to(model.device) for name, column in batch.columns().items()}
            update = model.learner.step(batch.with_columns(columns))
            gradients = [weight.grad.cpu() for weight in model.q_net.parameters()]
            results.append((update, gradients, model.q_values(observation)))
        th.testing.assert_close(*results, **tolerances)


@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize(("policy", "space", "kwargs"), NETWORKS)
def test_updates_and_q_values_are_the_cpus(policy, space, kwargs, accelerate):
    env, kwargs = ActionMasker(Noise(space), lambda _: [1, 0, 1]), kwargs | {"precision": "fp32", "learning_rate": 0}
    gpu = small_model(env, policy, device="cuda", accelerate=accelerate, **kwargs)
    assert_same_updates(gpu, small_model(env, policy, accelerate=False, **kwargs), space, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize(
    "cell",
    [
        ("", "joint", "quantile", "Mlp"),
        ("", "branches", "categorical", "MultiInput"),
        ("Lstm", "one", "scalar", "Cnn"),
        ("Lstm", "bits", "quantile", "Mlp"),
    ],
    ids=str,
)
def test_many_part_actions_and_memory_give_the_cpus_updates(cell):
    case = Case(*cell, noisy=False, use_masking=True, precision="fp32", learning_rate=0)
    gpu, cpu = case.model(device="cuda"), case.model(accelerate=False)
    assert_same_updates(gpu, cpu, case.spaces[0], rtol=1e-3, atol=1e-4)
    for on_gpu, on_cpu in zip(case.played(gpu), case.played(cpu), strict=True):
        np.testing.assert_allclose(on_gpu[2], on_cpu[2], rtol=1e-3, atol=1e-4)


def test_noise_differs_from_one_prediction_to_the_next():
    model = small_model(Noise(VECTOR), device="cuda", noisy=True, noisy_std=2)
    assert {int(model.predict([0.0])[0]) for _ in range(100)} == {0, 1, 2}


def test_predict_takes_batches_of_any_size_under_the_users_own_modes():
    model, images = small_model(Noise(IMAGE), "CnnPolicy", device="cuda"), np.stack([IMAGE.sample() for _ in range(70)])
    expected = model.q_net(th.tensor(images, device="cuda")).detach().cpu()
    with th.autocast("cuda"), th.inference_mode():
        model.q_values(images[:3])
    for size in (3, 1, 4, 33, 70):
        np.testing.assert_allclose(model.q_values(images[:size]), expected[:size], atol=1e-4)


@pytest.mark.parametrize("head", HEADS)
def test_a_cnn_learns(head):
    pace = {"learning_rate": 1e-3, "batch_size": 32, "train_freq": 1, "exploration_final_eps": 1}
    model = small_model(Lamp(), "CnnPolicy", device="cuda", head=head, support=(-1, 2), **pace).learn(600)
    np.testing.assert_allclose(model.q_values(Lamp.IMAGES), np.eye(2), atol=0.15)


@pytest.mark.parametrize("kwargs", [{}, {"head": "implicit", "noisy": True}])
def test_an_mlp_resumes_bit_for_bit(kwargs, tmp_path):
    small_model(Counter(7), device="cuda", checkpoint_dir=tmp_path, **kwargs).learn(100, stop_at(50))
    resumed = DQNPlus.resume(tmp_path, Counter(7), device="cuda")
    assert_same_weights(resumed, small_model(Counter(7), device="cuda", **kwargs).learn(100))


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_files_move_between_devices(first, then, tmp_path):
    model = small_model(Noise(IMAGE), "CnnPolicy", device=first, checkpoint_dir=tmp_path).learn(80, stop_at(40))
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    loaded, observation = DQNPlus.load(tmp_path / "model", Noise(IMAGE), device=then), IMAGE.sample()
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.q_values(observation) == pytest.approx(model.q_values(observation), abs=1e-3)
    for each in (loaded.learn(40, reset_num_timesteps=False), DQNPlus.resume(tmp_path, Noise(IMAGE), device=then)):
        assert (each.policy.device.type, each._n_updates) == (then, 16)


def test_a_model_of_sb3s_dqn_trains_on(tmp_path):
    small_model(Counter(), algorithm=DQN, device="cuda").learn(40).save(tmp_path / "model")
    assert DQNPlus.load(tmp_path / "model", Counter(), device="cuda").learn(40)._n_updates > 6


def test_actors_act_on_the_cpu_for_a_learner_on_the_gpu():
    model = small_model(Lamp, "CnnPolicy", device="cuda", n_actors=2, exploration_final_eps=0, train_freq=1).learn(600)
    assert (model.policy.device.type, model.replay_buffer.rewards[-50:].mean()) == ("cuda", 1)


def test_logs_and_demonstrations_teach_a_cnn():
    episodes = [logged_episode(env := Lamp(), seed, lambda: env.side) for seed in range(20)]
    model = small_model(Lamp(), "CnnPolicy", device="cuda").add_episodes(episodes, demonstrations=True)
    assert model.learn_offline(60).learn(60).predict(Lamp.IMAGES, deterministic=True)[0].tolist() == [0, 1]


def test_auto_picks_the_faster_device():
    assert small_model(Counter(), device="auto").learn(40).device.type == "cpu"
    assert small_model(Counter(), device="auto", accelerate=False).device.type == "cuda"
    assert small_model(Noise(IMAGE), "CnnPolicy", device="auto").device.type == "cuda"
