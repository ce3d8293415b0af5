"""Hosts an actor in a process of this machine."""

import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from sb3_dqnplus.distributed.worker import Worker

PRELOADED = f"{__package__}.preloaded"


class ProcessHost:
    """Threads do all the reading and writing, so that no stuck process can block the learner."""

    def __init__(self) -> None:
        self._launch()

    def _launch(self) -> None:
        # The platform's default, even if the user has chosen `fork`, which torch's threads do not survive.
        context: Any = multiprocessing.get_context(multiprocessing.get_all_start_methods()[0])
        context.set_forkserver_preload(["sb3_dqnplus.dqn_plus", PRELOADED])
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, dict(os.environ)), name="DQNPlus actor")
        # Else the process would run the user's script again. Its code travels by value instead.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self._process.start()
        finally:
            sys.modules["__main__"] = script
        far_end.close()
        self._writer, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def submit(self, request: bytes, may_repeat: bool) -> Future[bytes]:
        self._writer.submit(self._pipe.send_bytes, request)
        return self._reader.submit(self._read)

    def _read(self) -> bytes:
        # A simulator that the env has forked may hold the pipe open after the actor's death.
        if self._pipe in multiprocessing.connection.wait([self._pipe, self._process.sentinel]):
            with suppress(EOFError, OSError):
                return self._pipe.recv_bytes()
        multiprocessing.connection.wait([self._process.sentinel], timeout=1)
        raise ChildProcessError(f"its process ended with exit code {self._process.exitcode}")

    def restart(self, is_hung: bool) -> None:
        self.kill()
        self._launch()

    def kill(self) -> None:
        if os.name == "posix":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        for threads in (self._writer, self._reader):
            threads.shutdown(cancel_futures=True)
        self._process.join()
        self._pipe.close()


def _serve(pipe: Any, environment: dict[str, str]) -> None:
    os.environ.clear()  # A fork server has the variables of the time that it started.
    os.environ.update(environment)
    if os.name == "posix":
        # A group of its own is spared the terminal's Ctrl-C. When the learner dies, the shell's input ends, and it
        # kills the group: an env that is stuck in C code, and any simulator that the env has started.
        os.setsid()
        learner: Any = multiprocessing.parent_process()
        guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=learner.sentinel)  # noqa: F841
    import_module(PRELOADED)  # There may be no fork server, or one that the user started first.
    requests, worker, writer = SimpleQueue[bytes](), Worker(), ThreadPoolExecutor(1)
    threading.Thread(target=_receive, args=(pipe, requests), daemon=True).start()
    while True:  # Envs with a window need the main thread.
        writer.submit(pipe.send_bytes, worker.handle(requests.get()))


def _receive(pipe: Any, requests: SimpleQueue[bytes]) -> None:
    with suppress(EOFError, OSError):
        while True:
            requests.put(pipe.recv_bytes())
    os._exit(0)
