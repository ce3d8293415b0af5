import os
import signal
import subprocess
import sys
import time

import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.kills import kill_and_resume
from sb3_dqnplus import DQNPlus
from sb3_dqnplus.runs import interrupts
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
signal.signal(signal.SIGHUP, signal.SIG_DFL)
envs = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
DQNPlus("MlpPolicy", envs, seed=0, device="cpu", checkpoint_dir=".").learn(10**7, announce)
"""


def test_kills_at_random_moments_lose_nothing():
    assert kill_and_resume("CartPole-v1", n_steps=2000, n_kills=5, longest_life=0.05)[1] == []


@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_group_writes_a_checkpoint_and_then_has_its_effect(number, tmp_path):
    number = signal.Signals[number]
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


class Signalling(Counter):
    """Its third step sends Ctrl-C to the run and to itself, as a terminal would."""

    def __init__(self, run_pid):
        super().__init__(30)
        self.run_pid = run_pid

    def step(self, action):
        if self.count == 2 and self.run_pid:
            os.kill(self.run_pid, signal.SIGINT), os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
        return super().step(action)


@pytest.mark.usefixtures("_with_ctrl_c")
@pytest.mark.parametrize("patience", [60, 0])
def test_ctrl_c_during_an_evaluation_in_a_worker_loses_nothing(patience, tmp_path, monkeypatch):
    def evaluation(run_pid):
        envs = SubprocVecEnv([lambda: Signalling(run_pid)], "fork")
        return EvalCallback(envs, eval_freq=20, n_eval_episodes=1, verbose=0, warn=False)

    monkeypatch.setattr(interrupts, "SECONDS_OF_PATIENCE", patience)
    with pytest.raises(KeyboardInterrupt):
        small_model(Counter(), checkpoint_dir=tmp_path).learn(40, first := evaluation(os.getpid()))
    assert first.evaluations_timesteps == [20] * bool(patience)
    resumed = DQNPlus.resume(tmp_path, Counter(), second := evaluation(None), device="cpu")
    assert second.evaluations_timesteps == [20, 40]
    assert_same_weights(resumed, small_model(Counter()).learn(40))


def test_an_env_with_a_signal_handler_of_its_own_trains(tmp_path):
    def make_env():
        signal.signal(signal.SIGTERM, lambda *_: None)
        return Counter()

    assert small_model(SubprocVecEnv([make_env], "fork"), checkpoint_dir=tmp_path).learn(8).num_timesteps == 8
