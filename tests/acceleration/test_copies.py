import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dqnplus.vec_envs.endings import Stepper
from tests.toys import MIXED, VECTOR, Noise


class ReusedInfo(gym.Wrapper):
    def __init__(self, env, has_list):
        super().__init__(env)
        self.info = {"count": 0} | ({"history": []} if has_list else {})

    def step(self, action):
        self.info["count"] += 1
        self.info.get("history", []).append(int(action))
        return *self.env.step(action)[:4], self.info


@pytest.mark.parametrize("space", [VECTOR, MIXED])
def test_results_are_sb3s_own_and_no_later_step_changes_them(space):
    ours, theirs = (
        DummyVecEnv([lambda: ReusedInfo(Noise(space), False), lambda: ReusedInfo(Noise(space), True)]) for _ in range(2)
    )
    results, attributes = [], dict(vars(ours))
    for envs, step in ((ours, Stepper(ours, with_masks=False, copies_fast=True).step), (theirs, theirs.step)):
        envs.seed(0), envs.reset(), space.seed(0)
        results.append([step(np.array([0, number % 2])) for number in range(5)])
    np.testing.assert_equal(*results)
    assert [infos[0]["count"] for *_, infos in results[0]] == [1, 2, 3, 4, 5]
    assert all(getattr(ours, name) is attributes[name] for name in ("envs", "buf_obs", "buf_infos"))
    np.testing.assert_equal(ours.buf_infos, theirs.buf_infos)
