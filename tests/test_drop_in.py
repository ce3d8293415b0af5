"""What people do with SB3's DQN works with ours."""

import copy
import inspect
import json
import zipfile
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus import PLAIN_DQN, DQNPlus
from tests.toys import Counter, Rota, everything, flat, small_model, stop_at


def fill_by_hand(buffer, places):
    for place in places:
        observation = np.float32([[place]])
        buffer.add(observation, observation + 1, np.array([place % 2]), np.ones(1), np.zeros(1), [{}])


def test_shuffled_rows_are_joined_only_where_one_continues_another():
    buffer = small_model(Counter()).replay_buffer
    fill_by_hand(buffer, [5, 6, 7, 0, 9, 3, 4])
    assert flat(everything(buffer).next_observations) == [8, 8, 8, 1, 10, 5, 5]


def test_a_loop_of_train_and_on_step_learns_from_rows_added_by_hand():
    model = small_model(Counter(), gamma=0.5, tau=0.1, learning_rate=0.01)
    for _ in range(2):
        for action in (0, 1):
            model.replay_buffer.add(*np.zeros((2, 1, 1)), np.array([action]), np.ones(1), np.zeros(1), [{}])
    for _ in range(300):
        model.train(1, 8)
        model._on_step()
    assert model.q_values([0.0]) == pytest.approx([2, 2], abs=0.01)
    assert flat(model.q_net_target(th.zeros(1, 1))) == pytest.approx([2, 2], abs=0.01)


def test_rows_added_by_hand_count_towards_the_warm_up():
    model = small_model(Counter(), learning_starts=100)
    fill_by_hand(model.replay_buffer, range(96))
    assert model.learn(12)._n_updates == 2


def test_a_subclass_explores_in_predict():
    class AlwaysOne(DQNPlus):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            assert not deterministic
            return np.ones(len(observation), int), state

    assert (
        flat(everything(small_model(Counter(), algorithm=AlwaysOne).learn(40).replay_buffer).actions)[16:] == [1] * 24
    )


class BareVecEnv(VecEnv):
    """Like SuperSuit's, it skips `VecEnv`'s constructor and cannot be asked for attributes."""

    def __init__(self):
        self.inner = inner = make_vec_env(lambda: Counter(7), 2)
        self.num_envs, self.observation_space, self.action_space = 2, inner.observation_space, inner.action_space
        self.reset, self.seed, self.step_async, self.step_wait = (
            inner.reset,
            inner.seed,
            inner.step_async,
            inner.step_wait,
        )

    def has_attr(self, name):
        raise AttributeError("has_attr")


BareVecEnv.__abstractmethods__ = frozenset()


def test_a_vector_env_with_no_attributes_trains_and_resumes(tmp_path):
    small_model(BareVecEnv(), train_freq=4, checkpoint_dir=tmp_path).learn(80, stop_at(40))
    with pytest.warns(UserWarning, match="open episodes end"):
        assert DQNPlus.resume(tmp_path, BareVecEnv())._n_updates == 8


@pytest.mark.parametrize("kind", [Counter, Rota])
def test_the_env_is_left_as_it_was_found(kind, tmp_path):
    class Twice(kind):
        def step(self, action, is_inner=False):
            return super().step(action) if is_inner else self.step(action, is_inner=True)

    env = Twice(1000)
    names = set(vars(env)) | {"count", "_np_random", "_np_random_seed"}
    small_model(env, checkpoint_dir=tmp_path).learn(20)
    copy.copy(env).step(0)
    assert (env.count, set(vars(env))) == (20, names)


def test_another_librarys_priorities_and_weights_are_used():
    class Weighted(ReplayBuffer):
        def sample(self, batch_size, env=None):
            samples = super().sample(batch_size, env)._asdict()
            return SimpleNamespace(**samples, weights=np.full(batch_size, 0.25), leaf_nodes_indices=[3] * batch_size)

        def update_priorities(self, indices, td_errors, progress_remaining):
            self.told = indices, td_errors

    model = small_model(Counter(), replay_buffer_class=Weighted).learn(20)
    model.train(1, 8)
    indices, td_errors = model.replay_buffer.told
    assert indices == [3] * 8
    assert model.logger.name_to_value["train/loss"] == pytest.approx(0.25 * np.mean(td_errors**2))


def test_a_zip_of_sb3s_first_releases_loads_with_the_same_values(tmp_path):
    theirs = small_model(Counter(), algorithm=DQN).learn(40)
    theirs.save(tmp_path / "new")
    later = ("batch_norm_stats", "replay_buffer_class", "replay_buffer_kwargs", "n_steps", "_stats_window", "_n_calls")
    with zipfile.ZipFile(tmp_path / "new.zip") as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        data = {name: value for name, value in json.loads(new.read("data")).items() if not name.startswith(later)}
        old.writestr("data", json.dumps(data))
        for name in set(new.namelist()) - {"data", "system_info.txt"}:
            old.writestr(name, new.read(name))
    ours = DQNPlus.load(tmp_path / "old", Counter(), device="cpu")
    assert ours.q_values([2.0]) == pytest.approx(flat(theirs.q_net(th.tensor([[2.0]]))), abs=1e-6)
    assert ours.learn(40)._n_updates > theirs._n_updates


def test_a_zip_of_qr_dqn_is_told_the_way_out(tmp_path):
    small_model(Counter(), algorithm=QRDQN).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"QRDQN\.load"):
        DQNPlus.load(tmp_path / "model")


def test_sb3s_parameters_fit_only_without_dueling():
    theirs, dueling, plain = (
        small_model(Counter(), algorithm=DQN, seed=1),
        *(small_model(Counter(), **PLAIN_DQN | {"dueling": is_on}) for is_on in (True, False)),
    )
    before = dueling.q_values([2.0])
    with pytest.raises(ValueError, match="`PLAIN_DQN`"):
        dueling.set_parameters(theirs.get_parameters())
    np.testing.assert_array_equal(dueling.q_values([2.0]), before)
    plain.set_parameters(theirs.get_parameters())
    assert plain.q_values([2.0]) == pytest.approx(flat(theirs.q_net(th.tensor([[2.0]]))), abs=1e-6)


def test_an_actor_critics_net_arch_is_named():
    with pytest.raises(ValueError, match="DQN has one network"):
        small_model(Counter(), policy_kwargs={"net_arch": {"pi": [8], "vf": [8]}})


def test_the_docstring_explains_every_argument():
    assert [name for name in inspect.signature(DQNPlus).parameters if f":param {name}:" not in DQNPlus.__doc__] == []


def test_a_vector_env_may_keep_anything_in_its_envs_attribute():
    class Batched(VecEnv):
        def __init__(self):
            self.envs = gym.vector.SyncVectorEnv([Counter])
            super().__init__(1, self.envs.single_observation_space, self.envs.single_action_space)

        def reset(self):
            return self.envs.reset()[0]

        def step_async(self, actions):
            self.actions = actions

        def step_wait(self):
            return *self.envs.step(self.actions)[:3], [{}]

        def get_attr(self, name, indices=None):
            raise AttributeError(name)

        close = set_attr = env_method = env_is_wrapped = None

    with pytest.warns(UserWarning, match="render_mode"):
        envs = Batched()
    assert small_model(envs).learn(24)._n_updates == 2
