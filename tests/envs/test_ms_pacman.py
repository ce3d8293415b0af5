import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from sb3_dqnplus.envs.atari import AtariFrames
from sb3_dqnplus.envs.ms_pacman import MS_PACMAN_RGB, Dilate, Recolor
from tests.toys import run_python

LEFT = 3


def frames(n_steps=12, **kwargs):
    env = gym.make("MsPacmanMean-v0", **kwargs)
    return np.array([env.reset(seed=0)[0], *(env.step(LEFT)[0] for _ in range(n_steps))])


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
def test_passes_both_env_checkers():
    env = gym.make("MsPacmanMean-v0")
    gymnasium_check(env, skip_render_check=True)
    sb3_check(env)
    assert env.observation_space == gym.spaces.Box(0, 255, (1, 88, 80), np.uint8)
    assert env.unwrapped.get_action_meanings()[: env.action_space.n] == ["NOOP", "UP", "RIGHT", "LEFT", "DOWN"]


def test_an_episode_is_a_whole_game_with_its_real_score_and_no_idle_opening():
    env = gym.make("MsPacmanMean-v0")
    _, info = env.reset(seed=0)
    assert 264 <= info["episode_frame_number"] < 268
    rewards, terminated = [], False
    while not terminated:
        _, reward, terminated, _, info = env.step(LEFT)
        rewards.append(reward)
    assert 10 in rewards[:4]
    assert info["lives"] == 0
    assert env.unwrapped.ale.getInt("max_num_frames_per_episode") == 108_000


def test_she_is_found_by_colour_and_then_thickened():
    raw, _ = gym.make("MsPacman-v4").reset(seed=0)
    her = (raw == MS_PACMAN_RGB).all(axis=-1)
    painted, _ = Recolor(gym.make("MsPacman-v4"), (0, 255, 0)).reset(seed=0)
    assert her.sum() > 20
    np.testing.assert_array_equal(painted, np.where(her[..., None], (0, 255, 0), raw))
    thick, _ = Dilate(Recolor(gym.make("MsPacman-v4"))).reset(seed=0)
    rows, columns = np.nonzero((thick == 255).all(axis=-1))
    assert (np.ptp(rows), np.ptp(columns)) == tuple(np.ptp(side) + 4 for side in np.nonzero(her))


def test_she_is_the_one_bright_spot():
    for frame in frames(n_frames=1)[:, 0]:
        rows, columns = np.nonzero(frame > 200)
        assert len(rows) > 15
        assert max(np.ptp(rows), np.ptp(columns)) < 9


def test_the_observation_is_the_mean_of_this_games_last_four_frames():
    single = frames(n_frames=1)
    expected = [single[max(step - 3, 0) : step + 1].mean(axis=0).round() for step in range(len(single))]
    np.testing.assert_array_equal(frames(), expected)
    env = gym.make("MsPacmanMean-v0")
    env.reset(seed=1), [env.step(LEFT) for _ in range(9)]
    np.testing.assert_array_equal(env.reset(seed=0)[0], single[0])


def test_dilation_and_colour_are_options():
    assert frames(0, dilation=0).mean() < frames(0, dilation=1).mean() < frames(0).mean()
    assert frames(0, color=[0, 0, 0]).max() < 200
    with pytest.raises(ValueError, match="`color` must be three"):
        frames(color=(300, 0, 0))


@pytest.mark.parametrize("env_id", ["MsPacmanNoFrameskip-v4", "MsPacman-v4", "ALE/MsPacman-v5"])
def test_atari_frames_skips_once_and_keeps_real_rewards(env_id):
    env = AtariFrames(gym.make(env_id))
    env.reset(seed=0)
    steps = [env.step(LEFT) for _ in range(90)]
    assert set(np.diff([info["episode_frame_number"] for *_, info in steps])) == {4}
    assert max(reward for _, reward, *_ in steps) == 10


@pytest.mark.parametrize(("env_id", "stickiness"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_atari_frames_makes_actions_as_sticky_as_the_id_says(env_id, stickiness):
    env, taken = AtariFrames(gym.make(env_id), frame_skip=1), []
    game_step = env.unwrapped.step
    env.reset(seed=0)
    env.unwrapped.step = lambda action: taken.append(action) or game_step(action)
    asked = np.arange(1000) % 6
    for action in asked:
        env.step(action)
    assert np.mean(taken != asked) == pytest.approx(stickiness, abs=0.04)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0


@pytest.mark.slow
def test_without_opencv_only_atari_fails_and_says_what_to_install(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    script = """
import gymnasium, sb3_dqnplus, rl_zoo3.train
sb3_dqnplus.DQNPlus("FrozenLakePolicy", "FrozenLakeCrop-v0").learn(108)
try:
    gymnasium.make("MsPacmanMean-v0")
except ImportError as error:
    print(error)
"""
    output = run_python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "libGL.so.1" in output
    assert "opencv-python-headless" in output
