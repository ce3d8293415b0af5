"""Learn tic-tac-toe against a random opponent. The env's `action_masks` method is all that masking needs."""

import argparse

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dqnplus import DQNPlus

LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
AGENT, OPPONENT = 1, -1


class TicTacToe(gym.Env):
    """The agent moves first. A win earns 1 and a loss -1."""

    observation_space = gym.spaces.Box(-1, 1, (9,), np.float32)
    action_space = gym.spaces.Discrete(9)

    def action_masks(self) -> np.ndarray:
        return self.board == 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.board = np.zeros(9, np.float32)
        return self.board.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.board[action]:
            raise ValueError(f"Square {action} is taken.")
        self.board[action] = AGENT
        if not self._has_won(AGENT) and not self.board.all():
            self.board[self.np_random.choice(np.flatnonzero(self.board == 0))] = OPPONENT
        reward = float(self._has_won(AGENT)) - float(self._has_won(OPPONENT))
        return self.board.copy(), reward, bool(reward or self.board.all()), False, {}

    def _has_won(self, player: int) -> bool:
        return bool((self.board[LINES] == player).all(axis=1).any())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    model = DQNPlus("MlpPolicy", TicTacToe(), seed=0).learn(parser.parse_args().steps, progress_bar=True)
    model.save("tic_tac_toe")
    scores, _ = evaluate_policy(model, Monitor(TicTacToe()), n_eval_episodes=1000, return_episode_rewards=True)
    print(f"Of 1000 games: {scores.count(1)} won, {scores.count(0)} drawn, {scores.count(-1)} lost")
