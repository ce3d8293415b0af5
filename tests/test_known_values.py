"""Every combination of switches must learn the exact Q-values of a tiny problem."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqnplus import DQNPlus
from tests.toys import HEADS


class Loop(gym.Env):
    """Three states in a loop, cut by a time limit after one lap.

    In state 0, action 0 earns nothing, action 1 earns 1, and action 2 earns 0.25 and ends the game. Elsewhere every
    action earns 0.5, so n-step returns do not depend on how the agent explores.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, as_dict):
        self.as_dict = as_dict
        self.observation_space = (
            spaces.Dict(state=spaces.Discrete(3), idle=spaces.Box(0, 1)) if as_dict else spaces.Discrete(3)
        )

    def observe(self, state):
        return {"state": state, "idle": np.zeros(1, np.float32)} if self.as_dict else state

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.observe(0), {}

    def step(self, action):
        reward, terminated = ([0, 1, 0.25][action], action == 2) if self.state == 0 else (0.5, False)
        self.state = (self.state + 1) % 3
        return self.observe(self.state), reward, terminated, self.state == 0, {}


START = (1 + 0.5 * 0.5 + 0.25 * 0.5) / (1 - 0.5**3)
EXACT = [[START - 1, START, 0.25], [0.75 + START / 4] * 3, [0.5 + START / 2] * 3]


SWITCHES = {
    "double_q": [False, True],
    "dueling": [False, True],
    "n_steps": [1, 3],
    "prioritized": [False, True, "rank", "greedy"],
    "target_update_interval": [None, 40],
    "as_dict": [False, True],
}


def switches_at(places):
    """The quarter that is not marked slow holds every pair of values."""
    double, dueling, n_steps, priorities, interval, as_dict = places
    is_quick = (double ^ dueling ^ interval, dueling ^ n_steps ^ as_dict) == divmod(priorities, 2)
    values = [each[place] for each, place in zip(SWITCHES.values(), places, strict=True)]
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(list(SWITCHES), [*map(switches_at, np.ndindex(*map(len, SWITCHES.values())))])
def test_learns_the_exact_values(double_q, dueling, n_steps, prioritized, target_update_interval, as_dict):
    model = DQNPlus(
        "MultiInputPolicy" if as_dict else "MlpPolicy",
        make_vec_env(lambda: Loop(as_dict), 4),
        learning_rate=lambda remaining: 0.02 * remaining,
        gamma=0.5,
        train_freq=1,
        exploration_final_eps=1,
        policy_kwargs={"net_arch": [32]},
        seed=0,
        double_q=double_q,
        dueling=dueling,
        n_steps=n_steps,
        prioritized=prioritized,
        target_update_interval=target_update_interval,
    ).learn(2400)
    learned = [model.q_values(Loop(as_dict).observe(state)) for state in range(3)]
    np.testing.assert_allclose(learned, EXACT, atol=0.01)


class Fork(gym.Env):
    """Two states that alternate, cut by a time limit. With masks, each state's best action is illegal."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)
    REWARDS = np.array([[0.0, 0.5, 1.0], [1.0, 0.25, 0.0]])
    LEGAL = REWARDS < 1

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {}

    def step(self, action):
        self.count += 1
        return self.count % 2, self.REWARDS[(self.count - 1) % 2, action], False, self.count == 3, {}

    def action_masks(self):
        return self.LEGAL[self.count % 2]


def fork_values(legal, munchausen, temperature):
    values = np.zeros((2, 3))
    for _ in range(500):
        allowed = np.where(legal, values, -np.inf)
        best = temperature * np.log(np.exp(allowed / temperature).sum(axis=1)) if munchausen else allowed.max(axis=1)
        bonus = 0.9 * np.maximum(values - best[:, None], -1) if munchausen else 0
        values = Fork.REWARDS + bonus + 0.5 * best[::-1, None]
    return values


# With each head, these five rows hold every pair of values of the four switches.
PAIRWISE = [(0, 0, 0, 0), (0, 1, 1, 1), (1, 0, 1, 1), (1, 1, 0, 1), (1, 1, 1, 0)]
COMBINATIONS = [
    pytest.param(*map(bool, row), marks=() if row in PAIRWISE else pytest.mark.slow) for row in np.ndindex(2, 2, 2, 2)
]


@pytest.mark.parametrize(("munchausen", "double_q", "dueling", "use_masking"), COMBINATIONS)
@pytest.mark.parametrize("head", HEADS)
def test_every_head_and_target_rule_learns_the_exact_values(head, munchausen, double_q, dueling, use_masking):
    model = DQNPlus(
        "MlpPolicy",
        make_vec_env(Fork, 2),
        learning_rate=lambda remaining: 0.02 * remaining,
        gamma=0.5,
        tau=0.1,
        n_steps=1,
        train_freq=1,
        exploration_final_eps=1,
        policy_kwargs={"net_arch": [32]},
        seed=0,
        head=head,
        n_atoms=11,
        support=(-2.5, 2.5),
        munchausen=munchausen,
        munchausen_temperature=0.3,
        double_q=double_q,
        dueling=dueling,
        use_masking=use_masking,
    ).learn(1600)
    legal = Fork.LEGAL | (not use_masking)
    np.testing.assert_allclose(model.q_values([0, 1])[legal], fork_values(legal, munchausen, 0.3)[legal], atol=0.02)
