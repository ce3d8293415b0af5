"""What every benchmark shares. Libraries are imported inside measurements, so each process loads only its own."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 4.0
MICRO = 1e6


class Benchmark(NamedTuple):
    """Each contender returns its figure for `row` of `table`, or its figures for rows that it names."""

    table: str
    row: str
    contenders: dict[str, Callable[[], float | dict[str, float]]]
    is_timed: bool = True


def new_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def in_new_process(measure: Callable[[], Any]) -> Any:
    with new_processes(1) as pool:
        return pool.submit(measure).result()


def seconds_per_call(function: Callable[[], Any], seconds: float = 0.3) -> float:
    function()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        function()
        calls += 1
    return elapsed / calls


def peak_bytes() -> int:
    """The most resident memory that this process has had."""
    import resource  # Windows has none.

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux gives KiB.


def zoo_train_seconds(*options: str) -> float:
    """From typing `python -m rl_zoo3.train` at the project's root to the saved model."""
    command = [sys.executable, "-m", "rl_zoo3.train", *options]
    start = time.perf_counter()
    subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
