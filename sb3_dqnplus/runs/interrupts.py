"""Holds back Ctrl-C, SIGTERM and SIGHUP until a run has reached a step at which it can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_dqnplus.vec_envs import visits

SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# Launchers such as `timeout` deliver one request twice. Only a later one means "do not wait".
SECONDS_OF_ECHO = 1.0
# A scheduler may allow as little as half a minute, so a longer evaluation is given up, and made again on resuming.
SECONDS_OF_PATIENCE = 5.0

_worker_handlers: list[dict[int, Any]] = []  # They stay in the worker, as an env's own may not pickle.


class GivenUpError(Exception):
    """Ends work that a signal has waited too long for."""


class Interrupts:
    def __init__(self) -> None:
        self.pending: int | None = None
        self._since = 0.0
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def held_back(self, all_envs: list[VecEnv]) -> Iterator[None]:
        """On leaving, a signal that came meanwhile has its usual effect."""
        with ExitStack() as stack:
            stack.callback(self._release)
            self.take_over()
            # A terminal or a scheduler signals the workers too, and they must live until they are captured.
            parallel = [envs for envs in all_envs if isinstance(envs.unwrapped, SubprocVecEnv)]
            for envs in parallel:
                visits.visit_all(envs, _ignore_signals)
                stack.callback(_restore_workers, envs)
            with suppress(GivenUpError):
                yield
            if self.pending and self._handlers[self.pending] == signal.SIG_DFL:
                for envs in parallel:
                    envs.close()  # The process is about to die without ending its workers.

    def take_over(self) -> None:
        """Call it again now and then, as an env or a callback may have set a handler of its own since."""
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None, self._note):
                    self._handlers[number] = signal.signal(number, self._note)

    def give_up_if_overdue(self) -> None:
        if self.pending and time.monotonic() - self._since > SECONDS_OF_PATIENCE:
            raise GivenUpError

    def _note(self, number: int, _frame: Any) -> None:
        if self.pending is None:
            self.pending, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > SECONDS_OF_ECHO:
            self._release()

    def _release(self) -> None:
        while self._handlers:
            taken, handler = self._handlers.popitem()
            if signal.getsignal(taken) == self._note:
                signal.signal(taken, handler)
        number, self.pending = self.pending, None
        if number is not None:
            signal.raise_signal(number)
            if signal.getsignal(number) == signal.SIG_DFL:  # A container's first process is immune to it.
                raise SystemExit(128 + number)


def _ignore_signals(_env: Any) -> None:
    _worker_handlers.append({number: signal.signal(number, signal.SIG_IGN) for number in SIGNALS})


def _heed_signals(_env: Any) -> None:
    for number, handler in _worker_handlers.pop().items():
        if signal.getsignal(number) == signal.SIG_IGN and handler is not None:
            signal.signal(number, handler)


def _restore_workers(envs: VecEnv) -> None:
    for index in range(envs.num_envs):
        with suppress(OSError, EOFError):  # Its death may be why the run has ended.
            visits.visit(envs, index, _heed_signals)
