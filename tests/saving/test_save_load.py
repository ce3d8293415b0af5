import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqnplus import DQNPlus, ReplayBufferPlus
from tests.toys import IMAGE, MIXED, VECTOR, Counter, Noise, everything, flat, frequencies, run_python, small_model

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
SETTINGS = {"double_q": False, "n_steps": 2, "prioritized": "rank", "loss": "huber", "reward_clip": 2.0, "tau": 0.1}


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.parametrize(
    ("policy", "space"), [("MlpPolicy", VECTOR), ("CnnPolicy", IMAGE), ("MultiInputPolicy", MIXED)]
)
def test_a_loaded_model_has_the_same_settings_and_learns_the_same(policy, space, dueling, tmp_path):
    model = small_model(Noise(space), policy, dueling=dueling, **SETTINGS).learn(40)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQNPlus.load(tmp_path / "model", Noise(space), device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.set_logger(model.logger)
    assert all(getattr(small_model(Counter()), name) != value for name, value in SETTINGS.items())
    assert {name: getattr(loaded, name) for name in SETTINGS} == SETTINGS
    observation = space.sample()
    np.testing.assert_array_equal(loaded.q_values(observation), model.q_values(observation))
    model.train(3, 8), loaded.train(3, 8)
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "override", "expected"),
    [
        ({}, {"target_update_interval": 1000}, (1, 1000)),
        ({}, {"tau": 0.005, "target_update_interval": 10}, (0.005, 10)),
        ({"target_update_interval": 1000}, {}, (1, 1000)),
        ({"tau": 0.1}, {"target_update_interval": 10}, (0.1, 10)),
    ],
)
def test_overrides_to_load_mean_what_they_would_to_the_constructor(saved, override, expected, tmp_path):
    small_model(Counter(), **saved).save(tmp_path / "model")
    model = DQNPlus.load(tmp_path / "model", **override)
    assert (model.tau, model.target_update_interval) == expected


def test_a_loaded_buffer_uses_the_models_gamma_and_ends_its_open_episode(tmp_path):
    model = small_model(Counter(), gamma=0.5, n_steps=3).learn(8)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    model = DQNPlus.load(tmp_path / "model", Counter(), gamma=0.9)
    model.load_replay_buffer(tmp_path / "buffer")
    assert flat(everything(model.replay_buffer).discounts)[0] == pytest.approx(0.729)
    model.learn(4, reset_num_timesteps=False)
    assert flat(everything(model.replay_buffer).discounts)[5:9] == pytest.approx([0.729, 0.81, 0.9, 0.729])


def test_priorities_survive_into_a_new_process(tmp_path):
    model = small_model(Counter(), per_alpha=1, per_eps=0).learn(4)
    model.replay_buffer.update_priorities(np.arange(4), [1, 2, 5, 2])
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    script = (
        "import numpy, sb3_dqnplus; model = sb3_dqnplus.DQNPlus.load('model'); model.load_replay_buffer('buffer');"
        "print(numpy.bincount(model.replay_buffer.sample(100).indices))"
    )
    assert run_python("-c", script, cwd=tmp_path).strip() == "[10 20 50 20]"


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"n_steps": 2},
        {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ],
)
def test_sb3s_buffers_are_converted(kwargs, tmp_path):
    small_model(Counter(), algorithm=DQN, buffer_size=6, **kwargs).learn(8).save_replay_buffer(tmp_path / "buffer")
    model = small_model(Counter(), per_alpha=1, n_steps=3)
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.replay_buffer
    assert isinstance(buffer, ReplayBufferPlus)
    batch = everything(buffer)
    assert flat(batch.observations) == [2, 3, 4, 5, 6, 7][-buffer.size() :]
    assert flat(batch.next_observations) == [5, 6, 7, 8, 8, 8][-buffer.size() :]
    buffer.update_priorities([0], [100])
    assert frequencies(buffer)[0] > 0.9


@pytest.mark.parametrize(
    ("env", "cause"), [(make_vec_env(Counter, 2), "n_envs=2"), (Noise(IMAGE), "observation_space")]
)
def test_a_buffer_that_does_not_fit_is_refused_and_the_old_one_kept(env, cause, tmp_path):
    small_model(env).save_replay_buffer(tmp_path / "buffer")
    model = small_model(Counter()).learn(8)
    with pytest.raises(ValueError, match=cause):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 8


def test_a_model_saved_by_sb3s_dqn_gives_the_same_values_and_trains_on(tmp_path):
    theirs = small_model(Counter(), algorithm=DQN, device="cpu").learn(40)
    theirs.save(tmp_path / "model")
    ours = DQNPlus.load(tmp_path / "model", Counter(), device="cpu")
    assert ours.q_values([2.0]) == pytest.approx(theirs.q_net(th.tensor([[2.0]]))[0].tolist(), abs=1e-6)
    assert ours.learn(40)._n_updates == 14
    assert (ours.loss, ours.n_steps) == ("huber", 1)
    assert DQNPlus.load(tmp_path / "model", loss="mse").loss == "mse"
