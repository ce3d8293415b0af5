from contextlib import contextmanager
from functools import partial

import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.results import atari, data, speeds, tables
from tests.toys import Counter, Game, small_model


@pytest.mark.parametrize("name", ["results.md", "performance.md"])
def test_a_page_shows_what_its_data_files_hold(name):
    page = (data.DOCS / name).read_text(encoding="utf-8")
    assert tables.filled_in(page) == page


def test_a_row_is_written_under_the_lock_and_keeps_those_that_came_while_it_waited(tmp_path, monkeypatch):
    theirs = "task,contender,seed,score\nlake,SB3,1,3\n"

    @contextmanager
    def contested_lock(path, mode, newline):
        with open(path, mode, newline=newline) as file:
            path.write_text(theirs)
            yield file
            assert path.read_text() == theirs + "lake,SB3,2,4\n"

    monkeypatch.setattr(data, "DATA", tmp_path)
    monkeypatch.setattr(data.portalocker, "Lock", contested_lock)
    data.record("study", "lake", "SB3", 2, score=4)
    assert list(data.read("study").score) == [3, 4]


def test_a_benchmark_replaces_its_own_row_whole_and_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "FILE", tmp_path / "performance.csv")
    speeds.record("training", {("first", "SB3"): [1], ("first", "gone"): [1]})
    speeds.record("training", {("second", "SB3"): [5]})
    speeds.record("command", {("first", "SB3"): [8], ("first", "Ours"): [2]})
    speeds.record("training", {("first", "SB3"): [9, 10, 11], ("first", "Ours"): [30]})
    assert list(speeds.rows("training"))[1:] == [["first", "10 ±10%", "30 (3.0x)"], ["second", "5", ""]]
    assert list(speeds.rows("command"))[1:] == [["first", "8", "2 (4.0x)"]]


@pytest.mark.parametrize(
    ("scores", "expected"), [((37188, -16.4, 8049, 7243, 13455), 85), ((40061, 22.1, 9026, 8545, 17383), 117)]
)
def test_atari_5_gives_the_published_figures_for_a_human_and_for_rainbow(scores, expected):
    assert round(atari.atari_5(dict(zip(atari.ATARI_5, scores, strict=True)))) == expected


def test_a_game_that_runs_to_the_limit_scores_as_random_play(monkeypatch):
    monkeypatch.setattr(atari, "MOST_GAMES", 4)
    games = [Counter(3), Game(Counter().action_space, lambda _: 2, length=5)]
    envs = DummyVecEnv([partial(Monitor, game) for game in games])
    assert atari.play(small_model(Counter()), envs, "ALE/Qbert-v5") == ([164, 10, 164, 10], 0.5)
