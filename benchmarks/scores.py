"""Train recipes through rl-zoo3's own command, time it, and score each final model."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.envs.lake_odds import success_probability


def score(model: DQNPlus, env_id: str, n_games: int) -> str:
    if env_id.startswith("FrozenLakeCrop"):
        return f"exact chance of success {success_probability(model, gym.make(env_id)):.4f}"
    mean, deviation = evaluate_policy(model, make_vec_env(env_id, n_envs=10, seed=10_000), n_games)
    return f"mean of {n_games} greedy games {mean:.0f}, standard deviation {deviation:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed on to rl_zoo3.train.")
    parser.add_argument("env_ids", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--games", type=int, default=30)
    args, zoo_options = parser.parse_known_args()
    for env_id in args.env_ids:
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                command = ["-m", "rl_zoo3.train", "--algo", "dqnplus", "--env", env_id, "-P", "--seed", str(seed)]
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, *command, *zoo_options], cwd=folder, stdout=subprocess.DEVNULL, check=True
                )
                seconds = time.perf_counter() - start
                model = DQNPlus.load(next(Path(folder).glob(f"logs/dqnplus/*/{env_id}.zip")))
            print(f"{env_id}, seed {seed}: {seconds:.0f} s, {score(model, env_id, args.games)}", flush=True)


if __name__ == "__main__":
    main()
