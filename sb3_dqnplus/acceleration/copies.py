"""At each step, `DummyVecEnv` passes its observations and infos to `deepcopy`, which takes as long as a small env.

For the length of that step, it is given containers that know a faster way to the same copy.
"""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


class _Observations(dict):
    def __deepcopy__(self, _: dict) -> OrderedDict:
        return OrderedDict([(key, part.copy()) for key, part in self.items()])


class _Infos(list):
    def __deepcopy__(self, memo: dict) -> list:
        return [
            info.copy()
            if type(info) is dict and IMMUTABLE.issuperset(map(type, info.values()))
            else deepcopy(info, memo)
            for info in self
        ]


def fast_containers(envs: DummyVecEnv) -> dict[str, Any]:
    """By the names of the attributes that they stand in for."""
    return {"buf_obs": _Observations(envs.buf_obs), "buf_infos": _Infos(envs.buf_infos)}
