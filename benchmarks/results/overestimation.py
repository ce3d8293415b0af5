"""How far learned values stand above Frozen Lake's exact ones, with and without double targets."""

import itertools

import gymnasium as gym
import numpy as np

from benchmarks.results import data
from sb3_dqnplus import DQNPlus
from sb3_dqnplus.envs.lake_odds import optimal_q_values

N_STEPS, STEPS_BETWEEN_LOOKS = 100_000, 1_000
# Play is random, so both contenders learn from the same transitions in the same batches.
SETTINGS = {
    "exploration_final_eps": 1,
    "n_steps": 1,
    "prioritized": False,
    "dueling": False,
    "target_update_interval": 500,
}


def excess_values(double_q: bool, seed: int) -> np.ndarray:
    """At each look, the mean of max Q minus the optimal value, over the cells on which the game goes on."""
    model = DQNPlus("MlpPolicy", "FrozenLake-v1", double_q=double_q, seed=seed, **SETTINGS)
    optimal = optimal_q_values(gym.make("FrozenLakeCrop-v0"), model.gamma).max(axis=1)
    cells = np.flatnonzero(optimal)
    excess = []
    while model.num_timesteps < N_STEPS:
        model.learn(STEPS_BETWEEN_LOOKS, reset_num_timesteps=False)
        excess.append(np.mean(model.q_values(cells).max(axis=1) - optimal[cells]))
    return np.array(excess)


if __name__ == "__main__":
    for (contender, double_q), seed in itertools.product({"Plain": False, "Double": True}.items(), data.SEEDS):
        curve = excess_values(double_q, seed).reshape(data.N_CURVE_POINTS, -1).mean(axis=1)
        figures = {"steps": N_STEPS, "excess": round(curve[data.N_CURVE_POINTS // 2 :].mean(), 4)}
        data.record(
            "overestimation", "FrozenLake-v1", contender, seed, **figures, curve=" ".join(map("{:.3f}".format, curve))
        )
