"""Hosts an actor on the Ray cluster that the user has connected to. Ray places it, reaches it and restarts it."""

import os
from concurrent.futures import Future
from typing import Any

from sb3_dqnplus.distributed.worker import Worker


def _imported_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "`actor_backend='ray'` needs Ray: install sb3_dqnplus with its `ray` extra."
        ) from error
    return ray


def join_named_cluster() -> None:
    """For a command, which has no script to call `ray.init`. The address "local" would start a cluster."""
    if (address := os.environ.get("RAY_ADDRESS")) and address != "local":
        _imported_ray().init(address, ignore_reinit_error=True)


def connected_ray() -> Any:
    """Any other use of Ray would start a cluster if there were none."""
    ray = _imported_ray()
    if not ray.is_initialized():
        raise ValueError(
            "`actor_backend='ray'` needs a cluster, and never starts one. Call `ray.init(address='auto')` before "
            "`learn`, or under rl-zoo3 set RAY_ADDRESS. For actors on this machine, leave `actor_backend` out."
        )
    return ray


class RayHost:
    """:param options: For Ray's `options`, such as the resources that an actor needs."""

    def __init__(self, options: dict[str, Any] | None) -> None:
        self._ray = connected_ray()
        options = {"num_cpus": 1, "max_restarts": -1} | (options or {})
        self._worker = self._ray.remote(Worker).options(**options).remote()

    def submit(self, request: bytes, may_repeat: bool) -> Future[bytes]:
        return self._worker.handle.options(max_task_retries=-1 if may_repeat else 0).remote(request).future()

    def restart(self, is_hung: bool) -> None:
        if is_hung:
            self._ray.kill(self._worker, no_restart=False)

    def kill(self) -> None:
        self._ray.kill(self._worker)
