"""The pace of runs with `n_actors`, and how much one learner can take in."""

import argparse
import os
import tempfile
import time
from functools import partial
from typing import Any

from benchmarks.harness import Benchmark
from benchmarks.learning import pace
from benchmarks.simulators import SECONDS_A_RESET, SECONDS_A_STEP, Slow
from benchmarks.workloads import OFF, atari_envs

N_SIMULATORS, EPISODE_LENGTHS = 8, (25, 100, 400)
# SB3's own algorithm, with an update for every four steps.
ALIKE: dict[str, Any] = {"batch_size": 128, "learning_starts": 0, "seed": 0, "exploration_fraction": 1e-12}


def _seconds_an_episode(length: int) -> float:
    return length * SECONDS_A_STEP + SECONDS_A_RESET


def combined_pace(length: int) -> float:
    return N_SIMULATORS * length / _seconds_an_episode(length)


def on_slow_simulators(length: int, has_actors: bool) -> float:
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from sb3_dqnplus import DQNPlus

    if has_actors:
        model = DQNPlus("MlpPolicy", partial(Slow, length), n_actors=N_SIMULATORS, train_freq=4, **OFF | ALIKE)
    else:
        envs = make_vec_env(
            partial(Slow, length), N_SIMULATORS, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
        )
        model = DQN("MlpPolicy", envs, train_freq=1, gradient_steps=N_SIMULATORS // 4, **ALIKE)
    episode = _seconds_an_episode(length)
    return pace(model, warm_up=2, seconds=episode * round(9 / episode))  # Whole episodes have their share of resets.


def atari_recipe(n_cores: int, n_actors: int) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:n_cores])
    from rl_zoo3.exp_manager import ExperimentManager

    changes = {"n_actors": n_actors, "learning_starts": 1000, "exploration_fraction": 1e-12}
    with tempfile.TemporaryDirectory() as folder:
        options = {"hyperparams": changes, "eval_freq": -1, "verbose": 0}
        manager = ExperimentManager(argparse.Namespace(), "dqnplus", "ALE/MsPacman-v5", folder, **options)
        return pace(manager.setup_experiment()[0], warm_up=3, seconds=10)


def intake(has_images: bool, n_envs: int, updates: bool) -> float:
    """By the learner's own processor time, so that it does not matter how fast this machine's actors are."""
    from stable_baselines3.common.env_util import make_vec_env

    from sb3_dqnplus import DQNPlus

    make = partial(atari_envs, n_envs=n_envs) if has_images else partial(make_vec_env, "CartPole-v1", n_envs)
    model = DQNPlus("CnnPolicy" if has_images else "MlpPolicy", make, n_actors=1, n_threads=1, seed=0)
    if not updates:
        model._n_updates, model.train = 1, lambda **_: None
    return pace(model, warm_up=1, clock=time.process_time)


BENCHMARKS = {
    **{
        f"slow-simulator-{length}": Benchmark(
            "slow_simulator",
            f"Episodes of {length} steps",
            {
                "SB3 with `SubprocVecEnv`": partial(on_slow_simulators, length, has_actors=False),
                "Eight actors": partial(on_slow_simulators, length, has_actors=True),
                "Their combined pace": partial(combined_pace, length),
            },
        )
        for length in EPISODE_LENGTHS
    },
    "atari-cores": Benchmark(
        "atari_cores",
        "The recipe for `ALE/MsPacman-v5`",
        {
            "One core": partial(atari_recipe, 1, 0),
            "Two cores, no actor": partial(atari_recipe, 2, 0),
            "Two cores, one actor": partial(atari_recipe, 2, 1),
        },
    ),
    **{
        f"intake-{kind}-{n_envs}": Benchmark(
            "intake",
            f"{name}, {n_envs} env{'s' * (n_envs > 1)} an actor",
            {
                "With no updates": partial(intake, kind == "images", n_envs, updates=False),
                "With the default updates": partial(intake, kind == "images", n_envs, updates=True),
            },
        )
        for kind, name, n_envs in (
            ("vectors", "CartPole", 1),
            ("vectors", "CartPole", 32),
            ("images", "Atari, 4x84x84", 1),
        )
    },
}
