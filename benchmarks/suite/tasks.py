"""The tasks that the defaults were chosen on, six that were set aside, and those that SB3's DQN cannot take."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    steps: int = 100_000
    mark: float | None = None  # The score to reach. A task that was set aside has none.
    n_episodes: int = 30  # To score a policy by.
    policy: str = "MlpPolicy"
    peer: str = "SB3 PPO"  # What a user would turn to if DQN could not take the task.
    our_share: float = 1.0  # Of the steps.


class Dials(gym.Env):
    """Each dial is knocked by up to 4, and can be turned by -4 to 5. A step pays the share that end at zero."""

    def __init__(self, n_dials: int = 6) -> None:
        self.observation_space = spaces.Box(-4, 4, (n_dials,))
        self.action_space = spaces.MultiDiscrete([10] * n_dials)

    def _knocked(self, readings: Any) -> np.ndarray:
        self._readings = np.clip(readings + self.np_random.integers(-4, 5, self.action_space.shape), -4, 4)
        return self._readings.astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self._knocked(0), {}

    def step(self, action: Any) -> Any:
        readings = self._readings + action - 4
        return self._knocked(readings), np.mean(readings == 0), False, False, {}


def in_odd_units(env: gym.Env) -> gym.Env:
    """CartPole in millimetres and degrees, far from the origin, and paid in thousandths."""
    scale, shift = np.float32([1000, 1, 57.3, 0.01]), np.float32([5000, 0, 90, 0])
    env = wrappers.TransformObservation(env, lambda obs: obs * scale + shift, spaces.Box(-np.inf, np.inf, (4,)))
    return wrappers.TransformReward(env, lambda reward: 0.001 * float(reward))


def _with_levels(env: gym.Env, levels: Any) -> gym.Env:
    return wrappers.TransformAction(env, lambda action: np.float32([levels[action]]), spaces.Discrete(len(levels)))


def minigrid(name: str) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return wrappers.FlattenObservation(ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0")))


def _minatar(game: str) -> gym.Env:
    from minatar.gym import BaseEnv

    return wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 5000)


def _reservoir() -> gym.Env:
    """The cost of floods plus that of unmet demand."""
    env = gym.make("mo_gymnasium:water-reservoir-v0", disable_env_checker=True)
    return wrappers.TransformReward(_with_levels(env, range(0, 110, 10)), lambda costs: float(np.sum(costs)))


def _motor() -> gym.Env:
    env = gym.make("gym_electric_motor:Finite-CC-PermExDc-v0", max_episode_steps=200, visualization=())
    return wrappers.FlattenObservation(env)


def _masked() -> gym.Env:
    from sb3_contrib.common.envs import InvalidActionEnvMultiDiscrete

    return InvalidActionEnvMultiDiscrete([6, 6, 6], n_invalid_actions=9)


def _with_memory(env_id: str, is_flattened: bool = False) -> Task:
    """:param is_flattened: RecurrentPPO cannot build its LSTM for a MultiDiscrete observation."""
    wrapper = wrappers.FlattenObservation if is_flattened else gym.Wrapper
    return Task(lambda: wrapper(gym.make(env_id)), policy="MlpLstmPolicy", peer="RecurrentPPO", our_share=0.75)


def _by_id(env_id: str, **kwargs: Any) -> Callable[[], gym.Env]:
    return partial(gym.make, env_id, **kwargs)


SUITE = {
    "CartPole": Task(_by_id("CartPole-v1"), mark=500, n_episodes=20),
    "CartPole in odd units": Task(lambda: in_odd_units(gym.make("CartPole-v1")), mark=0.5, n_episodes=20),
    "Acrobot": Task(_by_id("Acrobot-v1"), mark=-80),
    "MountainCar": Task(_by_id("MountainCar-v0"), mark=-110),
    "LunarLander": Task(_by_id("LunarLander-v3"), mark=220),
    "Taxi": Task(_by_id("Taxi-v4"), mark=7, n_episodes=100),
    "CliffWalking": Task(_by_id("CliffWalking-v1", max_episode_steps=200), 50_000, -15, n_episodes=1),
    "FrozenLake8x8": Task(_by_id("FrozenLake8x8-v1"), mark=0.85),
    "Pendulum": Task(lambda: _with_levels(gym.make("Pendulum-v1"), range(-2, 3)), 50_000, -160, n_episodes=100),
    "DoorKey-5x5": Task(partial(minigrid, "DoorKey-5x5"), mark=0.95),
    "Flappy Bird": Task(
        _by_id("flappy_bird_gymnasium:FlappyBird-v0", use_lidar=False, max_episode_steps=1000), mark=60
    ),
    "MinAtar Breakout": Task(partial(_minatar, "breakout"), 200_000, 13, n_episodes=100),
    "MinAtar SpaceInvaders": Task(partial(_minatar, "space_invaders"), 200_000, 33, n_episodes=50),
    "FrozenLakeCrop": Task(_by_id("sb3_dqnplus:FrozenLakeCrop-v0"), 80_000, 0.72, policy="CnnPolicy"),
}
SET_ASIDE = {
    "Newsvendor": Task(
        lambda: _with_levels(gym.make("or_gymnasium:Newsvendor-v0"), range(0, 220, 20)), 50_000, None, 100
    ),
    "Bin packing": Task(_by_id("or_gymnasium:BinPacking-v0"), 50_000),
    "Stock trading": Task(_by_id("gym_anytrading:stocks-v0"), 50_000, n_episodes=1),
    "Reservoir": Task(_reservoir, 50_000),
    "Electric motor": Task(_motor, 50_000),
    "LavaGap": Task(partial(minigrid, "LavaGapS6"), 50_000),
}
SPACES = {
    "mobile-env": Task(_by_id("mobile_env:mobile-small-central-v0"), 40_000, n_episodes=10, our_share=0.5),
    "Masked matching": Task(_masked, 20_000, n_episodes=10, peer="MaskablePPO", our_share=0.5),
    "A million actions": Task(lambda: wrappers.TimeLimit(Dials(), 20), 200_000, our_share=0.5),
    "CartPoleNoVel": _with_memory("rl_zoo3.import_envs:CartPoleNoVel-v1"),
    "RepeatPrevious": _with_memory("popgym:popgym-RepeatPreviousEasy-v0"),
    "CountRecall": _with_memory("popgym:popgym-CountRecallEasy-v0", is_flattened=True),
    "NoisyPositionOnlyCartPole": _with_memory("popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0"),
}
TASKS = SUITE | SET_ASIDE | SPACES
