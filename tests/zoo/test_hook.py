import os

import pytest

from tests.toys import run_python


def test_start_up_and_import_load_nothing_heavy(tmp_path):
    script = """
import sys
print(sorted(name for name in sys.modules if name.lstrip("_").startswith(("sb3_dqnplus", "gymnasium", "numpy"))))
import sb3_dqnplus
print(sys.modules.keys() & {"rl_zoo3", "matplotlib", "pygame", "cv2", "torch"})
"""
    assert run_python("-c", script, cwd=tmp_path).splitlines() == ["['_sb3_dqnplus_hook']", "set()"]


def test_the_hook_survives_find_spec_and_a_second_install(tmp_path):
    script = """
import importlib.util, sys, _sb3_dqnplus_hook as hook
hook.install()
importlib.util.find_spec("rl_zoo3")
import gymnasium, rl_zoo3
print(sys.meta_path.count(hook.ZooFinder), rl_zoo3.ALGOS["dqnplus"].__name__, "MsPacmanMean-v0" in gymnasium.registry)
"""
    assert run_python("-c", script, cwd=tmp_path).splitlines()[-1] == "1 DQNPlus True"


def test_the_hook_can_be_turned_off_and_done_by_hand(tmp_path):
    script = """
import rl_zoo3
before = "dqnplus" in rl_zoo3.ALGOS
import sb3_dqnplus.zoo
sb3_dqnplus.zoo.register()
print(before, "dqnplus" in rl_zoo3.ALGOS)
"""
    output = run_python("-c", script, cwd=tmp_path, env=os.environ | {"SB3_DQNPLUS_NO_HOOK": "1"})
    assert output.splitlines()[-1] == "False True"


@pytest.mark.slow
def test_a_fault_of_ours_does_not_break_another_algorithm(tmp_path):
    (tmp_path / "xxhash.py").write_text("raise RuntimeError('broken on purpose')")
    arguments = ["--algo", "ppo", "--env", "CartPole-v1", "-n", 64, "-params", "n_envs:1"]
    output = run_python("-m", "rl_zoo3.train", *arguments, cwd=tmp_path)
    assert "sb3_dqnplus could not register with rl_zoo3: RuntimeError('broken on purpose')" in output
    assert (tmp_path / "logs/ppo/CartPole-v1_1/CartPole-v1.zip").exists()
