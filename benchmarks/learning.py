"""The speed of `learn()`, once updates have begun."""

import tempfile
import time
from functools import partial
from typing import Any

from benchmarks import tianshou_peer
from benchmarks.harness import SECONDS, Benchmark, new_processes, zoo_train_seconds
from benchmarks.workloads import OFF, make_model

SB3 = "stable_baselines3"


def steps_per_second(library: str, workload: str, warm_up: float = 1.0, **kwargs: Any) -> float:
    return pace(make_model(library, workload, learning_starts=500, **kwargs), warm_up)


def pace(model: Any, warm_up: float, seconds: float = SECONDS, clock: Any = time.perf_counter) -> float:
    """Steps for each second of `clock`, from `warm_up` seconds after the first update."""
    from stable_baselines3.common.callbacks import BaseCallback

    class Stopwatch(BaseCallback):
        """Notes the time and step between rollouts, from the first update on."""

        def _init_callback(self) -> None:
            self.marks: list[tuple[float, float, int]] = []

        def _on_rollout_start(self) -> None:
            if self.model._n_updates:
                self.marks.append((time.perf_counter(), clock(), self.model.num_timesteps))

        def _on_step(self) -> bool:
            return not self.marks or self.marks[-1][0] - self.marks[0][0] < warm_up + seconds

    stopwatch = Stopwatch()
    model.learn(10**9, stopwatch)
    _, start, first_step = next(mark for mark in stopwatch.marks if mark[0] >= stopwatch.marks[0][0] + warm_up)
    _, end, last_step = stopwatch.marks[-1]
    return (last_step - first_step) / (end - start)


def two_at_once(library: str, workload: str, **kwargs: Any) -> float:
    """The slower of two runs. Both are past their start-up for the whole of each other's warm-up and timing."""
    with new_processes(2) as pool:
        runs = [pool.submit(steps_per_second, library, workload, warm_up=2.5, **kwargs) for _ in range(2)]
        return min(run.result() for run in runs)


def zoo_command_seconds(algo: str, *options: str) -> float:
    """The zoo's own CartPole recipe for DQN."""
    from importlib.resources import files

    task = ("--algo", algo, "--env", "CartPole-v1", "--seed", "0", "-n", "20000")
    recipes = str(files("rl_zoo3") / "hyperparams" / "dqn.yml")
    with tempfile.TemporaryDirectory() as folder:
        return zoo_train_seconds(*task, "-conf", recipes, "-f", folder, *options)


def speeds(workload: str, peers: dict[str, str], **kwargs: Any) -> dict[str, Any]:
    contenders = peers | {"Off": "off", "On": "on"}
    return {name: partial(steps_per_second, library, workload, **kwargs) for name, library in contenders.items()}


def ours_on_atari(**kwargs: Any) -> dict[str, Any]:
    return {"Ours": partial(steps_per_second, "off", "atari", **kwargs)}


def sharing(workload: str) -> dict[str, Any]:
    alone = partial(steps_per_second, "on", workload, n_threads=1)
    return {"Alone, one thread": alone, "Two at once": partial(two_at_once, "on", workload)}


def _with_other_tricks(trick: str, measure: Any) -> Any:
    from sb3_dqnplus.config import TRICKS

    return measure(accelerate=[name for name in TRICKS if name != trick])


def without(trick: str, measure: Any) -> dict[str, Any]:
    return {"Without": partial(_with_other_tricks, trick, measure), "With": measure}


ATARI = "Atari: Nature CNN, batch 32 every 4 steps"
RAINBOW = {"double_q": True, "dueling": True, "n_steps": 3, "prioritized": True, "head": "categorical", "noisy": True}
OFF_IN_THE_ZOO = ("-params", *(f"{name}:{value!r}" for name, value in OFF.items()))
PEERS, FLAT_PEERS = {"SB3": SB3}, {"SB3": SB3, "SBX": "sbx"}
TRAINING = {
    "atari": (ATARI, speeds("atari", PEERS) | tianshou_peer.contender("atari")),
    "lake": ("Frozen Lake crop, batch 128 every step", speeds("lake", PEERS)),
    "dict": ("Dict of an image and a vector", speeds("dict", PEERS)),
    "cartpole": ("CartPole, batch 128 every 4 steps", speeds("cartpole", FLAT_PEERS)),
    "cartpole-8-envs": ("The same with 8 envs", speeds("cartpole", PEERS, n_envs=8)),
    "cartpole-64-envs": ("The same with 64 envs", speeds("cartpole", PEERS, n_envs=64)),
    "cartpole-sb3": ("CartPole, SB3's batch of 32", speeds("cartpole", FLAT_PEERS, batch_size=32)),
    "cartpole-zoo": ("CartPole, the zoo's DQN recipe", speeds("cartpole-zoo", FLAT_PEERS)),
}
# Each trick, and a workload that it is for.
TRICKS = {
    "tape": ("CartPole", partial(steps_per_second, "on", "cartpole")),
    "adam_kernel": ("CartPole", partial(steps_per_second, "on", "cartpole")),
    "fused_adam": ("Atari", partial(steps_per_second, "on", "atari")),
    "channels_last": ("Atari with Impala", partial(steps_per_second, "on", "impala", batch_size=32, train_freq=4)),
    "bf16": ("Atari", partial(steps_per_second, "on", "atari")),
    "heap": ("Atari", partial(steps_per_second, "on", "atari")),
    "distinct_images": ("Frozen Lake", partial(steps_per_second, "on", "lake")),
    "threads": ("two Atari runs at once", partial(two_at_once, "on", "atari")),
}
BENCHMARKS = {
    **{name: Benchmark("training", *row) for name, row in TRAINING.items()},
    "rainbow": Benchmark("rainbow", "All of Rainbow", tianshou_peer.contender("rainbow") | ours_on_atari(**RAINBOW)),
    "quantile": Benchmark(
        "rainbow",
        "200 quantiles, and nothing else on",
        {"sb3-contrib": partial(steps_per_second, "sb3_contrib", "atari")} | ours_on_atari(head="quantile"),
    ),
    "two-cartpoles": Benchmark("sharing", "CartPole, the zoo's DQN recipe", sharing("cartpole-zoo")),
    "two-ataris": Benchmark("sharing", "Atari", sharing("atari")),
    "zoo-command": Benchmark(
        "command",
        "20,000 steps of the zoo's CartPole recipe",
        {"SB3": partial(zoo_command_seconds, "dqn"), "Off": partial(zoo_command_seconds, "dqnplus", *OFF_IN_THE_ZOO)},
    ),
    **{
        trick: Benchmark("tricks", f"`{trick}`, on {workload}", without(trick, measure))
        for trick, (workload, measure) in TRICKS.items()
    },
}
