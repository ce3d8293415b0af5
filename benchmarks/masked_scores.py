"""DQNPlus and MaskablePPO, on sb3-contrib's InvalidActionEnvDiscrete, whose best return is 100.

Both keep their defaults, but for the gamma of 0.4 that sb3-contrib's own example uses.
"""

import gymnasium as gym
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dqnplus import DQNPlus

ROLLOUT = 2048  # MaskablePPO collects whole rollouts, so steps are equal only at multiples of this.


class Strict(gym.Wrapper):
    def step(self, action: int) -> tuple:
        if not self.unwrapped.action_masks()[action]:
            raise ValueError(f"Action {action} is illegal.")
        return super().step(action)


def score(algorithm: type, n_actions: int, n_illegal: int, n_steps: int, seed: int) -> float:
    env = Monitor(Strict(InvalidActionEnvDiscrete(n_actions, n_invalid_actions=n_illegal)))
    return evaluate_policy(algorithm("MlpPolicy", env, seed=seed, gamma=0.4).learn(n_steps), env, 20)[0]


if __name__ == "__main__":
    for n_actions, n_illegal in [(20, 10), (80, 60)]:
        for n_steps in (ROLLOUT, 3 * ROLLOUT, 10 * ROLLOUT):
            for algorithm in (MaskablePPO, DQNPlus):
                scores = [round(score(algorithm, n_actions, n_illegal, n_steps, seed)) for seed in (1, 2, 3)]
                print(
                    f"{n_illegal} of {n_actions} illegal, {n_steps} steps, {algorithm.__name__}: {scores}", flush=True
                )
