"""Measure DQNPlus and its peers in turn, each in a fresh process. Keep the figures in docs/data, and print them."""

import argparse
from collections import defaultdict

from benchmarks import actors, gpu, learning, memory, parts, spaces
from benchmarks.harness import Benchmark, in_new_process
from benchmarks.results import speeds

ON_CPU = learning.BENCHMARKS | parts.BENCHMARKS | memory.BENCHMARKS | spaces.BENCHMARKS | actors.BENCHMARKS
BENCHMARKS = ON_CPU | gpu.BENCHMARKS


def measure(benchmark: Benchmark, n_rounds: int) -> speeds.Rounds:
    rounds: speeds.Rounds = defaultdict(list)
    for _ in range(n_rounds if benchmark.is_timed else 1):  # Taking turns spreads the machine's drift over everyone.
        for contender, function in benchmark.contenders.items():
            result = in_new_process(function)
            for row, value in (result if isinstance(result, dict) else {benchmark.row: result}).items():
                rounds[row, contender].append(value)
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(BENCHMARKS)}. By default, all that need no GPU")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no such benchmarks: {sorted(unknown)}")
    for name in args.names or ON_CPU:
        table, rounds = BENCHMARKS[name].table, measure(BENCHMARKS[name], args.rounds)
        print(speeds.record(table, rounds), flush=True)


if __name__ == "__main__":
    main()
