"""Tianshou's side of the benchmarks. It needs an older NumPy, so it runs under the Python in TIANSHOU_PYTHON."""

import json
import os
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import ROOT, SECONDS, seconds_per_call
from benchmarks.samplers import draw_and_update


def contender(name: str) -> dict[str, Any]:
    """The measurement `name` as a benchmark's contender, or no contender if Tianshou is not set up."""
    return {"Tianshou": partial(_in_its_python, name)} if os.environ.get("TIANSHOU_PYTHON") else {}


def _in_its_python(name: str) -> Any:
    command = [os.path.abspath(os.environ["TIANSHOU_PYTHON"]), "-m", __name__, name]
    return json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])


def atari(rainbow: bool = False) -> float:
    """With our network and its own wrappers: double, 5 steps, priorities and dueling, or all of Rainbow."""
    import gymnasium as gym
    import torch as th
    from tianshou.algorithm import DQN, RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet
    from tianshou.env.atari.atari_wrapper import wrap_deepmind
    from tianshou.utils.net.discrete import NoisyLinear

    class Dueling(th.nn.Module):
        def forward(self, outputs: th.Tensor) -> th.Tensor:
            value, advantages = outputs.unflatten(1, (10, -1)).split([1, 9], dim=1)
            outputs = value + advantages - advantages.mean(dim=1, keepdim=True)
            return outputs.softmax(dim=2) if rainbow else outputs.squeeze(2)

    envs = DummyVectorEnv([lambda: wrap_deepmind(gym.make("ale_py:MsPacmanNoFrameskip-v4"))])
    network, linear = DQNet(4, 84, 84, 9), NoisyLinear if rainbow else th.nn.Linear
    network.net[1], network.net[-1] = linear(3136, 512), linear(512, 10 * (51 if rainbow else 1))
    network.net.append(Dueling())
    acting = {
        "model": ScaledObsInputActionReprNet(network).to("cuda" if th.cuda.is_available() else "cpu"),
        "action_space": gym.spaces.Discrete(9),
        "eps_training": 0.01,
    }
    learning = {"optim": AdamOptimizerFactory(lr=1e-4), "target_update_freq": 250}
    if rainbow:
        dqn = RainbowDQN(policy=C51Policy(**acting), n_step_return_horizon=3, **learning)
    else:
        dqn = DQN(policy=DiscreteQLearningPolicy(**acting), n_step_return_horizon=5, **learning)
    buffer = PrioritizedVectorReplayBuffer(
        100_000, 1, alpha=0.6, beta=0.4, ignore_obs_next=True, save_only_last_obs=True, stack_num=4
    )
    return _steps_per_second(dqn, envs, buffer, 4, 32)


def _steps_per_second(dqn: Any, envs: Any, buffer: Any, n_steps: int, batch_size: int) -> float:
    from tianshou.data import Collector
    from tianshou.utils.torch_utils import policy_within_training_step

    collector = Collector(dqn, envs, buffer, exploration_noise=True)
    collector.collect(n_step=500, random=True, reset_before_collect=True)
    with policy_within_training_step(dqn.policy):
        seconds = seconds_per_call(lambda: (collector.collect(n_step=n_steps), dqn.update(buffer, batch_size)), SECONDS)
    return n_steps / seconds


def branches() -> float:
    """With two shared layers of 64, dueling and double targets."""
    from tianshou.algorithm import BDQN
    from tianshou.algorithm.modelfree.bdqn import BDQNPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import BranchingNet

    from benchmarks.suite.tasks import Dials

    network = BranchingNet(state_shape=6, num_branches=6, action_per_branch=10, common_hidden_sizes=[64, 64])
    policy = BDQNPolicy(model=network, action_space=Dials().action_space, eps_training=0.05)
    dqn = BDQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=2500)
    return _steps_per_second(dqn, DummyVectorEnv([Dials]), VectorReplayBuffer(100_000, 1), 4, 128)


def lstm(n_sequences: int) -> float:
    """With a layer and an LSTM of 64, and double targets. It learns from the last step of each sequence."""
    import gymnasium as gym
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Recurrent

    network = Recurrent(layer_num=1, state_shape=4, action_shape=2, hidden_layer_size=64)
    policy = DiscreteQLearningPolicy(model=network, action_space=gym.spaces.Discrete(2), eps_training=0.05)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=625)
    buffer = VectorReplayBuffer(100_000, 1, stack_num=32, ignore_obs_next=True)
    return _steps_per_second(dqn, DummyVectorEnv([lambda: gym.make("CartPole-v1")]), buffer, 16, n_sequences)


def sampler(n_rows: int) -> Any:
    from tianshou.data import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(n_rows, 0.6, 0.4)
    buffer._size = n_rows  # Filled without transitions, so that only its sampler is timed.

    def draw(count: int) -> np.ndarray:
        slots = buffer.sample_indices(count)
        buffer.get_weight(slots)
        return slots

    return draw, buffer.update_weight


if __name__ == "__main__":
    measures = {"atari": atari, "rainbow": partial(atari, rainbow=True), "sampler": partial(draw_and_update, sampler)}
    measures |= {"branches": branches, "lstm": partial(lstm, 16), "lstm_transitions": partial(lstm, 512)}
    print(json.dumps(measures[sys.argv[1]]()))
