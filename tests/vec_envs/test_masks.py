import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_dqnplus import DQNPlus
from tests.toys import VECTOR, Counter, Noise, Rota, everything, small_model


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_masks_hold_throughout_and_are_stored_with_their_observations(vec_env_cls):
    envs = vec_env_cls([lambda: Rota(length=5), lambda: Monitor(Rota(length=2))])
    model = small_model(envs, exploration_final_eps=0.5, buffer_size=70).learn(120)
    batch = everything(model.replay_buffer)
    for observations, masks in [(batch.observations, batch.masks), (batch.next_observations, batch.next_masks)]:
        assert masks.tolist() == [Rota.masks_at(count).tolist() for count in observations[:, 0].tolist()]
    assert batch.next_observations.max() == 5
    envs.close()


@pytest.mark.parametrize("kwargs", [{"noisy": True}, {"head": "implicit", "munchausen": True}, {"prioritized": "rank"}])
def test_masks_hold_under_wrappers_and_other_switches(kwargs):
    envs = VecNormalize(VecFrameStack(make_vec_env(Rota, 3, env_kwargs={"start": -2}), 2))
    actions = everything(small_model(envs, **kwargs).learn(90).replay_buffer).actions
    assert set(actions.flatten().tolist()) == {-2, -1, 0, 1}


def test_sb3_contribs_wrapper_and_helpers_work():
    def make():
        return Monitor(ActionMasker(Counter(length=5), lambda env: [env.count % 2, 1 - env.count % 2]))

    callback = MaskableEvalCallback(Monitor(InvalidActionEnvDiscrete(6, 10, 5)), eval_freq=20, verbose=0)
    model = small_model(InvalidActionEnvDiscrete(6, 10, 5)).learn(40, callback)
    assert callback.best_mean_reward == evaluate_policy(model, Monitor(InvalidActionEnvDiscrete(6, 10, 5)))[0] == 10
    batch = everything(small_model(make()).learn(40).replay_buffer)
    assert (batch.actions == 1 - batch.observations % 2).all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_takes_masks_as_maskable_ppo_does(deterministic):
    model = small_model(Noise(VECTOR))
    model.exploration_rate = 0.5
    for action in range(3):
        assert model.predict([0.5], deterministic=deterministic, action_masks=np.eye(3)[action])[0] == action
    masks = np.eye(3, dtype=bool)[np.arange(30) % 3]
    for given in (masks, masks.ravel().tolist()):
        assert model.predict(np.zeros((30, 1)), None, None, deterministic, given)[0].tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize(
    ("masks", "message"), [([[1, 1, 1], [0, 0, 0]], "No action is legal for observation 1"), (np.ones((3, 2)), "shape")]
)
def test_bad_masks_are_named(masks, message):
    with pytest.raises(ValueError, match=message):
        small_model(Noise(VECTOR)).predict(np.zeros((2, 1)), action_masks=masks)


@pytest.mark.parametrize(("length", "message"), [(9, "for env 0. A state"), (3, "env 0 at its time limit")])
def test_a_live_state_without_a_legal_action_is_an_error(length, message):
    model = small_model(ActionMasker(Counter(length), lambda env: [env.count != 3] * 2))
    with pytest.raises(ValueError, match=f"No action is legal .*{message}"):
        model.learn(20)
    assert model.replay_buffer.size() == 2


def test_masking_can_be_turned_off_and_must_be_for_a_foreign_buffer():
    with pytest.raises(ValueError, match="ReplayBuffer cannot keep the env's action masks"):
        small_model(Rota(), replay_buffer_class=ReplayBuffer).learn(8)
    with pytest.raises(AssertionError, match="illegal"):
        small_model(Rota(), replay_buffer_class=ReplayBuffer, use_masking=False).learn(100)


def test_saved_masks_are_kept_and_rows_without_masks_allow_everything(tmp_path):
    small_model(Rota(), buffer_size=12).learn(12).save_replay_buffer(tmp_path / "buffer")
    env = Counter()
    env.action_space = spaces.Discrete(4)
    model = small_model(gym.Wrapper(env))
    model.load_replay_buffer(tmp_path / "buffer")
    assert everything(model.learn(4).replay_buffer).masks.sum(dim=1).tolist() == [4] * 4 + [2] * 8


def test_a_subclass_with_sb3s_predict_keeps_to_the_masks():
    class Passing(DQNPlus):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic)

    class Copying(DQNPlus):
        def predict(self, observation, **kwargs):
            return super().predict(np.array(observation), **kwargs)

    assert small_model(Rota(), algorithm=Passing).learn(60).num_timesteps == 60
    with pytest.raises(ValueError, match="chose an illegal action"):
        small_model(Rota(), algorithm=Copying).learn(60)


def test_a_model_that_learned_with_masks_refuses_to_guess_them(tmp_path):
    small_model(Rota()).learn(8).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"action_masks=env\.action_masks\(\).*use_masking = False"):
        DQNPlus.load(tmp_path / "model").predict([0.0])
    assert DQNPlus.load(tmp_path / "model", use_masking=False).predict([0.0])[0] in range(4)
