"""rl-zoo3's own commands, run as a user would: in new processes, outside the checkout."""

import os
import shutil
import sysconfig

import pytest

from sb3_dqnplus import DQNPlus
from tests.toys import run_python

HEADLESS = os.environ | {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MPLBACKEND": "agg"}
LAKE, PACMAN = "FrozenLakeCrop-v0", "MsPacmanMean-v0"
BRIEFLY = ["-n", 400, "--seed", 0, "-params", "n_envs:2", "learning_starts:380", "batch_size:8"]


def zoo(script, *arguments, cwd):
    return run_python("-m", f"rl_zoo3.{script}", *arguments, cwd=cwd, env=HEADLESS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    evaluate = ["--eval-freq", 200, "--eval-episodes", 2, "--save-replay-buffer"]
    zoo("train", "--algo", "dqnplus", "--env", LAKE, "-P", *evaluate, *BRIEFLY, cwd=folder)
    zoo("train", "--algo", "dqnplus", "--env", PACMAN, "--vec-env", "subproc", *BRIEFLY, cwd=folder)
    return folder


def saved(folder, env_id, run=1):
    return folder / "logs" / "dqnplus" / f"{env_id}_{run}" / f"{env_id}.zip"


def test_train_follows_our_recipes(folder):
    lake, pacman = (DQNPlus.load(saved(folder, env_id)) for env_id in (LAKE, PACMAN))
    assert min(lake._n_updates, pacman._n_updates) > 0
    assert (lake.loss, lake.tau < 1) == ("huber", True)
    assert (pacman.double_q, pacman.dueling, pacman.n_steps, pacman.buffer_size) == (True, True, 5, 100_000)
    assert (pacman.prioritized, pacman.greedy_fraction) == ("greedy", 0.6)
    assert (pacman.tau, pacman.target_update_interval) == (1, 1000)


@pytest.mark.parametrize(
    ("env_id", "options", "printed"),
    [(LAKE, ["-n", 3], "Loading logs"), (PACMAN, ["-n", 1500, "--no-render"], "Episode Reward")],
)
def test_enjoy(folder, env_id, options, printed):
    assert printed in zoo("enjoy", "--algo", "dqnplus", "--env", env_id, "-f", "logs", *options, cwd=folder)


@pytest.mark.parametrize("env_id", [LAKE, PACMAN])
@pytest.mark.slow
def test_record_video(folder, env_id):
    zoo("record_video", "--algo", "dqnplus", "--env", env_id, "-f", "logs", "-n", 10, cwd=folder)
    assert next(saved(folder, env_id).parent.glob("videos/*.mp4")).stat().st_size > 1000


@pytest.mark.slow
def test_the_rl_zoo3_command_continues_a_run_with_its_buffer(folder):
    command = shutil.which("rl_zoo3", path=sysconfig.get_path("scripts"))
    arguments = ["--algo", "dqnplus", "--env", LAKE, "-i", saved(folder, LAKE), "-f", "continued", *BRIEFLY]
    assert "Loading replay buffer" in run_python("train", *arguments, cwd=folder, env=HEADLESS, python=command)


@pytest.mark.slow
def test_plot_scripts(folder):
    shutil.copytree(saved(folder, LAKE).parent, saved(folder, LAKE, run=2).parent)  # The last script wants two runs.
    zoo("plots.plot_train", "-a", "dqnplus", "-e", LAKE, "-f", "logs", "-y", "success", "-w", 2, cwd=folder)
    table = zoo(
        "plots.all_plots", "-a", "dqnplus", "-e", LAKE, "-f", "logs", "-o", "curves", "--no-display", cwd=folder
    )
    assert "DQNPLUS" in table
    assert LAKE in zoo("plots.plot_from_file", "-i", "curves.pkl", "--skip-timesteps", cwd=folder)


@pytest.mark.slow
def test_native_atari_envs_work_from_a_config(tmp_path):
    (tmp_path / "native.yml").write_text(
        "atari: {policy: CnnPolicy, n_timesteps: 1, vec_env_wrapper: sb3_dqnplus.envs.native_atari.use_native_atari}"
    )
    run = ["--algo", "dqnplus", "--env", "ALE/Breakout-v5"]
    evaluate = ["--eval-freq", 400, "--eval-episodes", 1]
    assert "Eval num_timesteps=400" in zoo("train", *run, "-conf", "native.yml", *evaluate, *BRIEFLY, cwd=tmp_path)
    zoo("record_video", *run, "-f", "logs", "-n", 10, cwd=tmp_path)
    assert list(tmp_path.glob("logs/dqnplus/*/videos/*.mp4"))
