"""A copy of one of a run's envs as it was built, for a report to play in another process."""

import io
import os
import pickle
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import cloudpickle
import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor, ResultsWriter

from sb3_dqnplus.env_state.keeper import wrappers
from sb3_dqnplus.formats import pickles
from sb3_dqnplus.vec_envs import visits
from sb3_dqnplus.vec_envs.masks import VecCarryMasks
from sb3_dqnplus.vec_envs.plain import VecPlainObservations

LARGEST = 2**24
# A model and its report do the work of these by themselves.
NEEDLESS = (
    vec_env.VecNormalize,
    vec_env.VecMonitor,
    vec_env.VecTransposeImage,
    vec_env.VecCheckNan,
    vec_env.VecVideoRecorder,
    VecCarryMasks,
    VecPlainObservations,
)


class _SmallFile(io.BytesIO):
    @override
    def write(self, data: Any) -> int:
        if self.tell() + pickle.PickleBuffer(data).raw().nbytes > LARGEST:
            raise ValueError(f"it holds more than {LARGEST // 2**20} MB")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    @override
    def reducer_override(self, value: Any) -> Any:
        """The copy must not write to the run's log."""
        return (type(None), ()) if isinstance(value, ResultsWriter) else super().reducer_override(value)


def _pickled(env: gym.Env) -> list[bytes]:
    """The env itself, and gymnasium's recipe for it: whichever can be pickled."""
    candidates: list[Any] = [env]
    if spec := env.spec:
        own = tuple(each for each in spec.additional_wrappers if each.name != Monitor.__name__)
        candidates.append(replace(spec, additional_wrappers=own))
    pickled = []
    for candidate in candidates:
        with suppress(Exception):  # Pickling runs the env's own code.
            _Pickler(file := _SmallFile(), protocol=5).dump(candidate)
            pickled.append(file.getvalue())
    return pickled


def capture(envs: vec_env.VecEnv) -> dict[str, Any]:
    outer = [each for each in wrappers(envs) if not isinstance(each, NEEDLESS)]
    stacks = [each.stacked_obs.n_stack for each in outer if type(each) is vec_env.VecFrameStack]
    can_copy = visits.can_visit(envs) and len(stacks) == len(outer)
    return {
        "python": pickles.THIS_PYTHON,
        "script_folder": os.path.abspath(sys.path[0]),
        "candidates": visits.visit(envs, 0, _pickled) if can_copy else [],
        "stacks": stacks,
    }


def find_modules(path: Path) -> None:
    """Let what was beside the run's script be imported, as the env and the model may need it."""
    if (folder := pickle.loads(path.read_bytes())["script_folder"]) not in sys.path:
        sys.path.append(folder)


def rebuild(path: Path) -> vec_env.VecEnv:
    """The env, rendering off screen if it can."""
    saved, cause = pickle.loads(path.read_bytes()), "it could not be pickled, or is too large"
    for candidate in saved["candidates"]:
        try:
            env = pickles.loads(candidate, saved["python"])
            env = env if isinstance(env, gym.Env) else Monitor(gym.make(env))
        except Exception as error:  # Building it runs the env's own code.
            cause = repr(error)
            continue
        env.unwrapped.render_mode = "rgb_array" if "rgb_array" in env.metadata.get("render_modes", ()) else None
        envs: vec_env.VecEnv = vec_env.DummyVecEnv([lambda: env])  # noqa: B023
        for n_stack in reversed(saved["stacks"]):
            envs = vec_env.VecFrameStack(envs, n_stack)
        return envs
    raise ValueError(f"the run's env cannot be rebuilt, as {cause}. In Python, pass `env` to `make_report`.")
