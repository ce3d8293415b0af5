"""Learn CartPole from logs of a clumsy rule, with no env step, and then go on online."""

import argparse
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dqnplus import DQNPlus


def logs(env: gym.Env, n_episodes: int) -> Iterator[dict]:
    """The rule pushes the way that the pole is falling, but more often than not it acts at random."""
    rng = np.random.default_rng(0)
    for seed in range(n_episodes):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = rng.integers(2) if rng.random() < 0.7 else int(observations[-1][2:].sum() > 0)
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
        names = "actions", "rewards", "terminations", "truncations"
        yield dict(zip(names, zip(*steps, strict=True), strict=True), observations=observations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5_000)
    n_steps, env = parser.parse_args().steps, Monitor(gym.make("CartPole-v1"))
    model = DQNPlus.from_spaces("MlpPolicy", env.observation_space, env.action_space, seed=0)
    model.add_episodes(logs(env, 300))
    print(f"The logs score {np.mean(env.get_episode_rewards()):.0f}")
    model.learn_offline(n_steps, progress_bar=True)
    print(f"Offline: {evaluate_policy(model, env)[0]:.0f}")
    model.set_env(gym.make("CartPole-v1"))
    model.learn(n_steps, progress_bar=True).save("from_logs")
    print(f"Then online: {evaluate_policy(model, env)[0]:.0f}")
