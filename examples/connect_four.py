"""Learn PettingZoo's Connect Four against a random opponent. The masks in its observations are obeyed by themselves."""

import argparse

import gymnasium as gym
import pettingzoo
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dqnplus import DQNPlus

AGENT, OPPONENT = "player_0", "player_1"


class AgainstRandom(gym.Env):
    """One player's side of the game. A win earns 1 and a loss -1."""

    def __init__(self) -> None:
        self.game = pettingzoo.make("aec", "classic/connect_four_v3")
        self.observation_space, self.action_space = self.game.observation_space(AGENT), self.game.action_space(AGENT)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.game.reset()
        return self.game.observe(AGENT), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.game.step(action)
        if not self.game.terminations[AGENT]:
            self.game.step(self.np_random.choice(self.game.observe(OPPONENT)["action_mask"].nonzero()[0]))
        return self.game.observe(AGENT), self.game.rewards[AGENT], self.game.terminations[AGENT], False, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    model = DQNPlus("MultiInputPolicy", AgainstRandom(), seed=0).learn(parser.parse_args().steps, progress_bar=True)
    model.save("connect_four")
    scores, _ = evaluate_policy(model, Monitor(AgainstRandom()), n_eval_episodes=200, return_episode_rewards=True)
    print(f"Of 200 games: {scores.count(1)} won, {scores.count(0)} drawn, {scores.count(-1)} lost")
