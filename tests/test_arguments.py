import re

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_dqnplus import DQNPlus
from tests.toys import IMAGE, VECTOR, Counter, Noise, small_model


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("buffer_size", 1e5, 100_000),
        ("learning_starts", "1e3", 1000),
        ("learning_rate", "1e-4", 1e-4),
        ("per_eps", "1e-6", 1e-6),
        ("dueling", "off", False),
        ("double_q", 0, False),
        ("prioritized", "False", False),
        ("prioritized", " Rank", "rank"),
        ("loss", "MSE", "mse"),
        ("reward_clip", True, 1.0),
        ("reward_clip", False, None),
        ("head", "Quantile", "quantile"),
        ("n_atoms", "2e1", 20),
        ("support", ["-1e2", 5], (-100.0, 5.0)),
        ("support", "(-3, 3)", (-3.0, 3.0)),
        ("noisy", "on", True),
        ("munchausen_temperature", "3e-2", 0.03),
        ("random_shift", "off", 0),
        ("checkpoint_dir", "None", None),
        ("exploration", "Boltzmann ", "boltzmann"),
        ("exploration_steps", "1e4", 10_000),
        ("accelerate", "off", False),
        ("accelerate", "tape, fused_adam", ("tape", "fused_adam")),
        ("seed", 1e3, 1000),
    ],
)
def test_values_work_as_people_type_them(name, typed, meant):
    value = getattr(small_model(Counter(), **{name: typed}).learn(20), name)
    assert (value, type(value)) == (meant, type(meant))


def test_a_list_works_for_a_tuple():
    assert small_model(Counter(length=5), train_freq=[2.0, "Episode"]).learn(1).num_timesteps == 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_steps", 0),
        ("n_steps", 2.5),
        ("batch_size", True),
        ("tau", -0.1),
        ("gamma", 1.5),
        ("learning_rate", -1),
        ("per_alpha", float("nan")),
        ("gamma", None),
        ("prioritized", "proportionnal"),
        ("loss", "l1"),
        ("precision", "fp16"),
        ("dueling", "maybe"),
        ("reward_clip", -1),
        ("train_freq", (4, "steps")),
        ("head", "c51"),
        ("n_atoms", 0),
        ("support", (10, -10)),
        ("support", 10),
        ("noisy_std", 0),
        ("munchausen_alpha", 1.1),
        ("munchausen_temperature", 0),
        ("munchausen_clip", 1),
        ("random_shift", -1),
        ("checkpoint_interval", 0),
        ("checkpoint_dir", 5),
        ("exploration", "softmax"),
        ("exploration_steps", 0),
        ("exploration_schedule", 0.1),
        ("extra_loss", "l2"),
        ("accelerate", "tapes"),
        ("seed", -1),
        ("stats_window_size", "many"),
    ],
)
def test_a_wrong_value_is_named_at_construction_and_at_load(name, value, tmp_path):
    message = f"`{name}` must be .+, not {re.escape(repr(value))}"
    with pytest.raises(ValueError, match=message):
        small_model(Counter(), **{name: value})
    small_model(Counter()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        DQNPlus.load(tmp_path / "model", **{name: value})


def test_continuous_actions_are_refused():
    with pytest.raises(ValueError, match=r"MultiBinary action space, not Box.*DiscretizeAction"):
        DQNPlus("MlpPolicy", "Pendulum-v1")


def test_a_misspelt_override_to_load_is_caught(tmp_path):
    small_model(Counter()).save(tmp_path / "model")
    with pytest.raises(ValueError, match="n_step'"):
        DQNPlus.load(tmp_path / "model", n_step=5)


TINY_IMAGE = spaces.Box(0, 255, (1, 35, 80), np.uint8)


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (
            TINY_IMAGE,
            {"policy_kwargs": {"features_extractor_class": NatureCNN}},
            r"at least 36 pixels a side, not of shape \(1, 35, 80\)",
        ),
        (spaces.Dict(name=spaces.Text(5)), {}, "'name' of the observation is a Text.*FilterObservation"),
        (spaces.Dict(type=VECTOR), {}, "Rename the observation's key 'type'"),
        (VECTOR, {"policy_kwargs": {"lstm_hidden_size": 8}}, "has no LSTM"),
        (VECTOR, {"sequence_length": 8}, "needs a policy with memory"),
        (VECTOR, {"policy": "MlpLstmPolicy", "replay_buffer_class": ReplayBuffer}, "cannot give the sequences"),
        (VECTOR, {"policy": "CnnPolicy"}, "needs uint8 images"),
        (VECTOR, {"policy": "ImpalaPolicy"}, "needs images"),
        (
            IMAGE,
            {"policy": "StripCnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"n_patterns": 0}}},
            "n_patterns",
        ),
        (VECTOR, {"buffer_size": 1e15}, "`buffer_size` must be at most .*, not 1,000,000,000,000,000"),
        (spaces.Box(0, 1, (4, 840, 840)), {"buffer_size": 1e6}, "22,579,219 bytes"),
        (VECTOR, {"random_shift": True}, "holds no image"),
        (VECTOR, {"head": "categorical", "gamma": 1, "auto_scale": False}, "needs `support`"),
        (VECTOR, {"head": "categorical", "n_atoms": 1}, "`n_atoms` must be .* at least 2"),
        (VECTOR, {"checkpoint_interval": 100}, "needs a `checkpoint_dir`"),
        (VECTOR, {"checkpoint_dir": __file__}, "`checkpoint_dir` must be a folder"),
        (VECTOR, {"policy_kwargs": {"noisy": True}}, "Pass `noisy` to DQNPlus itself"),
    ],
)
def test_arguments_that_do_not_fit_together_are_named(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        small_model(Noise(space), **kwargs)


@pytest.mark.parametrize("prioritized", [False, True, "rank", "greedy"])
@pytest.mark.parametrize(("length", "buffer_size"), [(1, 50), (1000, 10), (5, 1), (5, 2)])
def test_episodes_and_buffers_of_any_length_work(length, buffer_size, prioritized):
    model = small_model(Counter(length), buffer_size=buffer_size, prioritized=prioritized, gamma=0.5, train_freq=1)
    batch = model.learn(60).replay_buffer.sample(8)
    assert model._n_updates == 44
    assert (batch.discounts == 0.5 ** (batch.next_observations - batch.observations)).all()
    assert (batch.rewards == 2 - 2 * batch.discounts).all()
