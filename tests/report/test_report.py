import html
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from PIL import Image
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_dqnplus.cli import main
from sb3_dqnplus.envs.lake_odds import optimal_q_values
from sb3_dqnplus.report import curves, lake
from sb3_dqnplus.report.episode import episode_gif
from sb3_dqnplus.report.greedy_values import greedy_values
from sb3_dqnplus.report.page import write_report
from sb3_dqnplus.report.preprocessing import preprocessing_steps
from sb3_dqnplus.report.runs import read_run
from sb3_dqnplus.runs.training_log import TrainingLog, predicted_and_obtained
from tests.toys import MIXED, Counter, Noise, Rota, small_model
from tests.zoo.test_manager import zoo

HOSTILE = "<b>$x_{ & 'é'$"


def write_log(folder, rows, start=0, name="monitor.csv"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f'#{{"t_start": {start}}}\nr,l,t\n{rows}')
    return folder


@pytest.fixture(scope="module")
def lake_run(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    brief = "n_envs:2 learning_starts:380 batch_size:8 \"policy:'SmallCnnPolicy'\" checkpoint_interval:500"
    zoo(f"--env FrozenLakeCrop-v0 -n 600 --seed 0 -f {logs} -params {brief}")
    return logs / "dqnplus" / "FrozenLakeCrop-v0_1"


def test_the_page_holds_every_figure_and_shows_names_and_settings_as_text(lake_run, tmp_path):
    other = shutil.copytree(lake_run, tmp_path / HOSTILE)
    with (other / "FrozenLakeCrop-v0" / "config.yml").open("a") as config:
        config.write('  - - remark\n    - "</pre><script>$a^$"\n')
    main(["report", str(lake_run), str(other)])
    page = (lake_run / "report.html").read_text("utf-8")
    figures = {path.name for path in lake_run.iterdir() if path.suffix in (".png", ".gif")}
    names = ["learning", "training", "values", "successes", "policy", "views"]
    assert figures == {"episode.gif", *(f"{name}.png" for name in names)}
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 3 + ["data:video"] * 2 + ["data:image"] * 3
    assert "<b>" not in page
    assert "<script>" not in page
    assert HOSTILE in html.unescape(page)
    assert "</pre><script>$a^$" in html.unescape(page)


def test_a_running_run_shows_its_checkpoint_or_says_that_it_has_no_model(lake_run, tmp_path, capsys):
    run = shutil.copytree(
        lake_run, tmp_path / "run", ignore=shutil.ignore_patterns("*-v0.zip", "training.csv", "*.mp4")
    )
    main(["report", str(run)])
    assert (run / "episode.mp4").exists()
    assert not capsys.readouterr().err
    (run / "checkpoint.zip").unlink()
    main(["report", str(run), "-o", str(tmp_path / "out")])
    assert "holds no saved model yet" in (tmp_path / "out" / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("*/args.yml", "", r"args\.yml is cut off"),
        ("*/config.yml", None, r"config\.yml"),
        ("*monitor.csv", None, "has no log of episodes"),
        ("*monitor.csv", "r,l,t\n1,2,3\n", "lacks the first line"),
        ("*monitor.csv", '#{"t_start": 0}\nr,l,t\nx,2,3\n', "not a table of numbers"),
    ],
)
def test_an_unfit_folder_gets_a_message(pattern, content, message, lake_run, tmp_path):
    run = shutil.copytree(lake_run, tmp_path / "run", ignore=shutil.ignore_patterns("*.zip", "episodes.csv"))
    for path in run.glob(pattern):
        path.unlink() if content is None else path.write_text(content)
    with pytest.raises(SystemExit, match=message):
        main(["report", str(run)])


def test_logs_are_merged_by_time_and_a_half_written_row_is_left_out(tmp_path):
    write_log(tmp_path, "1,10,5\r\n3,30,9\r\n4,40,1", start=100, name="0.monitor.csv")
    write_log(tmp_path, "2,20,5\n", start=102, name="1.monitor.csv")
    assert read_run(tmp_path).episodes.to_numpy().tolist() == [[10, 5, 1], [30, 7, 2], [60, 9, 3]]


def test_the_interval_of_many_runs_is_near_the_normal_one():
    scores = np.random.default_rng(1).normal(size=(400, 1))
    error = 1.96 * scores.std() / 20
    assert curves.bootstrap_interval(scores)[:, 0] - scores.mean() == pytest.approx([-error, error], rel=0.1)


def test_seeds_share_a_mean_and_a_band(tmp_path):
    scores = {"a": 1, "b": 5, "c": 9}
    runs = [
        read_run(write_log(tmp_path / name, f"{score},10,1\n{score},10,2\n"), "other" if name == "c" else "seeds")
        for name, score in scores.items()
    ]
    figure = curves.learning_curves(runs)
    assert [set(line.get_ydata()) for line in figure.axes[0].lines] == [{3}, {9}]
    assert set(figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {1, 5}
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["seeds (2 runs)", "other"]


@pytest.mark.parametrize(("length", "obtained"), [(1000, 2 + 8 / 2**6), (1, 6)])
def test_predictions_are_set_against_the_rewards_that_followed(length, obtained):
    envs = make_vec_env(lambda: Counter(length), 2)
    model = small_model(envs, gamma=0.5, dueling=False, auto_scale=False, learning_rate=0).learn(700)
    model.q_net.q_net[-1].load_state_dict({"weight": th.zeros(2, 128), "bias": th.full((2,), 10.0)})
    assert predicted_and_obtained(model, 100) == pytest.approx((10, obtained))
    assert greedy_values(model, Counter(3), 6) == pytest.approx((10, (4 + 6 + 10) / 3))


def test_the_optimal_map_has_the_known_values():
    env = gym.make("FrozenLakeCropNoSlip-v0")
    assert optimal_q_values(env, 0.9)[0] == pytest.approx([0.9**6, 0.9**5, 0.9**5, 0.9**6])
    assert optimal_q_values(gym.make("FrozenLakeCrop-v0"), 1)[0].max() == pytest.approx(14 / 17)
    optimal = lake.policy_maps(small_model(env, "SmallCnnPolicy", gamma=0.9), env).axes[1]
    assert [text.get_text() for text in optimal.texts][::5] == ["↓→\n0.59", "hole", "↓\n0.90", "gift"]


def test_each_of_ms_pacmans_steps_is_shown():
    panels = preprocessing_steps(gym.make("MsPacmanMean-v0")).axes
    assert [axes.get_title() for axes in panels] == ["The game", "Recolor", "Dilate", "GrayMaze", "MeanOfFrames"]
    assert len({axes.images[0].get_array().tobytes() for axes in panels}) == 5


@pytest.mark.parametrize(("length", "n_frames"), [(7, 7), (1000, 250)])
def test_a_gif_covers_a_whole_episode_with_legal_moves(length, n_frames, tmp_path):
    episode_gif(small_model(Rota()), Rota(length), tmp_path / "episode.gif")
    with Image.open(tmp_path / "episode.gif") as gif:
        assert gif.n_frames == n_frames


@pytest.mark.slow
def test_a_model_trained_in_python_gets_the_same_page_and_logging_changes_nothing(tmp_path):
    model = small_model(Monitor(Noise(MIXED), str(tmp_path)), "MultiInputPolicy").learn(224, TrainingLog(tmp_path))
    unlogged = small_model(Noise(MIXED), "MultiInputPolicy").learn(224)
    assert np.array_equal(*(each.q_net.parameters_to_vector() for each in (model, unlogged)))
    page = write_report([read_run(tmp_path)], tmp_path, model, Noise(MIXED)).read_text("utf-8")
    assert (page.count("<img"), page.count("<video")) == (3, 1)
