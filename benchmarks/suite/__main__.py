"""Run the bare defaults beside their peers, a run to each core, and keep the results in docs/data."""

import argparse
import os
from concurrent.futures import as_completed
from itertools import product

from benchmarks.harness import new_processes
from benchmarks.results import data
from benchmarks.suite import runs
from benchmarks.suite.tasks import SET_ASIDE, SPACES, SUITE, TASKS

SEEDS = (2, 3, 4, 5, 6)  # The defaults were chosen with seed 1 and seeds from 100.
CLASSIC = ["CartPole", "Acrobot", "MountainCar", "LunarLander"]
# Each study's data file, its kind of run, its tasks and its contenders.
STUDIES = {
    "defaults": ("suite", runs.train, [*SUITE, *SET_ASIDE], ["Random", "DQNPlus", "SB3 DQN", "SB3 PPO"]),
    "ablation": ("suite", runs.train, list(SUITE), ["Random", "DQNPlus", *runs.CHANGES]),
    "spaces": ("spaces", runs.train, list(SPACES), ["Random", "DQNPlus", "Peer"]),
    "race": ("race", runs.race, CLASSIC, ["DQNPlus", "SB3 DQN", "SB3 PPO", "SBX DQN", "SBX PPO"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="by default, all in the study")
    parser.add_argument("--contenders", nargs="+", help="by default, all in the study")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count(), help="runs at a time")
    args = parser.parse_args()
    name, run, tasks, contenders = STUDIES[args.study]
    if unknown := set(args.contenders or ()) - set(contenders):
        parser.error(f"{args.study} has {contenders}, not {sorted(unknown)}")
    keys = [
        (task, contender, seed)
        for seed, task, contender in product(args.seeds, args.tasks or tasks, args.contenders or contenders)
        if contender != "Random" or seed == args.seeds[0]
    ]
    with new_processes(args.jobs) as pool:
        started = {pool.submit(run, *key): key for key in keys}
        for finished in as_completed(started):
            if not finished.exception():  # One run's failure must not lose the others' results.
                data.record(name, *started[finished], **finished.result())
    for finished in started:
        finished.result()


if __name__ == "__main__":
    main()
