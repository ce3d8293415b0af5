"""The speed of `learn()`, once updates have begun."""

import tempfile
import time
from functools import partial
from typing import Any

from benchmarks.harness import Table, new_processes, seconds_per_call, zoo_train_seconds
from benchmarks.workloads import OFF, make_model

SECONDS = 4.0
SB3 = "stable_baselines3"


def steps_per_second(library: str, workload: str, warm_up: float = 1.0, **kwargs: Any) -> float:
    from stable_baselines3.common.callbacks import BaseCallback

    class Stopwatch(BaseCallback):
        """Notes the time and step between rollouts, from the first update on."""

        def _init_callback(self) -> None:
            self.marks: list[tuple[float, int]] = []

        def _on_rollout_start(self) -> None:
            if self.model._n_updates:
                self.marks.append((time.perf_counter(), self.model.num_timesteps))

        def _on_step(self) -> bool:
            return not self.marks or self.marks[-1][0] - self.marks[0][0] < warm_up + SECONDS

    stopwatch = Stopwatch()
    make_model(library, workload, learning_starts=500, **kwargs).learn(10**9, stopwatch)
    start, first_step = next(mark for mark in stopwatch.marks if mark[0] >= stopwatch.marks[0][0] + warm_up)
    end, last_step = stopwatch.marks[-1]
    return (last_step - first_step) / (end - start)


def two_at_once(library: str, workload: str) -> float:
    """The slower of two runs. Both are past their start-up for the whole of each other's warm-up and timing."""
    with new_processes(2) as pool:
        runs = [pool.submit(steps_per_second, library, workload, warm_up=2.5) for _ in range(2)]
        return min(run.result() for run in runs)


def tianshou_atari(rainbow: bool = False) -> float:
    """Tianshou with our network and its own wrappers: double, 3 steps, priorities and dueling, or all of Rainbow."""
    import gymnasium as gym
    import torch as th
    from tianshou.algorithm import DQN, RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet
    from tianshou.env.atari.atari_wrapper import wrap_deepmind
    from tianshou.utils.net.discrete import NoisyLinear
    from tianshou.utils.torch_utils import policy_within_training_step

    from sb3_dqnplus.networks.q_network import dueling_sum

    class Dueling(th.nn.Module):
        def forward(self, outputs: th.Tensor) -> th.Tensor:
            outputs = dueling_sum(outputs.unflatten(1, (10, -1)))
            return outputs.softmax(dim=2) if rainbow else outputs.squeeze(2)

    envs = DummyVectorEnv([lambda: wrap_deepmind(gym.make("ale_py:MsPacmanNoFrameskip-v4"))])
    network, linear = DQNet(4, 84, 84, 9), NoisyLinear if rainbow else th.nn.Linear
    network.net[1], network.net[-1] = linear(3136, 512), linear(512, 10 * (51 if rainbow else 1))
    network.net.append(Dueling())
    acting = {
        "model": ScaledObsInputActionReprNet(network),
        "action_space": gym.spaces.Discrete(9),
        "eps_training": 0.01,
    }
    learning = {"optim": AdamOptimizerFactory(lr=1e-4), "n_step_return_horizon": 3, "target_update_freq": 250}
    if rainbow:
        dqn = RainbowDQN(policy=C51Policy(**acting), **learning)
    else:
        dqn = DQN(policy=DiscreteQLearningPolicy(**acting), huber_loss_delta=1.0, **learning)
    buffer = PrioritizedVectorReplayBuffer(
        100_000, 1, alpha=0.6, beta=0.4, ignore_obs_next=True, save_only_last_obs=True, stack_num=4
    )
    collector = Collector(dqn, envs, buffer, exploration_noise=True)
    collector.collect(n_step=500, random=True, reset_before_collect=True)
    with policy_within_training_step(dqn.policy):
        return 4 / seconds_per_call(lambda: (collector.collect(n_step=4), dqn.update(buffer, 32)), SECONDS)


def zoo_command_seconds(algo: str, *options: str) -> float:
    """The zoo's own CartPole recipe for DQN."""
    from importlib.resources import files

    task = ("--algo", algo, "--env", "CartPole-v1", "--seed", "0", "-n", "20000")
    recipes = str(files("rl_zoo3") / "hyperparams" / "dqn.yml")
    with tempfile.TemporaryDirectory() as folder:
        return zoo_train_seconds(*task, "-conf", recipes, "-f", folder, *options)


def speeds(workload: str, peers: dict[str, str], fp32: bool = False, **kwargs: Any) -> dict[str, Any]:
    contenders = peers | {"off": "off", "on": "on"}
    measures = {name: partial(steps_per_second, library, workload, **kwargs) for name, library in contenders.items()}
    return measures | {f"{name}, fp32": partial(measures[name], precision="fp32") for name in ("off", "on") if fp32}


def ours_on_atari(**kwargs: Any) -> dict[str, Any]:
    measure = partial(steps_per_second, "off", "atari", **kwargs)
    return {"ours": measure, "ours, fp32": partial(measure, precision="fp32")}


def sharing(workload: str) -> Table:
    alone = partial(steps_per_second, "on", workload, n_threads=1)
    return Table("steps/s", {"alone, one thread": alone, "two at once": partial(two_at_once, "on", workload)})


RAINBOW = {"double_q": True, "dueling": True, "n_steps": 3, "prioritized": True, "head": "categorical", "noisy": True}
OFF_IN_THE_ZOO = ("-params", *(f"{name}:{value!r}" for name, value in OFF.items()))
TABLES = {
    "atari": Table("steps/s", speeds("atari", {"SB3": SB3}, fp32=True) | {"Tianshou": tianshou_atari}),
    "rainbow": Table("steps/s", {"Tianshou": partial(tianshou_atari, rainbow=True)} | ours_on_atari(**RAINBOW)),
    "quantile": Table(
        "steps/s", {"QRDQN": partial(steps_per_second, "sb3_contrib", "atari")} | ours_on_atari(head="quantile")
    ),
    "lake": Table("steps/s", speeds("lake", {"SB3": SB3}, fp32=True)),
    "cartpole": Table("steps/s", speeds("cartpole", {"SB3": SB3, "SBX": "sbx"})),
    "cartpole-zoo": Table("steps/s", speeds("cartpole-zoo", {"SB3": SB3, "SBX": "sbx"})),
    "cartpole-8-envs": Table("steps/s", speeds("cartpole", {"SB3": SB3}, n_envs=8)),
    "cartpole-64-envs": Table("steps/s", speeds("cartpole", {"SB3": SB3}, n_envs=64)),
    "dict": Table("steps/s", speeds("dict", {"SB3": SB3})),
    "two-cartpoles": sharing("cartpole-zoo"),
    "two-ataris": sharing("atari"),
    "zoo-command": Table(
        "seconds",
        {"SB3": partial(zoo_command_seconds, "dqn"), "off": partial(zoo_command_seconds, "dqnplus", *OFF_IN_THE_ZOO)},
        more_is_better=False,
    ),
}
