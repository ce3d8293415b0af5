"""Learning from logs beside d3rlpy, and from demonstrations: `python -m benchmarks.offline --help`.

d3rlpy needs an older gymnasium, so it runs under the Python in D3RLPY_PYTHON.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.box2d.lunar_lander import heuristic

from benchmarks.harness import ROOT
from benchmarks.results import data
from benchmarks.suite.runs import score
from benchmarks.suite.tasks import TASKS
from sb3_dqnplus import DQNPlus

N_LOGGED_STEPS, N_UPDATES = 20_000, 10_000
RULES: dict[str, Callable[[Any, np.ndarray], int]] = {
    "CartPole": lambda _, obs: int(obs @ [0.02, 0.1, 1, 0.5] > 0),
    "LunarLander": heuristic,
}
# The share of random actions, of which each episode draws one.
QUALITIES = {"poor": [0.7], "mixed": [0.0, 0.35, 0.7, 1.0], "expert": [0.0]}


def play(env: gym.Env, act: Callable[[Any], Any], seed: int) -> dict[str, Any]:
    observations, steps = [env.reset(seed=seed)[0]], []
    while not (steps and any(steps[-1][2:])):
        observation, *outcome, _ = env.step(action := act(observations[-1]))
        observations.append(observation)
        steps.append((action, *outcome))
    columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
    return {"observations": np.array(observations)} | {name: np.array(column) for name, column in columns}


def logs(name: str, quality: str, seed: int) -> list[dict[str, Any]]:
    env, rng, episodes = TASKS[name].make(), np.random.default_rng(seed), []
    while sum(len(each["rewards"]) for each in episodes) < N_LOGGED_STEPS:
        share = rng.choice(QUALITIES[quality])

        def act(obs: np.ndarray, share: float = share) -> int:
            return int(rng.integers(env.action_space.n)) if rng.random() < share else RULES[name](env.unwrapped, obs)

        episodes.append(play(env, act, int(rng.integers(2**31))))
    return episodes


class D3rlpyAgent:
    """Trains in a process of its own, which then answers each observation with an action."""

    def __init__(self, algorithm: str, episodes: list[dict[str, Any]], seed: int) -> None:
        python = os.path.abspath(os.environ["D3RLPY_PYTHON"])
        command = [python, "-m", "benchmarks.d3rlpy_peer", algorithm, str(N_UPDATES), str(seed)]
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.seconds = self._ask([{name: column.tolist() for name, column in each.items()} for each in episodes])

    def _ask(self, question: Any) -> Any:
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def predict(self, observation: np.ndarray, state: None, deterministic: bool) -> tuple[int, None]:
        return self._ask(observation.tolist()), None

    def get_vec_normalize_env(self) -> None:
        return None

    def __del__(self) -> None:
        self._process.communicate()


def from_logs(task_name: str, contender: str, seed: int) -> dict[str, Any]:
    name, quality = task_name.split(", ")
    task, episodes = TASKS[name], logs(name, quality, seed)
    if contender == "Logs":
        return {"seconds": 0, "score": round(np.mean([each["rewards"].sum() for each in episodes]), 1)}
    if contender == "DQNPlus":
        env, start = task.make(), time.process_time()
        model = DQNPlus.from_spaces("MlpPolicy", env.observation_space, env.action_space, seed=seed)
        model.add_episodes(episodes).learn_offline(N_UPDATES)
        seconds = time.process_time() - start
    else:
        seconds = (model := D3rlpyAgent(contender, episodes, seed)).seconds
    return {"seconds": round(seconds, 1), "score": round(score(task, model), 1)}


def main() -> None:
    tasks, contenders = [", ".join(each) for each in product(RULES, QUALITIES)], ["Logs", "BC", "CQL", "DQNPlus"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--seeds", type=int, nargs="+", default=(2, 3, 4, 5, 6))
    args = parser.parse_args()
    th.set_num_threads(1)
    for seed, task, contender in product(args.seeds, args.tasks, args.contenders):
        data.record("offline", task, contender, seed, **from_logs(task, contender, seed))


if __name__ == "__main__":
    main()
