"""Holds back Ctrl-C and SIGTERM until a run has reached a step at which it can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_dqnplus.vec_envs import visits

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Launchers such as `timeout` deliver one request twice. Only a later one means "do not wait".
SECONDS_OF_ECHO = 1.0


class Interrupts:
    def __init__(self) -> None:
        self.pending: int | None = None
        self._since = 0.0
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def held_back(self, envs: VecEnv) -> Iterator[None]:
        """On leaving, a signal that came meanwhile has its usual effect."""
        with ExitStack() as stack:
            stack.callback(self._release)
            if threading.current_thread() is threading.main_thread():  # No other may handle signals.
                for number in SIGNALS:
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        self._handlers[number] = signal.signal(number, self._note)
            # A terminal or a scheduler signals the workers too, and they must live until they are captured.
            for index in range(envs.num_envs if isinstance(envs.unwrapped, SubprocVecEnv) else 0):
                handlers = visits.visit(envs, index, _swap_handlers, [signal.SIG_IGN] * len(SIGNALS))
                stack.callback(_restore_worker, envs, index, handlers)
            yield
            if self.pending == signal.SIGTERM and self._handlers[signal.SIGTERM] == signal.SIG_DFL:
                envs.close()  # The process is about to die without ending its workers.

    def _note(self, number: int, _frame: Any) -> None:
        if self.pending is None:
            self.pending, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > SECONDS_OF_ECHO:
            self._release()

    def _release(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self.pending = self.pending, None
        if number is not None:
            signal.raise_signal(number)
            if signal.getsignal(number) == signal.SIG_DFL:  # A container's first process is immune to it.
                raise SystemExit(128 + number)


def _swap_handlers(_env: Any, handlers: list[Any]) -> list[Any]:
    return [signal.signal(number, handler) for number, handler in zip(SIGNALS, handlers, strict=True)]


def _restore_worker(envs: VecEnv, index: int, handlers: list[Any]) -> None:
    with suppress(OSError, EOFError):  # Its death may be why the run has ended.
        visits.visit(envs, index, _swap_handlers, handlers)
