"""Actors, as a user's own script starts them."""

import subprocess
import sys

import psutil

SCRIPT = """
import ctypes, subprocess, sys
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from sb3_dqnplus import DQNPlus

class Mine(CartPoleEnv):
    def __init__(self, sticks=False, **kwargs):
        super().__init__(**kwargs)
        self.sticks = sticks

    def step(self, action):
        if self.sticks:
            subprocess.Popen(["sleep", "100"])
            print("stuck", flush=True)
            ctypes.PyDLL(None).sleep(100)  # It holds the interpreter's lock.
        return super().step(action)

gym.register("Mine-v0", "__main__:Mine")
print("script", flush=True)
print(DQNPlus("MlpPolicy", "Mine-v0", n_actors=1).learn(50).num_timesteps, flush=True)
DQNPlus("MlpPolicy", lambda: gym.make("Mine-v0", sticks=True), n_actors=1).learn(50)
"""


def test_a_plain_script_with_its_own_env_trains_and_leaves_no_process_when_it_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, "train.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        lines = [script.stdout.readline().strip() for _ in range(3)]
        children = psutil.Process(script.pid).children(recursive=True)
        names = [each.name() for each in children]
        script.kill()
    assert lines == ["script", "52", "stuck"]
    assert "sleep" in names
    for _ in range(100):
        if not (alive := [each for each in psutil.wait_procs(children, 0.1)[1] if each.status() != "zombie"]):
            break
    assert not alive
