"""DQNPlus and MaskablePPO, on sb3-contrib's InvalidActionEnvDiscrete, whose best return is 100.

All have the gamma of 0.4 that sb3-contrib's own example uses.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial

import gymnasium as gym
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks.results import data
from sb3_dqnplus import DQNPlus

ROLLOUT = 2048  # MaskablePPO collects whole rollouts, so steps are equal only at multiples of this.
TASKS = [(20, 10, 1), (20, 10, 2), (80, 60, 1), (80, 60, 3), (80, 60, 10)]  # Actions, illegal ones, rollouts.
WIDE = {"policy_kwargs": {"net_arch": [256]}}  # The default 64 units cannot tell 80 states apart well.
# No action changes the next state, so all that counts is to try each one, and to remember it from one try.
TUNED = {"exploration_final_eps": 1, "n_steps": 1, "prioritized": False, "train_freq": 1, "loss": "huber"}
TUNED |= {"auto_scale": False, "layer_norm": False, "exploration": "epsilon_greedy"}
CONTENDERS = {
    "MaskablePPO": MaskablePPO,
    "MaskablePPO, wide": partial(MaskablePPO, **WIDE),
    "DQNPlus": DQNPlus,
    "DQNPlus, tuned": partial(DQNPlus, learning_rate=lambda remaining: 5e-3 * remaining, **TUNED, **WIDE),
}


class Strict(gym.Wrapper):
    def step(self, action: int) -> tuple:
        if not self.unwrapped.action_masks()[action]:
            raise ValueError(f"Action {action} is illegal.")
        return super().step(action)


def score(algorithm: Callable, n_actions: int, n_illegal: int, n_steps: int, seed: int) -> float:
    env = Monitor(Strict(InvalidActionEnvDiscrete(n_actions, n_invalid_actions=n_illegal)))
    return evaluate_policy(algorithm("MlpPolicy", env, seed=seed, gamma=0.4).learn(n_steps), env, 20)[0]


if __name__ == "__main__":
    names = sys.argv[1:] or CONTENDERS
    for (n_actions, n_illegal, n_rollouts), name, seed in itertools.product(TASKS, names, data.SEEDS):
        n_steps = n_rollouts * ROLLOUT
        final = score(CONTENDERS[name], n_actions, n_illegal, n_steps, seed)
        task = f"{n_illegal} of {n_actions} illegal, {n_steps:,} steps"
        data.record("masks", task, name, seed, n_actions=n_actions, steps=n_steps, score=round(final, 2))
