"""Files saved by a release must open in every later one. Add fixtures for a new format; never replace these."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus import DQNPlus
from tests.toys import OLD_DEFAULTS, VECTOR, Counter, Panel, Rota, everything, flat

FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_env():
    space = spaces.Dict(count=VECTOR, picture=spaces.Box(0, 255, (16, 16), np.uint8))
    return gym.wrappers.TransformObservation(
        Counter(), lambda count: {"count": count, "picture": np.full((16, 16), count[0], np.uint8)}, space
    )


def test_format_1_opens_whole_and_trains_on():
    model = DQNPlus.load(FIXTURES / "model_v1", make_env(), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v1.pkl")
    assert model.q_values(make_env().reset()[0]) == pytest.approx([-0.6638491153717041, -0.19681337475776672], abs=1e-6)
    assert (model.num_timesteps, model.gamma, model.tau, model.n_steps) == (100, 0.5, 0.005, 3)
    batch, counts = everything(model.replay_buffer), [*range(70, 100), *range(30, 70)]
    assert flat(batch.observations["count"]) == flat(batch.observations["picture"][:, 9, 9]) == counts
    assert flat(batch.rewards)[26:31] == [1.75, 1.75, 1.5, 1, 1.75]
    assert set(model.replay_buffer.sample(32).indices) == {7}
    assert model.learn(20, reset_num_timesteps=False)._n_updates == 25


def test_format_2_opens_with_its_head_masks_and_ranks():
    model = DQNPlus.load(FIXTURES / "model_v2", Rota(), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v2.pkl")
    assert model.q_values([2.0]) == pytest.approx([-0.1756656, -0.6323706, -0.1129385, -0.0624775], abs=1e-5)
    assert (model.head, model.support, model.noisy, model.layer_norm) == ("categorical", (-2, 2), True, True)
    batch, counts = everything(model.replay_buffer), [step % 7 for step in (*range(30, 40), *range(10, 30))]
    assert flat(batch.observations) == counts
    assert batch.masks.tolist() == [Rota.masks_at(count).tolist() for count in counts]
    assert model.replay_buffer.sampler.state_dict()["priorities"][26] == pytest.approx(1.9748509)
    assert model.learn(20, reset_num_timesteps=False)._n_updates == 11


@pytest.mark.filterwarnings("error:.*open episodes")
def test_checkpoint_format_1_resumes_in_mid_episode(tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v1.zip", tmp_path / "checkpoint.zip")
    assert DQNPlus.load(tmp_path / "checkpoint").q_values([0.5]) == pytest.approx([-0.7923239, -0.2004663], abs=1e-5)
    model = DQNPlus.resume(tmp_path, VecNormalize(make_vec_env(Counter, 2)), device="cpu")
    assert (model.num_timesteps, model._n_updates) == (80, 8)
    assert flat(everything(model.replay_buffer).observations)[::2] == list(range(40))
    assert model.get_vec_normalize_env().obs_rms.mean == pytest.approx(20, abs=0.01)


def test_format_3_opens_with_its_exploration_and_priorities():
    model = DQNPlus.load(FIXTURES / "model_v3", VecNormalize(make_vec_env(Rota, 2)), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v3.pkl")
    assert model.q_values([0.5]) == pytest.approx([0.2873082, -0.1896672, 0.0819618, 0.1174], abs=1e-5)
    assert (model.actor.exploration.temperature, model.exploration_rate) == pytest.approx((0.5, 0.335))
    assert flat(everything(model.replay_buffer).observations)[::2] == [
        step % 7 for step in (*range(15, 21), *range(6, 15))
    ]
    assert model.replay_buffer.sampler.state_dict()["priorities"][20] == pytest.approx(2.6591876)
    assert model.learn(38, reset_num_timesteps=False)._n_updates == 8


@pytest.mark.filterwarnings("error:.*open episodes")
def test_checkpoint_format_2_ends_where_its_unbroken_run_did(tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v2.zip", tmp_path / "checkpoint.zip")
    model = DQNPlus.resume(tmp_path, VecNormalize(make_vec_env(Rota, 2)), device="cpu")
    assert model.q_values([0.5]) == pytest.approx([0.2906609, -0.1812519, 0.0925889, 0.130893], abs=1e-5)


def test_format_4_opens_with_its_optimizer_statistics_and_masks():
    model = DQNPlus.load(FIXTURES / "model_v4", make_vec_env(Rota, 2), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v4.pkl")
    assert model.q_values([3.0]) == pytest.approx([0.519468, 0.141265, -0.045611, 0.522038], abs=1e-5)
    assert type(model.policy.optimizer).__name__ == "RMSprop"
    batch = everything(model.replay_buffer)
    assert flat(batch.observations)[::2] == [step % 7 for step in range(21)]
    assert batch.masks.tolist() == [Rota.masks_at(count).tolist() for count in flat(batch.observations)]
    with pytest.raises(ValueError, match="learned with action masks"):
        model.predict([3.0])


@pytest.mark.filterwarnings("error:.*open episodes")
def test_checkpoint_format_3_ends_where_its_unbroken_run_did_with_its_evaluations(tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v3.zip", tmp_path / "checkpoint.zip")
    evaluation = EvalCallback(VecNormalize(make_vec_env(Rota)), eval_freq=10, verbose=0)
    model = DQNPlus.resume(tmp_path, VecNormalize(make_vec_env(Rota, 2)), evaluation, device="cpu")
    assert model.q_values([0.5]) == pytest.approx([0.60066, 0.313548, -0.303958, 0.547653], abs=1e-5)
    assert evaluation.evaluations_timesteps == [20, 40, 60, 80]


@pytest.mark.filterwarnings("error:.*open episodes")
def test_a_script_resumes_by_itself_from_checkpoint_format_1(tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v1.zip", tmp_path / "checkpoint.zip")
    saved = DQNPlus.load(tmp_path / "checkpoint")
    settings = {name: getattr(saved, name) for name in ("seed", "buffer_size", "policy_kwargs", "learning_starts")}
    envs = VecNormalize(make_vec_env(Counter, 2))
    model = DQNPlus("MlpPolicy", envs, checkpoint_dir=tmp_path, auto_resume=True, **OLD_DEFAULTS | settings).learn(80)
    assert flat(everything(model.replay_buffer).observations)[::2] == list(range(40))
    assert model._num_timesteps_at_start == saved.num_timesteps


def test_format_5_opens_with_its_scales_support_and_cuts():
    model = DQNPlus.load(FIXTURES / "model_v5", make_vec_env(Rota, 2), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v5.pkl")
    assert model.q_values([3.0]) == pytest.approx([12.599463, 4.48491, 10.318277, 14.772377], abs=1e-4)
    assert (model.q_net.head.high, model.q_net.value_scale.unit.item()) == pytest.approx((67.3729, 4.1172), abs=1e-4)
    assert np.flatnonzero(model.replay_buffer.off_policy).tolist() == [8, 23]
    assert model.learn(20, reset_num_timesteps=False)._n_updates == 12


def test_format_6_opens_with_its_branches_layout_and_stored_states():
    own = (
        spaces.Tuple([spaces.Discrete(4, start=20), spaces.Box(-1, 1, ())]),
        spaces.MultiDiscrete([2, 3], start=[1, -1]),
    )
    model = DQNPlus.load(FIXTURES / "model_v6", device="cpu")
    state = model.predict((21, 0.5), action_masks=[1] * 5)[1]
    assert model.q_values((21, 0.5), state) == pytest.approx([-1.7634, -1.48375, 0.64182, -1.0907, -0.43978], abs=1e-4)
    model = DQNPlus.load(FIXTURES / "model_v6", make_vec_env(lambda: Panel(*own), 2), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v6.pkl")
    sequences = model.replay_buffer.state_dict()["sequences"]
    assert sequences["places"][:8].tolist() == [3, 6, 4, 7, 5, 8, 0, 0]
    assert (len(sequences["states"]), sequences["states"][18][0]) == pytest.approx((11, -0.2418552))
    assert everything(model.replay_buffer).actions[:4].tolist() == [[1, 1], [2, 1], [2, 1], [1, -1]]
    assert model.learn(32, reset_num_timesteps=False)._n_updates == 4


def test_format_7_opens_with_its_recalled_action_and_its_reward_layer():
    model = DQNPlus.load(FIXTURES / "model_v7", Counter(7), device="cpu")
    state = model.predict([0.0], deterministic=True)[1]
    assert model.q_values([1.0], state) == pytest.approx([-0.088187, -0.621193], abs=1e-5)
    assert flat(model.q_net.reward_layer.bias) == pytest.approx([-0.220312, 0.400987], abs=1e-5)


def test_buffer_format_7_opens_with_its_demonstrations_and_best_episodes():
    model = DQNPlus("MlpPolicy", Counter(3), device="cpu")
    model.load_replay_buffer(FIXTURES / "buffer_v7.pkl")
    assert flat(everything(model.replay_buffer).imitation) == [1, 1, 1, 0, 0, 0, 1, 1, 1, 0]
    assert model.replay_buffer.logged.demonstrations.tolist() == [True] * 3


@pytest.mark.filterwarnings("ignore:The envs were those of actors")
def test_checkpoint_format_4_gives_new_actors_what_was_asked_of_the_old(tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v4.zip", tmp_path / "checkpoint.zip")
    assert flat(everything(DQNPlus.resume(tmp_path, Counter, device="cpu").replay_buffer).rewards) == [3] * 60


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_older_model_gets_none_of_the_newer_defaults(version):
    model = DQNPlus.load(FIXTURES / f"model_v{version}", device="cpu")
    assert not any(
        [model.auto_scale, model.cut_returns, model.lr_cooldown, model.replay_ratio, model.explore_until_reward]
    )
    assert model.exploration != "ez_greedy"
