"""Chooses how many threads torch uses while learning.

Torch's threads spin as they wait for each other. With more of them than free cores, a run slows tenfold or worse.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import psutil
import torch as th
from threadpoolctl import threadpool_limits

SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_OF_ONE_LOOK = 0.2
# Weights times batch size, below which a second thread costs an MLP more than it saves.
LEAST_SHARED_WORK = 10_000_000


def _user_has_chosen() -> bool:
    # Torch's two thread pools start at the same size, and `set_num_threads` changes only one.
    in_code = th.get_num_threads() != th.get_num_interop_threads()
    return in_code or bool(os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"})


class ThreadBudget:
    """Keeps torch to the cores that other processes leave free."""

    def __init__(self) -> None:
        self._most = 1
        self._last_look = self._look()
        self._free_cores = float(th.get_num_interop_threads())

    @contextmanager
    def applied(self, n_threads: int | None, work: float, uses_numpy: bool = False) -> Iterator[None]:
        """Use `n_threads` if given, else the user's own setting, else what suits `work`. Restore the setting after."""
        original = th.get_num_threads()
        if n_threads is None and not _user_has_chosen():
            self._most = original if work >= LEAST_SHARED_WORK else 1
            self._last_look = self._look()
            th.set_num_threads(self._fitting(self._most))
        else:
            th.set_num_threads(n_threads or original)
        try:
            # Tapes multiply small matrices in NumPy, whose own threads would spin against torch's.
            with threadpool_limits(1, user_api="blas") if uses_numpy else nullcontext():
                yield
        finally:
            self._most = 1
            th.set_num_threads(original)

    def steady_choice(self, work: float) -> int | None:
        """One number of threads for a whole run, or None if the user has chosen."""
        if _user_has_chosen():
            return None
        if work < LEAST_SHARED_WORK:
            return 1
        self._last_look = self._look()
        time.sleep(SECONDS_OF_ONE_LOOK)
        self._measure()
        return self._fitting(th.get_num_threads())

    def adjust(self) -> None:
        """Follow the load on the machine. Cheap enough to call before every update."""
        if self._most > 1 and time.monotonic() - self._last_look[0] > SECONDS_BETWEEN_LOOKS:
            self._measure()
            th.set_num_threads(self._fitting(self._most))

    def _measure(self) -> None:
        (start, available_before), self._last_look = self._last_look, self._look()
        self._free_cores = (self._last_look[1] - available_before) / (self._last_look[0] - start)

    def _fitting(self, most: int) -> int:
        return max(1, min(most, round(self._free_cores)))

    @staticmethod
    def _look() -> tuple[float, float]:
        """The time, and all the core-seconds so far that were idle or ours."""
        cores = psutil.cpu_times()
        return time.monotonic(), cores.idle + getattr(cores, "iowait", 0) + time.process_time()
