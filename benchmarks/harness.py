"""What every benchmark shares. Libraries are imported inside measurements, so each process loads only its own."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Table(NamedTuple):
    """Each contender returns one figure, or a figure for each row. Ratios say how much better it is than the first."""

    unit: str
    contenders: dict[str, Callable[[], float | dict[str, float]]]
    more_is_better: bool = True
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


def zoo_train_seconds(*options: str) -> float:
    """From typing `python -m rl_zoo3.train` at the project's root to the saved model."""
    command = [sys.executable, "-m", "rl_zoo3.train", *options]
    start = time.perf_counter()
    subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
