"""A model that learned under VecNormalize is never parted from its statistics."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus import DQNPlus
from tests.toys import Counter, assert_same_weights, small_model

RAW = np.float32([[0], [17], [40]])


def raw_env():
    return Counter(50, reward=100.0)


@pytest.fixture
def trained(tmp_path):
    model = small_model(VecNormalize(make_vec_env(raw_env))).learn(60)
    model.save(tmp_path / "model")
    return model, model.q_values(model.env.normalize_obs(RAW))


def test_with_a_raw_env_it_scales_by_itself_and_saves_the_statistics_again(trained, tmp_path):
    model, q_values = trained
    DQNPlus.load(tmp_path / "model", raw_env()).save(tmp_path / "again")
    model.set_env(raw_env())
    for each in (model, DQNPlus.load(tmp_path / "again", raw_env())):
        assert each.q_values(RAW) == pytest.approx(q_values, abs=1e-6)
        assert each.predict(RAW, deterministic=True)[0].tolist() == q_values.argmax(axis=1).tolist()


def test_it_learns_on_in_a_raw_env_as_in_one_with_its_statistics_frozen(trained, tmp_path):
    frozen = VecNormalize(make_vec_env(raw_env), training=False)
    raw, scaled = (DQNPlus.load(tmp_path / "model", env, device="cpu").learn(40) for env in (raw_env(), frozen))
    assert frozen.obs_rms.mean == trained[0].env.obs_rms.mean
    assert_same_weights(raw, scaled)


def test_without_an_env_it_takes_scaled_observations_and_notices_raw_ones(trained, tmp_path):
    model = DQNPlus.load(tmp_path / "model")
    assert model.q_values(trained[0].env.normalize_obs(RAW)) == pytest.approx(trained[1], abs=1e-6)
    with pytest.raises(ValueError, match="this observation is raw"):
        model.predict(RAW)


def test_set_env_gives_a_new_vec_normalize_the_models_statistics():
    model = small_model(VecNormalize(make_vec_env(Counter))).learn(40)
    model.set_env(normalizer := VecNormalize(make_vec_env(Counter)))
    assert normalizer.obs_rms.mean == pytest.approx(20, abs=0.01)
