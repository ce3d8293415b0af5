"""Blind Cliffwalk (Schaul et al., 2016): how many updates each sampler needs to learn from one rare reward."""

import itertools

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import polyak_update

from benchmarks.results import data
from sb3_dqnplus import DQNPlus

SIZES = (4, 6, 8, 10)
SAMPLERS = {"Uniform": False, "Proportional": "proportional", "Rank": "rank"}
LEARNED_ERROR = 1e-3


class BlindCliffwalk(gym.Env):
    """A chain in which one action leads on and the other ends the episode. Only its far end pays."""

    def __init__(self, size: int) -> None:
        self.size, self.gamma = size, 1 - 1 / size
        self.observation_space, self.action_space = gym.spaces.Discrete(size), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        self._state = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        # The right action alternates, so that it cannot be guessed from other states.
        is_right, is_last = action == self._state % 2, self._state == self.size - 1
        self._state = (self._state + 1) % self.size
        return self._state, float(is_right and is_last), is_last or not is_right, False, {}

    def true_values(self) -> np.ndarray:
        states = np.arange(self.size)
        return np.eye(2)[states % 2] * self.gamma ** states[::-1, None]


def every_transition(env: BlindCliffwalk) -> list[tuple]:
    """Those of all 2^size action sequences, each played until it ends: as frequent as under random play."""
    transitions = []
    for actions in itertools.product((0, 1), repeat=env.size):
        state, _ = env.reset()
        for action in actions:
            following, reward, ended, _, info = env.step(action)
            transitions.append((state, following, action, reward, ended, [info]))
            state = following
            if ended:
                break
    return transitions


def updates_needed(size: int, prioritized: bool | str, seed: int) -> int:
    """Of linear Q-learning on one transition at a time, with the paper's step of a quarter of the TD error."""
    env = BlindCliffwalk(size)
    transitions, truth = every_transition(env), env.true_values()
    linear = {"net_arch": [], "optimizer_class": th.optim.SGD}
    plain = {"double_q": False, "dueling": False, "n_steps": 1, "loss": "mse", "gamma": env.gamma, "seed": seed}
    plain["auto_scale"] = False
    model = DQNPlus(
        "MlpPolicy", env, 1 / 8, len(transitions), policy_kwargs=linear, prioritized=prioritized, per_alpha=1, **plain
    )
    model.set_logger(Logger(None, []))
    for weight in model.q_net.parameters():
        th.nn.init.normal_(weight, std=0.1)
    for place in np.random.default_rng(seed).permutation(len(transitions)):
        model.replay_buffer.add(*transitions[place])
    online, target = list(model.q_net.parameters()), list(model.q_net_target.parameters())
    while np.mean((model.q_values(np.arange(size)) - truth) ** 2) > LEARNED_ERROR:
        polyak_update(online, target, tau=1)
        model.train(gradient_steps=1, batch_size=1)
    return model._n_updates


if __name__ == "__main__":
    for size, sampler, seed in itertools.product(SIZES, SAMPLERS, data.SEEDS):
        data.record("cliffwalk", str(size), sampler, seed, updates=updates_needed(size, SAMPLERS[sampler], seed))
