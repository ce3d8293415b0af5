"""Chooses how many threads torch uses while learning.

Torch's threads spin as they wait for each other. With more of them than free cores, a run slows tenfold or worse.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from threading import Lock

import torch as th
from threadpoolctl import ThreadpoolController

from sb3_dqnplus import machine
from sb3_dqnplus.config import AccelerationConfig

SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_OF_ONE_LOOK = 0.2
# Of a core, for it to get a thread.
LEAST_FREE_SHARE, LEAST_FREE_SHARE_BESIDE_ACTORS = 0.5, 0.9
# Torch does not say whether this is its default. If the user set it, it still holds as the most that we use.
THREADS_AT_IMPORT = th.get_num_threads()


def _user_has_chosen() -> bool:
    return th.get_num_threads() != THREADS_AT_IMPORT or bool(os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"})


def _look() -> tuple[float, float]:
    """The time, and all the core-seconds so far that were idle or ours."""
    return time.monotonic(), machine.idle_seconds() + time.process_time()


class _OneBlasThread:
    """Tapes multiply in NumPy, whose threads would spin against torch's. Only the outermost use takes any time."""

    def __init__(self) -> None:
        self._n_users, self._lock = 0, Lock()

    @cached_property
    def _blas(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_users:
                self._limits = self._blas.limit(limits=1)
            self._n_users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_users -= 1
            if not self._n_users:
                self._limits.restore_original_limits()


one_blas_thread = _OneBlasThread()


class ThreadBudget:
    """Keeps torch to the cores that this process may use and that other processes leave free."""

    def __init__(self, config: AccelerationConfig) -> None:
        self._config = config
        self._most = 1  # Above 1 only while the number follows the load.
        self.pinned: int | None = None
        self.may_pin, self._least_free_share = True, LEAST_FREE_SHARE

    @contextmanager
    def applied(
        self, is_small: bool, uses_numpy: bool, must_be_steady: bool, has_actors: bool = False
    ) -> Iterator[None]:
        """Use `n_threads` if given, else the user's own setting, else what suits the network. Restore it after.

        :param must_be_steady: Keep one number, for this call and later ones, since rounding depends on it.
        :param has_actors: Then nothing is steady, and a core that is only partly free is left to them.
        """
        original, must_be_steady = th.get_num_threads(), must_be_steady and self.may_pin and not has_actors
        self._least_free_share = LEAST_FREE_SHARE_BESIDE_ACTORS if has_actors else LEAST_FREE_SHARE
        n_threads = self._config.n_threads or (self.pinned if must_be_steady else None)
        if n_threads is None and self._config.uses("threads") and not _user_has_chosen():
            n_threads = 1 if is_small else min(original, machine.usable_cores())
            self._last_look = _look()
            if not must_be_steady:
                self._most = n_threads
            elif n_threads > 1:
                time.sleep(SECONDS_OF_ONE_LOOK)
                n_threads = self._free_cores(most=n_threads)
            self.pinned = n_threads if must_be_steady else None
        th.set_num_threads(n_threads or original)
        try:
            with one_blas_thread if uses_numpy else nullcontext():
                yield
        finally:
            self._most = 1
            th.set_num_threads(original)

    def adjust(self) -> None:
        """Follow the load on the machine. Cheap enough to call before every update."""
        if self._most > 1 and time.monotonic() - self._last_look[0] > SECONDS_BETWEEN_LOOKS:
            th.set_num_threads(self._free_cores(self._most))

    def _free_cores(self, most: int) -> int:
        """On average since the last look."""
        (start, available_then), self._last_look = self._last_look, _look()
        now, available = self._last_look
        return max(1, min(most, int((available - available_then) / (now - start) + 1 - self._least_free_share)))
