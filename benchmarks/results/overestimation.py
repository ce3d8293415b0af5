"""How far learned values stand above Frozen Lake's exact ones, with and without double targets."""

import itertools

import gymnasium as gym
import numpy as np

from benchmarks.results import data
from sb3_dqnplus import DQNPlus
from sb3_dqnplus.envs.lake_odds import optimal_q_values

N_STEPS, STEPS_BETWEEN_LOOKS, GAMMA = 100_000, 1_000, 0.99
N_ACTIONS = (4, 16)
TARGETS = {"Plain": False, "Double": True}
# Play is random, so both contenders learn from the same transitions in the same batches.
RANDOM_PLAY = {"exploration_final_eps": 1, "exploration": "epsilon_greedy", "n_steps": 1, "prioritized": False}
LEARNER = {
    "gamma": GAMMA,
    "dueling": False,
    "auto_scale": False,  # It would bound the values, and so hide the effect.
    "layer_norm": False,
    "hidden_size": 64,
    "loss": "mse",
    "learning_rate": 1e-3,
    "batch_size": 32,
    "target_update_interval": 100,
}


def lake(n_actions: int, starts: np.ndarray) -> gym.Env:
    """Copies of the four moves leave the exact values as they are, and give the max more errors to choose from."""
    env = gym.make("FrozenLake-v1")
    env.unwrapped.initial_state_distrib = starts / starts.sum()
    return gym.wrappers.TransformAction(env, lambda action: action % 4, gym.spaces.Discrete(n_actions))


def excess_values(n_actions: int, double_q: bool, seed: int) -> np.ndarray:
    """At each look, the mean of max Q minus the exact value, over the frozen cells."""
    exact = optimal_q_values(gym.make("FrozenLakeCrop-v0"), GAMMA).max(axis=1)
    # From the usual start, random play seldom sees the far side.
    is_frozen = exact > 0
    model = DQNPlus("MlpPolicy", lake(n_actions, is_frozen), double_q=double_q, seed=seed, **RANDOM_PLAY, **LEARNER)
    excess = []
    while model.num_timesteps < N_STEPS:
        model.learn(STEPS_BETWEEN_LOOKS, reset_num_timesteps=False)
        excess.append(np.mean(model.q_values(np.flatnonzero(is_frozen)).max(axis=1) - exact[is_frozen]))
    return np.array(excess)


if __name__ == "__main__":
    for n_actions, contender, seed in itertools.product(N_ACTIONS, TARGETS, data.SEEDS):
        curve = excess_values(n_actions, TARGETS[contender], seed).reshape(data.N_CURVE_POINTS, -1).mean(axis=1)
        figures = {
            "steps": N_STEPS,
            "excess": round(curve[data.N_CURVE_POINTS // 2 :].mean(), 4),
            "curve": " ".join(map("{:.3f}".format, curve)),
        }
        data.record("overestimation", f"{n_actions} actions", contender, seed, **figures)
