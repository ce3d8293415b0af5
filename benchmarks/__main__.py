"""Measure DQNPlus and its peers in turn, each in a fresh process, and print medians and ratios as Markdown."""

import argparse
import statistics
from collections import defaultdict

from benchmarks import learning, memory, parts
from benchmarks.harness import Table, in_new_process

TABLES = learning.TABLES | parts.TABLES | memory.TABLES


def report(name: str, table: Table, n_rounds: int) -> None:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(n_rounds if table.is_timed else 1):  # Taking turns spreads any drift of the machine over everyone.
        for contender, measure in table.contenders.items():
            result = in_new_process(measure)
            for row, value in (result if isinstance(result, dict) else {name: result}).items():
                samples[row][contender].append(value)

    print(f"\n| {table.unit} | " + " | ".join(table.contenders) + " |\n" + "|---" * (len(table.contenders) + 1) + "|")
    for row, values_of in samples.items():
        medians = {contender: statistics.median(values) for contender, values in values_of.items()}
        baseline = next(iter(medians.values()))
        cells = dict.fromkeys(table.contenders, "")
        for number, (contender, median) in enumerate(medians.items()):
            cells[contender] = f"{median:,.0f}" if abs(median) >= 100 else f"{median:.3g}"
            if number:
                cells[contender] += f" ({median / baseline if table.more_is_better else baseline / median:.2f}x)"
        print(f"| {row} | " + " | ".join(cells.values()) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"by default all of: {', '.join(TABLES)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no such tables: {sorted(unknown)}")
    for name in args.tables or TABLES:
        report(name, TABLES[name], args.rounds)


if __name__ == "__main__":
    main()
