import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqnplus import DQNPlus, ReplayBufferPlus
from tests.toys import Counter, everything, flat, small_model

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


def test_hindsight_replay_learns_with_double_dueling_and_polyak(tmp_path):
    env = BitFlippingEnv(n_bits=4, max_steps=4)
    model = small_model(
        env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, learning_rate=3e-3, gamma=0.8, batch_size=64,
        train_freq=2, buffer_size=3000,
    ).learn(3000)  # fmt: skip
    assert (model.double_q, model.dueling, model.tau, model.n_steps, model.prioritized) == (True, True, 0.005, 1, False)
    assert np.mean(evaluate_policy(model, model.env, 50, return_episode_rewards=True)[0]) > -1.6  # Random play: -3.4
    model.save(tmp_path / "model")
    assert isinstance(DQNPlus.load(tmp_path / "model", env).learn(40).replay_buffer, HerReplayBuffer)


@pytest.mark.parametrize("feature", [{"n_steps": 3}, {"prioritized": True}, {"reward_clip": 1.0}])
def test_asking_a_buffer_for_what_it_cannot_give_is_an_error(feature):
    with pytest.raises(ValueError, match=f"ReplayBuffer cannot give `{next(iter(feature))}="):
        small_model(Counter(), replay_buffer_class=ReplayBuffer, **feature)


@pytest.mark.parametrize("kwargs", [{"n_steps": 2}, {"replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.5}}])
def test_sb3s_n_step_buffer_gives_n_steps_and_is_cut_at_a_reset(kwargs):
    model = small_model(Counter(), replay_buffer_class=NStepReplayBuffer, gamma=0.5, **kwargs).learn(4).learn(4)
    assert flat(everything(model.replay_buffer).rewards) == [1.5, 1.5, 1.5, 1] * 2


class TaggedBuffer(ReplayBufferPlus):
    def __init__(self, *args, tag, **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag


def test_a_subclass_of_our_buffer_gives_everything():
    buffer = (
        small_model(
            Counter(), replay_buffer_class=TaggedBuffer, replay_buffer_kwargs={"tag": 7}, n_steps=5, prioritized=True
        )
        .learn(40)
        .replay_buffer
    )
    assert (buffer.tag, buffer.n_steps, buffer.prioritized) == (7, 5, True)


def test_a_setting_hidden_in_the_buffers_arguments_is_refused():
    with pytest.raises(ValueError, match=r"Pass `gamma=0\.5` to DQNPlus itself"):
        small_model(Counter(), replay_buffer_kwargs={"gamma": 0.5})
