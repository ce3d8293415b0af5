import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from sb3_dqnplus.envs.frozen_lake import CropAroundAgent
from sb3_dqnplus.envs.lake_odds import best_success_probability, success_probability

IDS = ["FrozenLakeCrop-v0", "FrozenLakeCropNoSlip-v0", "FrozenLakeCrop8x8-v0"]
LEFT, DOWN, RIGHT, UP = range(4)


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_passes_both_env_checkers(env_id):
    gymnasium_check(gym.make(env_id).unwrapped)
    sb3_check(gym.make(env_id))


@pytest.mark.parametrize(("env_id", "limit", "best"), list(zip(IDS, [100, 100, 200], [0.744, 1, 0.913], strict=True)))
def test_time_limits_and_best_probabilities(env_id, limit, best):
    env = gym.make(env_id)
    assert env.spec.max_episode_steps == limit
    assert best_success_probability(env) == pytest.approx(best, abs=0.0005)


@pytest.mark.parametrize("env_id", IDS)
def test_every_live_cell_looks_different(env_id):
    env = gym.make(env_id).unwrapped
    live = np.flatnonzero(np.isin(env.lake.desc, [b"S", b"F"])).tolist()
    for last_action in range(4):
        assert len({env.view(cell, last_action).tobytes() for cell in live}) == len(live)


@pytest.mark.parametrize(
    ("desc", "padding", "shape"),
    [
        (None, 20, (1, 104, 104)),
        (["SF", "FF", "HG"], 0, (1, 64, 64)),
        (generate_random_map(10, seed=0)[-3:], 7, (1, 78, 65)),
    ],
)
def test_the_observation_is_the_gray_crop_of_what_the_lake_renders(desc, padding, shape):
    desc = desc and ["S" + desc[0][1:], *desc[1:]]
    env = CropAroundAgent(gym.make("FrozenLake-v1", desc=desc, render_mode="rgb_array"), padding)
    width, height = env.lake.cell_size
    observation, _ = env.reset(seed=0)
    for _ in range(30):
        gray = np.pad(env.render() @ [0.299, 0.587, 0.114], padding, constant_values=255)
        row, column = divmod(env.lake.s, env.lake.ncol)
        assert (observation.shape, observation.dtype) == (shape, np.uint8)
        np.testing.assert_allclose(
            observation[0], gray[row * height :, column * width :][: shape[1], : shape[2]], atol=0.51
        )
        observation[:] = 0  # Must not reach the cache.
        observation, _, terminated, _, _ = env.step(np.array(env.np_random.integers(4)))
        if terminated:
            observation, _ = env.reset()


@pytest.mark.parametrize(("path", "success"), [([DOWN, DOWN, RIGHT, DOWN, RIGHT, RIGHT], True), ([RIGHT, DOWN], False)])
def test_reports_success_and_draws_each_view_once(path, success):
    def walk(env):
        env.reset()
        return [env.step(action) for action in path][-1]

    walk(gym.make("FrozenLakeCropNoSlip-v0"))
    env = gym.make("FrozenLakeCropNoSlip-v0")
    env.unwrapped.lake.render = None
    _, reward, terminated, _, info = walk(env)
    assert (reward, terminated, info["is_success"]) == (success, True, success)


def test_the_exact_probability_of_a_policy_agrees_with_playing_it():
    env = gym.make("FrozenLakeCrop-v0")
    plan = [LEFT, UP, UP, UP, LEFT, LEFT, LEFT, LEFT, UP, DOWN, LEFT, LEFT, LEFT, RIGHT, DOWN, LEFT]
    action_of = {
        env.unwrapped.view(cell, last).tobytes(): plan[cell] for cell in range(16) for last in (*range(4), None)
    }
    model = SimpleNamespace(predict=lambda views, deterministic: ([action_of[view.tobytes()] for view in views], None))
    wins = 0
    for seed in range(600):
        (view, info), done = env.reset(seed=seed), False
        while not done:
            view, _, terminated, truncated, info = env.step(action_of[view.tobytes()])
            done = terminated or truncated
        wins += info["is_success"]
    assert success_probability(model, env) == pytest.approx(0.7402, abs=0.0001)
    assert wins / 600 == pytest.approx(0.7402, abs=0.05)


def test_a_lake_that_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match="render_mode=None"):
        CropAroundAgent(gym.make("FrozenLake-v1"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_runs_quietly_without_a_display_and_stays_killable():
    script = """
import gymnasium, sb3_dqnplus, time
gymnasium.make("FrozenLakeCrop-v0").reset()
print("ready")
time.sleep(60)
"""
    bare = {
        name: value for name, value in os.environ.items() if not name.startswith(("SDL", "PYGAME", "DISPLAY", "XDG"))
    }
    command = [sys.executable, "-u", "-c", script]
    with subprocess.Popen(command, env=bare, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        first_line = process.stdout.readline()
        process.terminate()
        assert (first_line, process.wait()) == ("ready\n", -signal.SIGTERM)
