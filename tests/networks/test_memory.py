import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqnplus import DQNPlus, MlpLstmPolicy, QNetworkPlus
from tests.toys import VECTOR, Counter, Noise, flat, small_model

SHORT = {"sequence_length": 4, "burn_in": 2, "batch_size": 16}


class Cue(gym.Env):
    """Shows -1 or 1, and then only zeros. The last action is paid 1 if it names that cue."""

    observation_space, action_space = VECTOR, spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.count += 1
        is_over = self.count == self.length
        return np.zeros(1, np.float32), float(is_over and action == self.cue), is_over, False, {}


def values_along(model, observations):
    values, state = [], None
    for observation in observations:
        values.append(model.q_values(observation, state))
        state = model.predict(observation, state)[1]
    return np.array(values)


@pytest.mark.parametrize(
    ("length", "n_steps", "kwargs"),
    [
        (8, 1600, {"sequence_length": 8, "burn_in": 0, "batch_size": 128, "learning_rate": 0.01, "lr_cooldown": 1}),
        pytest.param(20, 20_000, {}, marks=pytest.mark.slow),
    ],
)
def test_values_are_right_for_a_cue_seen_many_steps_earlier(length, n_steps, kwargs):
    kwargs = kwargs and kwargs | {"replay_ratio": 0.25, "policy_kwargs": {"lstm_hidden_size": 16}, "hidden_size": 32}
    model = DQNPlus("MlpLstmPolicy", Cue(length), seed=0, **kwargs).learn(n_steps)
    for cue in (0, 1):
        expected = 0.99 ** np.arange(length)[::-1, None] * np.ones(2)
        expected[-1, 1 - cue] = 0
        np.testing.assert_allclose(values_along(model, [[2.0 * cue - 1]] + [[0.0]] * (length - 1)), expected, atol=0.1)
    for player in (model, model.policy):
        assert evaluate_policy(player, make_vec_env(lambda: Cue(length), 3), 9) == (1, 0)


@pytest.mark.parametrize("n_lstm_layers", [1, 2])
def test_the_learner_sees_the_values_that_the_actor_saw(n_lstm_layers):
    """With the weights held still, stored states are exact, in the warm-up and across episodes and calls too."""
    seen, learned = [], []
    model = small_model(
        make_vec_env(lambda: Noise(VECTOR), 3),
        "MlpLstmPolicy",
        policy_kwargs={"n_lstm_layers": n_lstm_layers},
        extra_loss=lambda _, batch, q_values: learned.append((batch.indices, q_values.detach())) or 0,
        **SHORT | {"learning_rate": 0, "auto_scale": False},
    )

    def note(*_):
        seen.extend(model.q_values(model._last_obs, model._state, model._last_episode_starts))
        return True

    model.learn(120, note).learn(120, note)
    assert len(model.replay_buffer.state_dict()["sequences"]["states"]) > 10
    for slots, q_values in learned:
        np.testing.assert_allclose(q_values, np.array(seen)[slots], atol=1e-5)


def test_predict_takes_and_returns_the_state_as_recurrent_ppo_does():
    model = small_model(Counter(), "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 5, "n_lstm_layers": 2})
    observations = np.float32([[1], [1], [1]])
    _, first = model.predict(observations)
    assert [part.shape for part in first] == [(2, 3, 5), (2, 3, 5), (1, 3, 2)]
    _, second = model.predict(observations, first, np.array([False, True, False]))
    assert np.isclose(first[:2], second[:2]).all(axis=(0, 1, 3)).tolist() == [False, True, False]
    arguments = observations, first, [False, True, False], True
    th.testing.assert_close(model.policy.predict(*arguments), model.predict(*arguments))
    with pytest.raises(ValueError, match=r"arrays of shapes \[\(2, 1, 5\), .*, not \[\(2, 3, 5\), "):
        model.predict([1.0], first)


def test_a_sequences_priority_is_mostly_that_of_its_largest_error():
    model = small_model(Noise(VECTOR), "MlpLstmPolicy", learning_rate=0, auto_scale=False, **SHORT).learn(60)
    batch = model.replay_buffer.sample(16)._replace(dones=th.ones(16, 1), rewards=th.arange(16.0)[:, None] * 1000)
    assert model.learner.step(batch).priorities == pytest.approx([11_400, 12_400, 13_400, 14_400] * 4, abs=5)


def test_a_users_forward_and_predict_need_know_nothing_of_the_state():
    class Raised(QNetworkPlus):
        def forward(self, obs):
            return super().forward(obs) + 10

    class RaisedPolicy(MlpLstmPolicy):
        def make_q_net(self):
            return Raised(**self._update_features_extractor(self.net_args), design=self.design)

    class Passing(DQNPlus):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic)

    models = [small_model(Counter(9), RaisedPolicy, each, head="quantile", **SHORT) for each in (DQNPlus, Passing)]
    first, second = (values_along(model.learn(60), [[1.0], [1.0]]) for model in models)
    assert first.tolist() == second.tolist()
    assert first.min() > 9
    assert first[0, 0] != first[1, 0]


def test_a_buffer_that_cannot_give_sequences_is_refused():
    with pytest.raises(ValueError, match="`buffer_size` must be at least 160, not 100"):
        small_model(make_vec_env(Counter, 2), "MlpLstmPolicy", buffer_size=100).learn(10)
    model = small_model(Counter(), "MlpLstmPolicy").learn(10)
    assert flat(model.replay_buffer.sample(32).histories)[:11] == list(range(11))
    with pytest.raises(ValueError, match="this batch has single transitions"):
        model.learner.step(model.replay_buffer.transitions([0]))


def test_a_buffer_that_has_shrunk_and_wrapped_is_loaded_even_by_another_size_of_lstm(tmp_path):
    model = small_model(Counter(), "MlpLstmPolicy", **SHORT).learn(20)
    model.replay_buffer.shrink(30)
    model.learn(40, reset_num_timesteps=False).save_replay_buffer(tmp_path / "buffer")
    other = small_model(Counter(), "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 5}, **SHORT)
    other.load_replay_buffer(tmp_path / "buffer")
    assert other.learn(12)._n_updates
    assert other.replay_buffer.sample(400).states.shape == (100, 12)


class Echo(Counter):
    """Shows nothing, and pays for an action that differs from the one before."""

    def reset(self, **kwargs):
        self.last = None
        return super().reset(**kwargs)

    def step(self, action):
        reward, self.last = float(self.last is not None and action != self.last), action
        return np.zeros(1, np.float32), reward, *super().step(action)[2:]


@pytest.mark.parametrize(("recall_actions", "expected"), [(None, [1, 0]), (False, [0.5, 0.5])])
def test_a_memory_knows_its_own_last_action_even_a_random_one(recall_actions, expected):
    settings = SHORT | {"gamma": 0, "batch_size": 128, "replay_ratio": 0.25, "buffer_size": 1200, "hidden_size": 16}
    settings |= {"exploration": "epsilon_greedy", "exploration_final_eps": 1, "recall_actions": recall_actions}
    model = small_model(Echo(4), "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 8}, **settings).learn(1200)
    for _ in range(10):
        action, state = model.predict([0.0])
        assert model.q_values([0.0], state)[[1 - action, action]] == pytest.approx(expected, abs=0.15)


def test_the_state_holds_the_action_that_a_subclass_put_in_place_of_ours():
    class Stubborn(DQNPlus):
        def predict(self, *args, **kwargs):
            return np.array([1]), super().predict(*args, **kwargs)[1]

    model = small_model(Counter(), "MlpLstmPolicy", Stubborn, learning_starts=0, **SHORT).learn(80)
    states = model.replay_buffer.state_dict()["sequences"]["states"]
    assert {tuple(state[-2:]) for state in states.values()} == {(0, 1)}
