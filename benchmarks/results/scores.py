"""Train through rl-zoo3's own command, time it, and score each final model."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from rl_zoo3.utils import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness import zoo_train_seconds
from benchmarks.results import atari, data
from benchmarks.results.studies import STUDIES, Run
from sb3_dqnplus.envs.lake_odds import success_probability
from sb3_dqnplus.zoo.zoo_run import ZooRun

N_SCORING_ENVS = 20
SHORTEST_PATHS = {"FrozenLakeCropNoSlip-v0": 6}  # Any longer path counts as a failure.


def final_figures(model: Any, env_id: str, settings: Path) -> dict[str, float]:
    """A lake's exact probability of success, or else the mean real score of greedy games."""
    if env_id.startswith("FrozenLakeCrop"):
        lake = gym.make(env_id, max_episode_steps=SHORTEST_PATHS.get(env_id))
        return {"score": round(success_probability(model, lake), 4), "standard_error": 0.0}
    recipe, statistics = get_saved_hyperparams(str(settings), norm_reward=False, test_mode=True)
    env_kwargs = ZooRun(settings.parent).args["env_kwargs"]
    envs = create_test_env(env_id, N_SCORING_ENVS, statistics, 0, None, False, recipe, env_kwargs, DummyVecEnv)
    scores, stalled = atari.play(model, envs, env_id)
    error = np.std(scores) / len(scores) ** 0.5
    return {
        "score": round(np.mean(scores), 4),
        "standard_error": round(error, 2),
        "games": len(scores),
        "stalled": stalled,
    }


def training_curve(folder: Path) -> str:
    """The mean score of the games that ended in each equal part of the run."""
    games = load_results(str(folder))
    steps = games["l"].cumsum()
    parts = (steps - 1) * data.N_CURVE_POINTS // steps.max()
    means = games["r"].groupby(parts).mean().reindex(range(data.N_CURVE_POINTS))
    return " ".join(f"{mean:.4g}" for mean in means)


def measure(run: Run, seed: int, folder: str) -> dict[str, Any]:
    seconds = zoo_train_seconds(
        "--algo", run.algo, "--env", run.env_id, "--seed", str(seed), "-f", folder, *run.options
    )
    saved = max(Path(folder).glob(f"{run.algo}/*/{run.env_id.replace('/', '-')}.zip"), key=os.path.getmtime)
    model = ALGOS[run.algo].load(saved, buffer_size=1)
    return {
        "steps": model.num_timesteps,
        "threads": th.get_num_threads(),
        "seconds": round(seconds, 1),
        **final_figures(model, run.env_id, saved.with_suffix("")),
        "curve": training_curve(saved.parent),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--tasks", nargs="+", help="env ids; by default, all in the study")
    parser.add_argument("--contenders", nargs="+", help="by default, all in the study")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, those of each run")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the logs and models here")
    args = parser.parse_args()
    runs = [
        run
        for run in STUDIES[args.study]
        if run.env_id in (args.tasks or [run.env_id]) and run.contender in (args.contenders or [run.contender])
    ]
    if not runs:
        parser.error(f"{args.study} has only {[(run.env_id, run.contender) for run in STUDIES[args.study]]}")
    for run in runs:
        for seed in args.seeds or run.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                figures = measure(run, seed, os.path.abspath(args.keep or scratch))
            data.record(args.study, run.env_id, run.contender, seed, **figures)


if __name__ == "__main__":
    main()
