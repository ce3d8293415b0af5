"""Lets the `Monitor`s of one vector env record the episodes that its copies play in other processes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from stable_baselines3.common import monitor
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, subproc_vec_env, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from sb3_dqnplus.vec_envs import visits


def is_monitored(envs: VecEnv) -> bool:
    return is_vecenv_wrapped(envs, VecMonitor) or (visits.can_visit(envs) and all(envs.env_is_wrapped(Monitor)))


def monitored(envs: VecEnv) -> VecEnv:
    return envs if is_monitored(envs) else VecMonitor(envs)


def built_without_files(make: Callable[[], Any]) -> Any:
    """A copy's Monitor would empty the file that the original writes. So would one in a worker of `SubprocVecEnv`."""

    def for_worker(inner: Callable[[], Any]) -> CloudpickleWrapper:
        return CloudpickleWrapper(partial(built_without_files, inner))

    with (
        patch.object(monitor, "ResultsWriter", lambda *_, **__: None),
        patch.object(subproc_vec_env, "CloudpickleWrapper", for_worker),
    ):
        return make()


def record(envs: VecEnv, index: int, episode: dict[str, Any]) -> None:
    """Count `episode` as if env `index` had just ended it."""
    if outer := unwrap_vec_wrapper(envs, VecMonitor):
        outer.episode_count += 1
        _write(outer, episode)
    if visits.can_visit(envs):
        visits.visit(envs, index, _record_in, episode)


def _record_in(env: Any, episode: dict[str, Any]) -> None:
    if isinstance(own := unwrap_wrapper(env, Monitor), Monitor):
        own.episode_returns.append(episode["r"])
        own.episode_lengths.append(episode["l"])
        own.episode_times.append(time.time() - own.t_start)
        own.total_steps += episode["l"]
        _write(own, episode)


def _write(own: Any, episode: dict[str, Any]) -> None:
    if writer := own.results_writer:
        row = {name: episode.get(name) for name in writer.logger.fieldnames}
        writer.write_row(row | {"t": round(time.time() - own.t_start, 6)})
