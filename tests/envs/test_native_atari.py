import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import load_results

from sb3_dqnplus.envs.native_atari import NativeAtariVecEnv, use_native_atari


@pytest.mark.parametrize("frame_limit", [600, 108_000])
def test_games_end_with_their_last_frames_and_log_their_real_scores(frame_limit, tmp_path):
    envs = make_vec_env("ALE/MsPacman-v5", 2, seed=0, monitor_dir=str(tmp_path))
    envs = use_native_atari(envs, max_num_frames_per_episode=frame_limit)
    after, dones, scores, lives = envs.reset(), [False], np.zeros(2), set()
    while not any(dones):
        before = after
        after, rewards, dones, infos = envs.step(np.array([2, 3]))
        scores += rewards
        lives.add(infos[0]["lives"])
    envs.close()
    ended = dones.argmax()
    np.testing.assert_array_equal(infos[ended]["terminal_observation"][:3], before[ended, 1:])
    assert not after[ended, :3].any()
    assert infos[ended]["TimeLimit.truncated"] == (frame_limit == 600)
    assert infos[ended]["TimeLimit.truncated"] or lives >= {1, 2, 3}
    assert load_results(str(tmp_path))["r"].tolist() == scores[dones].tolist()
    assert scores[ended] >= 30


def test_a_seed_fixes_the_games():
    def play(seed):
        envs = NativeAtariVecEnv("ms_pacman", 2, repeat_action_probability=0.25)
        envs.seed(seed), envs.reset()
        return [envs.step(np.full(2, step % 5))[0] for step in range(120)][-1]

    np.testing.assert_array_equal(play(2**32 - 5), play(2**32 - 5))
    assert not np.array_equal(play(1), play(2))


def test_what_would_give_wrong_results_is_refused():
    with pytest.raises(ValueError, match="episodic_life"):
        NativeAtariVecEnv("pong", 1, episodic_life=True)
    with pytest.raises(ValueError, match="without preprocessing"):
        use_native_atari(make_atari_env("PongNoFrameskip-v4"))
