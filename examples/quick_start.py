"""Balance a pole, save the agent, and load it again."""

import argparse

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqnplus import DQNPlus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000)
args = parser.parse_args()

DQNPlus("MlpPolicy", "CartPole-v1").learn(args.steps, progress_bar=True).save("cartpole")

model = DQNPlus.load("cartpole")
env = make_vec_env("CartPole-v1")
print("Q-values at the start:", model.q_values(env.reset()))
print("Mean score:", evaluate_policy(model, env)[0])
