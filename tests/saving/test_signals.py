import os
import signal
import subprocess
import sys

import pytest
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.kills import kill_and_resume
from sb3_dqnplus import DQNPlus
from tests.toys import Counter, assert_same_weights, small_model, stop_at

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

SCRIPT = """
import signal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from sb3_dqnplus import DQNPlus

def announce(local, _):
    if local["self"].num_timesteps == 200:
        print("running", flush=True)
    return True

signal.signal(signal.SIGINT, signal.default_int_handler)
envs = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
DQNPlus("MlpPolicy", envs, seed=0, device="cpu", checkpoint_dir=".").learn(10**7, announce)
"""


def test_kills_at_random_moments_lose_nothing():
    assert kill_and_resume("CartPole-v1", n_steps=2000, n_kills=5, longest_life=0.05)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_writes_a_checkpoint_and_then_has_its_effect(number, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, start_new_session=True, **pipes) as run:
        assert run.stdout.readline() == "running\n"
        os.killpg(run.pid, number)
        assert "with a checkpoint in" in run.communicate(timeout=60)[1]
    assert run.returncode == -number
    step = DQNPlus.load(tmp_path / "checkpoint").num_timesteps
    assert step >= 200
    resumed = DQNPlus.resume(tmp_path, make_vec_env("CartPole-v1", 2), stop_at(step + 100), device="cpu")
    unbroken = DQNPlus("MlpPolicy", make_vec_env("CartPole-v1", 2), seed=0, device="cpu")
    assert_same_weights(resumed, unbroken.learn(10**7, stop_at(step + 100)))


def test_a_users_handler_is_called_after_the_checkpoint_and_put_back(tmp_path):
    saved_steps = []

    def handler(*_):
        saved_steps.append(DQNPlus.load(tmp_path / "checkpoint").num_timesteps)

    def interrupt(local, _):
        if local["self"].num_timesteps == 21:
            signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGTERM)
        return True

    before = signal.signal(signal.SIGTERM, handler)
    small_model(Counter(), checkpoint_dir=tmp_path, train_freq=500).learn(1000, interrupt)
    assert signal.signal(signal.SIGTERM, before) is handler
    assert saved_steps == [21]
