"""Two network namespaces, joined by a cable and to nothing else, that run Ray. It needs Linux and root.

Left to itself, Ray listens on every interface and asks cloud metadata servers where it is.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT

HEAD, WORKER = "dqnplus-head", "dqnplus-worker"
ADDRESSES, PORT = {HEAD: "10.99.0.1", WORKER: "10.99.0.2"}, 6379


def _ip(command: str) -> str:
    return subprocess.check_output(["ip", *command.split()], text=True)


def lose(host: str) -> None:
    """As in a power cut: it sends no last packet."""
    _ip(f"-n {host} link set cable down")
    while pids := _ip(f"netns pids {host}").split():
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextmanager
def cluster(python: str) -> Iterator[Any]:
    """Yield a function that runs `python` with some arguments on the head, and returns the JSON that it prints."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # Or it asks those servers.
        variables = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        variables |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(home),
            "RAY_ADDRESS": f"{ADDRESSES[HEAD]}:{PORT}",
        }

        def run(*arguments: str, host: str = HEAD) -> str:
            # Ray's daemons would hold a pipe open.
            with tempfile.TemporaryFile("w+") as output:
                command = ["ip", "netns", "exec", host, python, *arguments]
                subprocess.run(command, env=variables, cwd=home, stdout=output, check=True)
                output.seek(0)
                return next((line for line in output if line.startswith("{")), "")

        for host in ADDRESSES:
            _ip(f"netns add {host}")
            stack.callback(_ip, f"netns delete {host}")
        _ip(f"link add cable netns {HEAD} type veth peer name cable netns {WORKER}")
        for host, address in ADDRESSES.items():
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(f"-n {host} {command}")
            stack.callback(lose, host)
        run("-m", "ray.scripts.scripts", "get-auth-token", "--generate")
        for host, address in ADDRESSES.items():
            start = (
                f"-m ray.scripts.scripts start --node-ip-address {address} --num-cpus 2 --object-store-memory {2**28}"
            )
            role = f"--head --port {PORT} --include-dashboard false --disable-usage-stats"
            run(*start.split(), *(role if host == HEAD else f"--address {ADDRESSES[HEAD]}:{PORT}").split(), host=host)
        yield run
