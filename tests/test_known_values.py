"""Every combination of switches must learn the exact Q-values of a tiny problem."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqnplus import DQNPlus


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


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("target_update_interval", [None, 40])
@pytest.mark.parametrize("prioritized", [False, True, "rank", "greedy"])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("double_q", [False, True])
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
