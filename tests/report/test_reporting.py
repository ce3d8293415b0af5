"""Reports of runs made in Python."""

import html
import re
import threading

import gymnasium as gym
import imageio_ffmpeg
import nbformat
import pytest
from nbclient import NotebookClient
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dqnplus import make_report, read_run
from sb3_dqnplus.cli import main
from sb3_dqnplus.report import curves, episode
from sb3_dqnplus.runs import env_copy
from tests.toys import Counter, Rota, run_python, small_model, stop_at
from tests.zoo.test_manager import zoo


def test_an_unfinished_run_is_shown_from_its_folder_alone(tmp_path):
    envs = VecNormalize(VecFrameStack(make_vec_env(Rota, 2, monitor_dir=str(tmp_path)), 2))
    small_model(envs, checkpoint_dir=tmp_path).learn(1000, stop_at(300))
    log = (tmp_path / "0.monitor.csv").read_bytes()
    main(["report", str(tmp_path)])
    assert "the agent shown is checkpoint.zip, from step 300" in (tmp_path / "report.html").read_text("utf-8")
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "episode.mp4")[0] == 7
    assert (tmp_path / "0.monitor.csv").read_bytes() == log


def test_seeds_are_grouped_and_evaluations_are_shown(tmp_path):
    for name, (seed, gamma, length) in {"a": (1, 0.9, 2), "b": (2, 0.9, 4), "c": (1, 0.5, 9)}.items():
        callback = EvalCallback(Monitor(Counter(length)), eval_freq=10, verbose=0)
        small_model(Counter(5), seed=seed, gamma=gamma, checkpoint_dir=tmp_path / name).learn(20, callback)
    for given in (tmp_path, tmp_path / "[abc]"):
        rows = re.findall(r"<tr><td>(.*?)<td>.*<td>(.*)</tr>", make_report(given).path.read_text("utf-8"))
        assert rows == [("a", "2.00"), ("b", "4.00"), ("Mean of gamma=0.9", "3.00 (2.00 to 4.00)"), ("c", "9.00")]


def test_an_env_that_cannot_be_copied_can_be_given(tmp_path):
    (env := Counter()).connection = threading.Lock()
    small_model(env, checkpoint_dir=tmp_path).learn(8)
    assert "pass `env` to `make_report`" in make_report(tmp_path).path.read_text("utf-8")
    assert "<video" in make_report(tmp_path, env=Counter(3)).path.read_text("utf-8")


def test_an_env_that_cannot_be_copied_is_made_again_from_its_id(tmp_path):
    (env := gym.make("CartPole-v1", max_episode_steps=3)).unwrapped.connection = threading.Lock()
    small_model(env, checkpoint_dir=tmp_path).learn(8)
    rebuilt = env_copy.rebuild(tmp_path / "env.pkl")
    assert (rebuilt.render_mode, rebuilt.envs[0].spec.max_episode_steps) == ("rgb_array", 3)


def test_a_slow_env_is_played_for_a_bounded_time(monkeypatch):
    monkeypatch.setattr(episode, "MOST_SECONDS", 0)
    assert not episode.Film(small_model(Counter()), env := Counter()).is_whole
    assert env.count == 1


def test_steps_are_the_agents_and_not_frames(tmp_path):
    envs = make_atari_env("ale_py:BreakoutNoFrameskip-v4", seed=0)
    small_model(envs, "SmallCnnPolicy", checkpoint_dir=tmp_path, learning_starts=500).learn(400)
    assert 100 < read_run(tmp_path).episodes["steps"].max() <= 400


@pytest.mark.slow
def test_the_atari_recipe_is_shown_by_a_fresh_process(tmp_path):
    zoo(f"--env ALE/Breakout-v5 -n 8 -f {tmp_path} --eval-episodes 0 -params n_envs:2")
    script = "from sb3_dqnplus.report import episode; episode.MOST_STEPS = 5; from sb3_dqnplus.cli import main; main()"
    assert "No agent" not in run_python("-c", script, "report", "dqnplus", cwd=tmp_path)
    assert next(tmp_path.glob("dqnplus/*/preprocessing.png"))


@pytest.mark.parametrize(("folder", "message"), [("nowhere", "There is no folder"), (".", "holds no run")])
def test_a_folder_without_a_run_is_named(folder, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["report", str(tmp_path / folder)])


@pytest.mark.slow
def test_a_notebook_trains_with_actors_and_shows_the_page(tmp_path):
    code = """
import gymnasium as gym
from sb3_dqnplus import DQNPlus, make_report
class Mine(gym.Wrapper): pass
gym.register("Mine-v0", lambda: Mine(gym.make("CartPole-v1").unwrapped))
DQNPlus("MlpPolicy", lambda: gym.make("Mine-v0"), n_actors=1, checkpoint_dir="run", auto_resume=True).learn(100)
make_report("run")
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    frame = notebook.cells[0].outputs[-1].data["text/html"]
    page = html.unescape(re.search(r'srcdoc="([^"]*)"', frame)[1])
    assert page == (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "<video" in page


@pytest.mark.parametrize(
    ("is_greedy", "title"), [(True, "Greedy evaluations"), (False, "Evaluations, with exploration")]
)
def test_only_greedy_evaluations_are_called_so(is_greedy, title, tmp_path):
    callback = EvalCallback(Monitor(Counter(2)), eval_freq=4, deterministic=is_greedy, verbose=0)
    small_model(Counter(5), checkpoint_dir=tmp_path).learn(8, callback)
    assert curves.learning_curves([read_run(tmp_path)]).axes[1].get_title() == title
