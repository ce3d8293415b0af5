"""Files of another Python hold its bytecode, and running that would crash this one."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from sb3_dqnplus import DQNPlus
from tests.fixtures import own_code

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FILES = Path(own_code.__file__).with_name("python311")
Q_VALUES = json.loads((FILES / "q_values.json").read_text())
OBSERVATION = [0.1, 0.2, 0.3, 0.4]


@pytest.fixture
def in_the_same_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", own_code)


def load(name, **kwargs):
    model = DQNPlus.load(FILES / name, own_code.cartpole(), device="cpu", **kwargs)
    assert model.q_values(OBSERVATION) == pytest.approx(Q_VALUES[name], abs=1e-5)
    return model


@pytest.mark.usefixtures("in_the_same_script")
@pytest.mark.parametrize(
    ("name", "rate"),
    [("function", 0.005), ("closure", 0.005), ("sb3", 0.005), ("extractor", 1e-3), ("activation", 1e-3)],
)
def test_code_of_the_same_name_in_the_loading_script_is_used(name, rate):
    model = load(name).learn(40)
    assert model._n_updates > 6
    assert model.lr_schedule(0.5) == pytest.approx(rate)


@pytest.mark.parametrize("name", ["function", "closure", "lambda", "sb3"])
def test_a_missing_schedule_stops_only_learning_and_can_be_replaced(name):
    with pytest.raises(ValueError, match=r"bytecode of Python 3\.11.*custom_objects=\{'learning_rate'"):
        load(name).learn(40)
    assert load(name, custom_objects={"learning_rate": 0.02}).learn(40).lr_schedule(0.5) == 0.02


def test_a_missing_class_is_named_and_can_be_given():
    with pytest.raises(ValueError, match=r"`Squares`.*custom_objects=\{'policy_kwargs'"):
        load("extractor")
    load("extractor", custom_objects={"policy_kwargs": {"net_arch": [4], "features_extractor_class": own_code.Squares}})


@pytest.mark.usefixtures("in_the_same_script")
@pytest.mark.parametrize(
    ("name", "make_env", "observation"),
    [("checkpoint", own_code.cartpole, OBSERVATION), ("masked_checkpoint", own_code.masked_env, 1)],
)
def test_a_checkpoint_ends_where_its_unbroken_run_did(name, make_env, observation, tmp_path):
    shutil.copy(FILES / name / "checkpoint.zip", tmp_path)
    model = DQNPlus.resume(tmp_path, make_env(), device="cpu")
    assert model.q_values(observation) == pytest.approx(Q_VALUES[name], abs=1e-5)
