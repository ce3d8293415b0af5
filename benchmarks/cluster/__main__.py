"""Race RLlib's DQN on a cluster of two hosts, and lose one of them in mid-run.

RLlib needs an older gymnasium, so it runs under the Python in RLLIB_PYTHON.
"""

import argparse
import json
import os
import sys

from benchmarks.cluster.hosts import cluster
from benchmarks.results import data

DRIVE = ("-m", "benchmarks.cluster.drivers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=("DQNPlus", "RLlib", "loss"))
    parser.add_argument("--seeds", type=int, nargs="+", default=(2, 3, 4, 5, 6))
    args = parser.parse_args()
    for name in args.runs:
        with cluster(os.path.abspath(os.environ["RLLIB_PYTHON"]) if name == "RLlib" else sys.executable) as run:
            if name == "loss":
                print(run(*DRIVE, "lose_the_worker", "0"))
                continue
            for seed in args.seeds:
                figures = json.loads(run(*DRIVE, "rllib" if name == "RLlib" else "ours", str(seed)))
                data.record("cluster", "CartPole", name, seed, **figures)


if __name__ == "__main__":
    main()
