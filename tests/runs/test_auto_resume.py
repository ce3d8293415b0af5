"""Running the same script again continues its run."""

import copy
import json
import signal

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus import Boltzmann, DQNPlus
from tests.toys import Counter, Crash, assert_same_weights, crash_at, crashed, killed, small_model

pytestmark = pytest.mark.filterwarnings("error:.*open episodes")


@pytest.fixture
def script(tmp_path):
    def build(env=None, **kwargs):
        return small_model(env or Counter(7), checkpoint_dir=tmp_path, auto_resume=True, **kwargs)

    return build


def steps_taken(model, total):
    steps = []
    model.learn(total, lambda *_: steps.append(model.num_timesteps) or True)
    return steps


def test_the_folder_holds_the_whole_run_and_it_ends_as_if_unbroken(script, tmp_path):
    def envs():
        return VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))

    def evaluation():
        return EvalCallback(envs(), eval_freq=50, verbose=0)

    kwargs = {"learning_rate": lambda remaining: 1e-3 * remaining, "noisy": True}
    killed(script(envs(), checkpoint_interval=100, **kwargs), 400, 130, evaluation())
    crashed(script(envs(), **kwargs), 400, 251, evaluation())
    resumed = script(envs(), **kwargs).learn(400, callback := evaluation())
    assert_same_weights(resumed, small_model(envs(), **kwargs).learn(400, unbroken := evaluation()))
    assert (callback.best_mean_reward, callback.last_mean_reward) == (
        unbroken.best_mean_reward,
        unbroken.last_mean_reward,
    )
    assert {path.name for path in tmp_path.iterdir()} >= {
        *("checkpoint.zip", "settings.json", "episodes.csv", "training.csv", "evaluations.csv", "evaluations.npz"),
        *("best_model.zip", "vecnormalize.pkl"),
    }
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["env"], settings["noisy"], settings["total_timesteps"]) == ("CartPole-v1", True, 400)


def test_a_finished_run_stays_as_it_is_until_it_is_given_a_larger_total(script, tmp_path):
    def monitored():
        return script(Monitor(Counter(7), str(tmp_path)))

    finished = monitored().learn(42)
    for total in (42, 10):
        again = monitored()
        assert steps_taken(again, total) == []
        assert_same_weights(again, finished)
        assert len(load_results(tmp_path)) == 6
    assert steps_taken(monitored(), 60) == list(range(45, 61))


def test_a_smaller_total_does_not_spoil_the_schedules(script):
    crashed(script(exploration_fraction=1), 100, 50)
    script(exploration_fraction=1).learn(20)
    assert_same_weights(
        script(exploration_fraction=1).learn(100), small_model(Counter(7), exploration_fraction=1).learn(100)
    )


@pytest.mark.parametrize("resets", [None, False])
def test_a_script_that_learns_in_stages_goes_on_in_the_right_one(resets, script):
    def stages(model, last_callback=None):
        for stage in range(3):
            model.gamma = 0.9 - stage / 10
            model.learn(30, last_callback if stage == 1 else None, reset_num_timesteps=resets)
        return model

    with pytest.raises(Crash):
        stages(script(), crash_at(13 if resets is None else 45))
    unbroken = stages(small_model(Counter(7)))
    assert_same_weights(stages(script()), unbroken)
    assert_same_weights(stages(script()), unbroken)


def test_an_interrupted_cell_goes_on_when_it_is_run_again(script):
    def interrupt(local, _):
        if local["self"].num_timesteps == 21:
            signal.raise_signal(signal.SIGINT)
        return True

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        (model := script()).learn(60, interrupt)
    signal.signal(signal.SIGINT, before)
    assert_same_weights(model.learn(60), small_model(Counter(7)).learn(60))


def test_safe_settings_are_applied(script, capsys):
    crashed(script(exploration=Boltzmann(1)), 80, 40)
    model = script(learning_rate=0.5, n_steps=2, train_freq=2, exploration=Boltzmann(0.1)).learn(80)
    assert "`n_steps` is 2 and was 5" in capsys.readouterr().err
    assert (model.policy.optimizer.param_groups[0]["lr"], model.replay_buffer.n_steps) == (0.5, 2)
    assert (model.actor.exploration.temperature, model._n_updates) == (0.1, 5 + 21)


def test_what_a_callback_has_set_stays_unless_the_script_changes_it(script):
    def anneal(local, _):
        local["self"].gamma, local["self"].n_steps, local["self"].lr_schedule = 0.5, 1, lambda _: 0.25
        return True

    crashed(script(), 80, 40, ConvertCallback(anneal))
    model = script(n_steps=3).learn(80)
    assert (model.gamma, model.n_steps, model.lr_schedule(1)) == (0.5, 3, 0.25)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("dueling", {"dueling": False}),
        ("head", {"head": "quantile"}),
        ("policy_kwargs", {"policy_kwargs": {"activation_fn": th.nn.Tanh}}),
        ("buffer_size", {"buffer_size": 400}),
        ("seed", {"seed": 1}),
        ("env", {"env": gym.make("CartPole-v1")}),
        ("n_envs", {"env": make_vec_env(Counter, 2)}),
        ("VecNormalize", {"env": VecNormalize(make_vec_env(Counter))}),
    ],
)
def test_other_settings_are_refused_by_name_and_nothing_is_lost(name, kwargs, script, tmp_path):
    crashed(script(), 80, 40)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"`{name}` is .* and was"):
        script(**kwargs).learn(80)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_script_that_starts_from_a_saved_model_does_not_go_back_to_it(tmp_path):
    small_model(Counter(7)).learn(40).save(tmp_path / "start")

    def start(**kwargs):
        return DQNPlus.load(tmp_path / "start", Counter(7), device="cpu", **kwargs)

    folder = {"checkpoint_dir": tmp_path / "run", "auto_resume": True}
    crashed(start(**folder), 80, 50)
    assert_same_weights(start(**folder).learn(80), start().learn(80))


def test_a_script_that_loads_its_own_checkpoint_counts_from_there(script, tmp_path):
    crashed(script(), 100, 68)
    model = DQNPlus.load(tmp_path / "checkpoint", Counter(7), checkpoint_dir=tmp_path, auto_resume=True)
    assert model.learn(100 - model.num_timesteps, reset_num_timesteps=False).num_timesteps == 100


def test_a_stage_may_have_an_optimizer_of_its_own(script):
    def stages(model, callback=None):
        model.learn(40).policy.optimizer = th.optim.SGD(model.q_net.parameters(), momentum=0.5)
        return model.learn(40, callback, reset_num_timesteps=False)

    with pytest.raises(Crash):
        stages(script(), crash_at(60))
    assert_same_weights(stages(script()), stages(small_model(Counter(7))))


def test_a_copy_of_a_model_does_not_take_over_its_run(script):
    with pytest.raises(ValueError, match="checkpoint of another run"):
        copy.deepcopy(script().learn(8)).learn(8)


def test_a_subclass_gets_back_what_it_counted_and_keeps_what_was_edited(script):
    class Counting(DQNPlus):
        def __init__(self, *args, bonus=0, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale, self.total, self.visits, self.tally = bonus, 0, {0: 0}, th.zeros(())

        def _get_torch_save_params(self):
            return super()._get_torch_save_params()[0], ["tally"]

        def _on_step(self):
            super()._on_step()
            self.total, self.visits[0], self.tally = self.total + 1, self.visits[0] + 1, self.tally + 1

    crashed(script(algorithm=Counting, bonus=1), 40, 20)
    model = script(algorithm=Counting, bonus=2).learn(40)
    assert (model.scale, model.total, model.visits, model.tally) == (2, 40, {0: 40}, 40)
