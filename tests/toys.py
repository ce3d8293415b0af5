"""Small envs, buffers and models that the tests share."""

import subprocess
import sys
from copy import deepcopy
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_dqnplus import DQNPlus, ReplayBufferPlus
from sb3_dqnplus.runs.run import Run
from sb3_dqnplus.spaces.actions import EnvActions

# What the changelog gives for the defaults before 0.5.0.
OLD_DEFAULTS = {
    "auto_scale": False,
    "layer_norm": False,
    "hidden_size": 64,
    "learning_rate": 1e-3,
    "train_freq": 4,
    "n_steps": 5,
    "prioritized": True,
    "exploration": "epsilon_greedy",
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.05,
}
HEADS = ["scalar", "categorical", "quantile", "implicit"]
IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
VECTOR = spaces.Box(-np.inf, np.inf, (1,), np.float32)
MIXED = spaces.Dict(image=IMAGE, vector=spaces.Box(-1, 1, (3,)), cell=spaces.Discrete(4))
NESTED = spaces.Dict(
    cell=spaces.Discrete(4, start=20),
    body=spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Dict(bits=spaces.MultiBinary(2))]),
)


class Counter(gym.Env):
    """Observes how many steps this episode has lasted, and is cut off after `length` of them."""

    observation_space = VECTOR

    def __init__(self, length=1000, reward=1.0, start=0):
        self.length, self.reward = length, reward
        self.action_space = spaces.Discrete(2, start=start)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return np.float32([self.count]), self.reward, False, self.count == self.length, {}


class Rota(Counter):
    """Two of four actions are legal, by turns. It reuses the arrays that it hands out."""

    def __init__(self, length=7, start=0):
        super().__init__(length)
        self.action_space = spaces.Discrete(4, start=start)
        self.observation, self.masks = np.zeros(1, np.float32), np.zeros(4, bool)

    @staticmethod
    def masks_at(count):
        return np.roll([True, True, False, False], int(count))

    def action_masks(self):
        self.masks[:] = self.masks_at(self.count)
        return self.masks

    def reset(self, **kwargs):
        self.observation[:], info = super().reset(**kwargs)
        return self.observation, info

    def step(self, action):
        assert self.masks_at(self.count)[action - self.action_space.start], "illegal"
        self.observation[:], *rest = super().step(action)
        return self.observation, *rest


class Noise(gym.Env):
    """Random observations from any space."""

    action_space = spaces.Discrete(3)

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), self.np_random.random() < 0.1, False, {}


class Game(Counter):
    """Pays `payoff(action)` at each step, and terminates after `length` of them."""

    def __init__(self, action_space, payoff, length=1):
        self.action_space, self.payoff, self.length, self.reward, self.played = action_space, payoff, length, 0, []

    def step(self, action):
        observation, _, _, is_over, info = super().step(action)
        self.played.append(np.array(action))
        return observation, float(self.payoff(action)), is_over, False, info


class Panel(Noise):
    """Any spaces. With masks, one value of each part of the action is illegal, by turns."""

    def __init__(self, observation_space, action_space, has_masks=True):
        self.observation_space, self.action_space = deepcopy(observation_space), action_space
        self.sizes = np.ravel(
            getattr(action_space, "nvec", np.full(action_space.shape, 2)) if action_space.shape else 4
        )
        self.has_masks = has_masks
        if not has_masks:
            self.action_masks = None

    def action_masks(self):
        return np.concatenate([np.arange(size) != self.count % size for size in self.sizes])

    def reset(self, **kwargs):
        self.count = 0
        return super().reset(**kwargs)

    def step(self, action):
        assert self.action_space.contains(action)
        values = np.ravel(action - getattr(self.action_space, "start", 0))
        assert not self.has_masks or (values != self.count % self.sizes).all(), "illegal"
        self.count += 1
        observation, reward, terminated, _, info = super().step(values.sum())
        return observation, reward, terminated, self.count == 9, info


class Lamp(gym.Env):
    """One-step episodes, which pay 1 for naming the side of the image that is lit."""

    observation_space, action_space = IMAGE, spaces.Discrete(2)
    IMAGES = np.uint8(255 * np.eye(2)).repeat(18, axis=1)[:, None, None].repeat(36, axis=2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return self.IMAGES[self.side], {}

    def step(self, action):
        return self.IMAGES[self.side], float(action == self.side), True, False, {}


def small_model(env, policy="MlpPolicy", algorithm=DQNPlus, **kwargs):
    defaults = {"buffer_size": 500, "learning_starts": 16, "batch_size": 8, "seed": 0, "device": "cpu"}
    return algorithm(policy, env, **defaults | kwargs)


def logged_episode(env, seed=0, act=None):
    """Of legal random actions, or of those from `act`."""
    env.action_space.seed(seed)
    masks_of = getattr(env, "action_masks", None) or (lambda: None)
    observations, steps, masks = [env.reset(seed=seed)[0]], [], [masks_of()]
    while not (steps and any(steps[-1][2:])):
        action = act() if act else env.action_space.sample()
        if EnvActions(env.action_space).allows(np.array(action), None if masks[0] is None else masks[-1][None]):
            observation, *outcome, _ = env.step(action)
            observations.append(observation), steps.append((action, *outcome)), masks.append(masks_of())
    columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
    return dict(columns, observations=observations, action_masks=None if masks[0] is None else masks)


def small_buffer(capacity=16, space=VECTOR, **kwargs):
    defaults = {"gamma": 0.5, "n_steps": 3, "per_eps": 0, "seed": 0, "device": "cpu"}
    return ReplayBufferPlus(capacity, space, spaces.Discrete(2), **defaults | kwargs)


def add_steps(buffer, rewards, ending=None):
    """Go on with one env's steps. Each observes how many the buffer has been given."""
    for number, reward in enumerate(rewards, start=1):
        done, count = ending is not None and number == len(rewards), np.float32([[vars(buffer).get("n_given", 0)]])
        infos = [{"TimeLimit.truncated": done and ending == "truncated"}]
        buffer.add(count, count + 1, np.zeros(1, int), [reward], [done], infos)
        buffer.n_given = count.item() + 1
    return buffer


def stop_at(step):
    return lambda local, _: local["self"].num_timesteps != step


class Crash(Exception):
    pass


def crash_at(step):
    def callback(local, _):
        if local["self"].num_timesteps >= step:
            raise Crash
        return True

    return callback


def crashed(model, planned, step, *callbacks):
    with pytest.raises(Crash):
        model.learn(planned, [ConvertCallback(crash_at(step)), *callbacks])
    return model


def killed(model, planned, step, *callbacks):
    """As after a SIGKILL: the folder has the last checkpoint that was due, and logs that go on beyond it."""
    with patch.object(Run, "write_after"), patch("sb3_dqnplus.runs.training_log.SECONDS_BETWEEN_WRITES", 0):
        return crashed(model, planned, step, *callbacks)


def assert_same_weights(first, second):
    th.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)


def everything(buffer):
    return buffer._get_samples(np.arange(buffer.size() * buffer.n_envs))


def flat(tensor):
    return tensor.flatten().tolist()


def frequencies(buffer, batches=200):
    indices = np.concatenate([buffer.sample(100).indices for _ in range(batches)])
    return np.bincount(indices, minlength=buffer.size() * buffer.n_envs) / len(indices)


def run_python(*arguments, cwd, env=None, python=sys.executable):
    """Run Python in a new process, and return all that it printed."""
    result = subprocess.run(
        [python, *map(str, arguments)], cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
