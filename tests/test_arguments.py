import re

import pytest

from sb3_dqnplus import DQNPlus
from tests.toys import Counter, small_model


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
        ("tau", 0),
        ("gamma", 1.5),
        ("learning_rate", -1),
        ("per_alpha", float("nan")),
        ("per_beta", None),
        ("prioritized", "proportionnal"),
        ("loss", "l1"),
        ("precision", "fp16"),
        ("dueling", "maybe"),
        ("reward_clip", -1),
        ("train_freq", (4, "steps")),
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
    with pytest.raises(ValueError, match="Discrete action space, not Box"):
        DQNPlus("MlpPolicy", "Pendulum-v1")


def test_a_misspelt_override_to_load_is_caught(tmp_path):
    small_model(Counter()).save(tmp_path / "model")
    with pytest.raises(ValueError, match="n_step'"):
        DQNPlus.load(tmp_path / "model", n_step=5)
