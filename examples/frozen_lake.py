"""Learn to cross the slippery lake from pixels, and compute the agent's exact probability of success."""

import argparse

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.envs.lake_odds import best_success_probability, success_probability

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=80_000)
args = parser.parse_args()

model = DQNPlus(
    "FrozenLakePolicy",
    make_vec_env("FrozenLakeCrop-v0", n_envs=32),
    auto_scale=False,
    layer_norm=False,
    learning_rate=LinearSchedule(5e-4, 0, 1),
    learning_starts=2000,
    batch_size=512,
    train_freq=4,
    tau=0.006,
    loss="huber",
    n_steps=1,
    prioritized=False,
    exploration="epsilon_greedy",
    exploration_fraction=0.3,
    exploration_final_eps=0.2,
)
model.learn(args.steps, progress_bar=True).save("frozen_lake")

lake = gym.make("FrozenLakeCrop-v0")
reached, limit = success_probability(model, lake), best_success_probability(lake)
print(f"Probability of success: {reached:.3f} (the limit is {limit:.3f})")
