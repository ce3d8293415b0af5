"""Learn Ms. Pac-Man with a network of 114,086 weights, and play some full games."""

import argparse

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from sb3_dqnplus import DQNPlus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600_000)
parser.add_argument("--games", type=int, default=30)
args = parser.parse_args()

model = DQNPlus(
    "MsPacmanPolicy",
    make_vec_env("MsPacmanMean-v0", n_envs=16),
    auto_scale=False,
    layer_norm=False,
    learning_rate=LinearSchedule(5e-4, 0, 1),
    buffer_size=100_000,
    learning_starts=min(10_000, args.steps // 2),
    batch_size=32,
    gamma=0.96,
    loss="mse",
    train_freq=1,
    n_steps=5,
    prioritized="greedy",
    target_update_interval=1000,
    reward_clip=1,
    exploration="epsilon_greedy",
    exploration_fraction=0.15,
    exploration_final_eps=0.02,
)
model.learn(args.steps, progress_bar=True).save("ms_pacman")

print("Mean score:", evaluate_policy(model, make_vec_env("MsPacmanMean-v0"), args.games)[0])
