"""SB3's callbacks and logs carry on where they were."""

import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from benchmarks.kills import scalars
from sb3_dqnplus import DQNPlus, TrainingLog
from sb3_dqnplus.vec_envs import evaluation
from tests.toys import Counter, Rota, crashed, killed, small_model, stop_at

pytestmark = pytest.mark.filterwarnings("ignore:Training and eval env are not")


class Scripted(Counter):
    """Pays what `scores` lists for the step at which it is played."""

    scores, model = None, None

    def step(self, action):
        self.length, self.reward = 1, self.scores[Scripted.model.num_timesteps // 10 - 1]
        return super().step(action)


class Scoring(EvalCallback):
    def __init__(self, scores, n_eval_episodes=1, **kwargs):
        Scripted.scores = scores
        super().__init__(Monitor(Scripted()), eval_freq=10, n_eval_episodes=n_eval_episodes, verbose=0, **kwargs)

    def _on_training_start(self):
        Scripted.model = self.model
        super()._on_training_start()


@pytest.mark.parametrize("has_own_paths", [False, True])
@pytest.mark.parametrize(("later_score", "best_step"), [(133, 30), (210, 50)])
def test_a_best_model_from_after_the_checkpoint_is_kept_unless_beaten(has_own_paths, later_score, best_step, tmp_path):
    run, own = tmp_path / "run", tmp_path / ("own" if has_own_paths else "run")
    paths = {"log_path": str(own), "best_model_save_path": str(own)} if has_own_paths else {}
    model = small_model(Counter(), checkpoint_dir=run, checkpoint_interval=20)
    killed(model, 50, 35, Scoring([1, 2, 209], **paths))
    DQNPlus.resume(run, Counter(), Scoring([0, 0, 3, 4, later_score], **paths))
    assert [DQNPlus.load(folder / "best_model").num_timesteps for folder in (run, own)] == [best_step] * 2
    expected = [1, 2, 3, 4, later_score]
    assert np.load(own / "evaluations.npz")["results"].ravel().tolist() == expected
    assert pd.read_csv(run / "evaluations.csv")["score"].tolist() == expected


def test_another_runs_best_model_is_replaced_as_in_sb3(tmp_path):
    for name, score in (("first", 9), ("second", 1)):
        callback = Scoring([score], best_model_save_path=str(tmp_path))
        small_model(Counter(), checkpoint_dir=tmp_path / name, seed=score).learn(10, callback)
    assert DQNPlus.load(tmp_path / "best_model").seed == 1


def test_callbacks_keep_their_rhythm_and_make_up_for_the_step_of_a_crash(tmp_path):
    def callbacks():
        stopper = StopTrainingOnNoModelImprovement(3)
        return [Scoring([5] * 9, callback_after_eval=stopper), CheckpointCallback(15, str(tmp_path))]

    crashed(small_model(Counter(), checkpoint_dir=tmp_path), 90, 30, *callbacks())
    assert DQNPlus.resume(tmp_path, Counter(), callbacks()).num_timesteps == 50
    assert pd.read_csv(tmp_path / "evaluations.csv")["steps"].tolist() == [10, 20, 30, 40, 50]
    assert sorted(path.stem for path in tmp_path.glob("rl_*")) == [f"rl_model_{step}_steps" for step in (15, 30, 45)]


def test_another_number_of_episodes_starts_another_file(tmp_path):
    small_model(Counter(), checkpoint_dir=tmp_path).learn(40, [Scoring([1, 2]), ConvertCallback(stop_at(25))])
    DQNPlus.resume(tmp_path, Counter(), Scoring([0, 0, 3, 4], n_eval_episodes=2))
    assert np.load(tmp_path / "evaluations_until_20.npz")["results"].tolist() == [[1], [2]]
    assert np.load(tmp_path / "evaluations.npz")["results"].tolist() == [[3, 3], [4, 4]]


def test_a_callback_is_asked_for_its_state_and_its_flags_are_left_alone(tmp_path):
    class Tally(BaseCallback):
        total, must_stop = 0, False

        def _on_step(self):
            self.total += 1
            self.must_stop |= self.num_timesteps == 10
            return not self.must_stop

        def get_state(self):
            return self.total

        def set_state(self, state):
            self.total = state

    small_model(Counter(), checkpoint_dir=tmp_path).learn(20, Tally())
    DQNPlus.resume(tmp_path, Counter(), tally := Tally())
    assert tally.total == 20


MONITORED = {
    "as at first": lambda path: Monitor(Counter(5), path),
    "appending": lambda path: Monitor(Counter(5), path, override_existing=False),
    "vector": lambda path: VecMonitor(DummyVecEnv([lambda: Counter(5)]), path),
    "worker": lambda path: SubprocVecEnv([lambda: Monitor(Counter(5), path)], "fork"),
}


@pytest.mark.parametrize("name", MONITORED)
def test_a_monitors_log_holds_each_episode_once(name, tmp_path):
    model = small_model(MONITORED[name](str(tmp_path)), checkpoint_dir=tmp_path / "run", checkpoint_interval=32)
    killed(model, 100, step=60).env.close()
    DQNPlus.resume(tmp_path / "run", MONITORED[name](str(tmp_path))).env.close()
    assert load_results(tmp_path)["index"].tolist() == list(range(20))
    assert pd.read_csv(tmp_path / "run" / "episodes.csv")["steps"].tolist() == list(range(5, 101, 5))


def test_a_run_goes_on_in_its_own_tensorboard_folder(tmp_path):
    def model(seed):
        folders = {"checkpoint_dir": tmp_path / str(seed), "tensorboard_log": str(tmp_path / "board")}
        return small_model(Counter(5), seed=seed, checkpoint_interval=32, **folders)

    killed(model(1), 100, step=61)
    model(2).learn(20)
    DQNPlus.resume(tmp_path / "1", Counter(5))
    steps = [
        [step for step, _ in scalars(folder)["rollout/ep_len_mean"]] for folder in sorted(tmp_path.glob("board/*"))
    ]
    assert steps == [[20, 40, 60, 80, 100], [20]]


def test_a_users_logger_keeps_its_rows(tmp_path):
    def model():
        model = small_model(Counter(5), checkpoint_dir=tmp_path, checkpoint_interval=32, auto_resume=True)
        model.set_logger(configure(str(tmp_path), ["csv", "json", "log"]))
        return model

    killed(model(), 100, step=61)
    model().learn(100)
    for table in (pd.read_csv(tmp_path / "progress.csv"), pd.read_json(tmp_path / "progress.json", lines=True)):
        assert table["time/total_timesteps"].tolist() == [20, 40, 60, 80, 100]


@pytest.mark.parametrize("resets", [None, False])
def test_a_second_learn_adds_to_the_logs(resets, tmp_path):
    model = small_model(VecNormalize(DummyVecEnv([lambda: Counter(100, reward=2.0)])))
    for _ in range(2):
        model.learn(500, TrainingLog(tmp_path), reset_num_timesteps=resets)
    assert pd.read_csv(tmp_path / "training.csv")["steps"].tolist() == [200, 400, 700, 900]
    episodes = pd.read_csv(tmp_path / "episodes.csv")
    assert (episodes["steps"].tolist(), set(episodes["score"])) == (list(range(100, 1001, 100)), {200})


@pytest.mark.parametrize("wrapper", [lambda envs: envs, VecNormalize])
def test_sb3s_evalcallback_keeps_to_the_masks(wrapper):
    callback = EvalCallback(eval_env := wrapper(make_vec_env(Rota, 2)), eval_freq=20, verbose=0)
    small_model(wrapper(make_vec_env(Rota))).learn(40, callback)
    assert (callback.best_mean_reward, type(callback.eval_env)) == (7, type(eval_env))


@pytest.mark.parametrize("monitor", [Monitor, lambda env: env])
def test_an_evaluation_without_a_time_limit_ends(monitor, monkeypatch, tmp_path):
    monkeypatch.setattr(evaluation, "LEAST_STEP_LIMIT", 50)
    envs = DummyVecEnv([lambda: monitor(Counter(10**9, reward=-1.0)), lambda: monitor(Counter(30, reward=2.0))])
    callback = EvalCallback(envs, eval_freq=8, n_eval_episodes=4, log_path=tmp_path, verbose=0, warn=False)
    with pytest.warns(UserWarning, match="cut at 50 steps"):
        small_model(Counter(4)).learn(8, callback)
    assert sorted(callback.evaluations_results[0]) == [-50, -50, 60, 60]


@pytest.mark.parametrize(
    ("training_length", "wrapper"), [(40, lambda env: env), (4, lambda env: gym.wrappers.TimeLimit(env, 100))]
)
def test_a_long_evaluation_is_not_cut_if_the_task_has_long_episodes(training_length, wrapper, monkeypatch):
    monkeypatch.setattr(evaluation, "LEAST_STEP_LIMIT", 50)
    callback = EvalCallback(Monitor(wrapper(Counter(70))), eval_freq=44, verbose=0)
    small_model(Counter(training_length)).learn(44, callback)
    assert callback.best_mean_reward == 70


def test_a_later_stage_writes_a_best_model_of_its_own_and_the_run_keeps_its_best(tmp_path):
    model = small_model(Counter(), checkpoint_dir=tmp_path).learn(10, Scoring([9]))
    model.learn(10, Scoring([0, 1], best_model_save_path=str(tmp_path / "later")), reset_num_timesteps=False)
    assert [DQNPlus.load(tmp_path / name).num_timesteps for name in ("best_model", "later/best_model")] == [10, 22]


def test_history_and_the_best_model_outlast_a_time_without_their_callback(tmp_path):
    def evaluation():
        return Scoring([9, 0, 1, 2], log_path=str(tmp_path / "own"), best_model_save_path=str(tmp_path / "own"))

    crashed(small_model(Counter(), checkpoint_dir=tmp_path), 40, 15, evaluation())
    DQNPlus.resume(tmp_path, Counter(), stop_at(25))
    DQNPlus.resume(tmp_path, Counter(), [Scoring([0] * 4), evaluation()])
    assert np.load(tmp_path / "own" / "evaluations.npz")["results"].ravel().tolist() == [9, 1, 2]
    assert DQNPlus.load(tmp_path / "own" / "best_model").num_timesteps == 10


def test_a_run_that_met_its_goal_goes_on_only_for_a_higher_one(tmp_path):
    def evaluation(goal):
        return Scoring([1, 5, 3, 7, 0], callback_on_new_best=StopTrainingOnRewardThreshold(goal))

    small_model(Counter(), checkpoint_dir=tmp_path).learn(50, evaluation(5))
    assert [DQNPlus.resume(tmp_path, Counter(), evaluation(goal)).num_timesteps for goal in (5, 6)] == [20, 40]


def test_a_copy_of_a_run_leaves_the_originals_tensorboard_alone(tmp_path):
    board = tmp_path / "board"
    model = small_model(Counter(5), checkpoint_dir=tmp_path / "run", tensorboard_log=str(board))
    model.learn(100, lambda *_: model.num_timesteps != 30 or bool(shutil.copytree(tmp_path / "run", tmp_path / "copy")))
    DQNPlus.resume(tmp_path / "copy", Counter(5), custom_objects={"tensorboard_log": str(tmp_path / "other")})
    assert len(scalars(board / "DQNPlus_1")["rollout/ep_len_mean"]) == 5


def test_a_second_start_costs_a_monitor_only_its_rows_since_the_checkpoint(tmp_path):
    def start_again(local, _):
        if local["self"].num_timesteps == 47:
            Monitor(Counter(5), str(tmp_path)).close()
        return True

    small_model(Monitor(Counter(5), str(tmp_path)), checkpoint_dir=tmp_path, checkpoint_interval=40).learn(
        100, start_again
    )
    assert len(load_results(tmp_path)) == 19
