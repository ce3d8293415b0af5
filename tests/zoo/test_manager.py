"""The zoo's scripts, called in this process: resuming, masks and tuning."""

import shlex
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pandas as pd
import pytest
import yaml
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.cli import main
from sb3_dqnplus.zoo import search_space
from sb3_dqnplus.zoo.zoo_run import ZooRun
from tests import test_extending
from tests.toys import IMAGE, NESTED, VECTOR, Noise, Panel, Rota, assert_same_weights, small_model

HER = shlex.quote("replay_buffer_class:'HerReplayBuffer'")

gym.register("Rota-v0", Rota)
gym.register("Panel-v0", lambda: Panel(NESTED, gym.spaces.MultiBinary(8)))
gym.register("Bits-v0", BitFlippingEnv, kwargs={"n_bits": 4})


def zoo(options, script=train):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["zoo", "--algo", "dqnplus", *shlex.split(options)])
        script()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Crash(BaseCallback):
    step, error = None, MemoryError

    def _on_step(self):
        if self.num_timesteps == self.step:
            raise self.error
        return True


@pytest.mark.parametrize("folder", [{}, {"checkpoint_dir": "elsewhere"}])
def test_resume_finishes_a_zoo_run_as_if_unbroken_and_continues_its_logs(folder, tmp_path, monkeypatch):
    recipe = {"policy": "MlpPolicy", "n_timesteps": "1.2e3", "n_envs": 2, "normalize": True}
    recipe |= {"learning_rate": "1e-3", "checkpoint_interval": "4e2", "callback": f"{__name__}.Crash"}
    options = "--env CartPole-v1 --seed 1 -conf recipe.yml --eval-freq 300 --eval-episodes 1 -tb boards"
    (tmp_path / "recipe.yml").write_text(yaml.dump({"default": recipe}))
    zoo(f"{options} -f whole")
    (tmp_path / "recipe.yml").write_text(yaml.dump({"default": recipe | folder}))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(Crash, "step", 750)
        zoo(f"{options} -f broken")
    (tmp_path / "recipe.yml").unlink()

    whole, broken = (tmp_path / name / "dqnplus" / "CartPole-v1_1" for name in ("whole", "broken"))
    monkeypatch.chdir(broken)
    main(["resume", "."])
    assert_same_weights(*(DQNPlus.load(run / "CartPole-v1") for run in (whole, broken)))
    assert sorted(load_results(broken)["l"]) == sorted(load_results(whole)["l"])
    pd.testing.assert_frame_equal(
        *(pd.read_csv(run / "training.csv")[["steps", "epsilon", "predicted"]] for run in (whole, broken))
    )
    assert np.load(broken / "evaluations.npz")["timesteps"].tolist() == [300, 600, 900, 1200]
    assert (broken / "CartPole-v1" / "vecnormalize.pkl").exists()
    assert len(list(tmp_path.glob("boards/CartPole-v1/DQNPlus_2/events*"))) == 2


def test_a_run_is_guarded_by_default_and_ends_with_its_score_and_the_next_command(tmp_path, monkeypatch, capsys):
    (tmp_path / "recipe.yml").write_text(f"default: {{n_timesteps: 200, callback: {__name__}.Crash}}")
    options, run = "--env Rota-v0 -conf recipe.yml --eval-freq 100 -f 'my logs'", Path("my logs/dqnplus/Rota-v0_1")
    with monkeypatch.context() as patch:
        patch.setattr(Crash, "step", 150), patch.setattr(Crash, "error", KeyboardInterrupt)
        zoo(options)
    assert capsys.readouterr().out.endswith("dqnplus resume 'my logs/dqnplus/Rota-v0_1'\n")
    main(["resume", str(run)])
    score, command = capsys.readouterr().out.splitlines()[-2:]
    assert score.startswith("Greedy score: 7.00")
    assert shlex.split(command)[-3:] == ["dqnplus", "report", run.resolve().as_posix()]
    assert (DQNPlus.load(run / "Rota-v0").num_timesteps, list(run.glob("checkpoint*"))) == (200, [])
    assert pd.read_csv(run / "evaluations.csv")["steps"].tolist() == [100, 200]
    main(["resume", str(run)])
    assert "has finished" in capsys.readouterr().out


def test_an_episode_is_logged_though_a_callback_raises_as_it_ends(tmp_path, monkeypatch):
    (tmp_path / "recipe.yml").write_text(f"default: {{n_timesteps: 21, callback: {__name__}.Crash}}")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(Crash, "step", 14)
        zoo("--env Rota-v0 -conf recipe.yml --eval-freq -1 --eval-episodes 0")
    main(["resume", "logs/dqnplus/Rota-v0_1"])
    assert pd.read_csv("logs/dqnplus/Rota-v0_1/episodes.csv")["steps"].tolist() == [7, 14, 21]


class CtrlC(BaseCallback):
    def _on_step(self):
        return self.num_timesteps != 200 or not signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("_with_ctrl_c")
@pytest.mark.filterwarnings("ignore:The envs were those of actors")
def test_a_recipe_with_actors_is_stopped_and_resumed_with_another_number(tmp_path):
    recipe = {"n_timesteps": 400, "n_envs": 2, "n_actors": 2, "normalize": {"norm_obs": False}, "frame_stack": 2}
    (tmp_path / "recipe.yml").write_text(yaml.dump({"default": recipe | {"callback": f"{__name__}.CtrlC"}}))
    zoo("--env Rota-v0 -conf recipe.yml --eval-freq 100")
    main(["resume", str(run := Path("logs/dqnplus/Rota-v0_1")), "--actors", "1"])
    model = DQNPlus.load(run / "Rota-v0", lambda: VecFrameStack(make_vec_env(Rota), 2))
    assert (model.num_timesteps, model.n_actors) == (400, 1)
    assert 45 < len(load_results(run)) == len(pd.read_csv(run / "episodes.csv"))


def test_with_auto_resume_the_same_command_goes_on_in_its_own_folder():
    for seed, n_steps in [(1, 40), (2, 40), (1, 80)]:
        zoo(f"--env CartPole-v1 --seed {seed} -n {n_steps} -params auto_resume:True")
    runs = sorted(Path("logs/dqnplus").iterdir())
    assert [DQNPlus.load(run / "CartPole-v1")._num_timesteps_at_start for run in runs] == [40, 0]
    assert load_results(runs[0])["l"].cumsum().tolist() == pd.read_csv(runs[0] / "episodes.csv")["steps"].tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ("default:", "is empty"), ("- 1", "is empty"), ("default: {}", "n_timesteps")],
)
def test_an_unfit_config_is_named(text, message, tmp_path):
    (tmp_path / "recipe.yml").write_text(text)
    with pytest.raises(ValueError, match=rf"recipe\.yml .*{message}"):
        zoo("--env CartPole-v1 -conf recipe.yml")


@pytest.mark.parametrize(
    ("env_id", "policy"),
    [("Rota-v0", "MlpPolicy"), ("Bits-v0", "MultiInputPolicy"), ("FrozenLakeCrop-v0", "CnnPolicy")],
)
def test_a_recipe_without_a_policy_gets_the_one_for_its_space(env_id, policy, tmp_path):
    (tmp_path / "recipe.yml").write_text("default: {}")
    zoo(f"--env {env_id} -conf recipe.yml -n 4 --eval-episodes 0")
    assert ZooRun(f"logs/dqnplus/{env_id}_1").config["policy"] == policy


def test_resume_does_not_take_the_checkpoint_of_a_later_run():
    for _ in range(2):
        Path("shared/checkpoint.zip").unlink(missing_ok=True)
        zoo("--env CartPole-v1 -n 8 --seed 0 -params \"checkpoint_dir:'shared'\"")
    main(["resume", "logs/dqnplus/CartPole-v1_2"])
    Path("logs/dqnplus/CartPole-v1_1/CartPole-v1.zip").unlink()
    with pytest.raises(SystemExit, match="no checkpoint of its own"):
        main(["resume", "logs/dqnplus/CartPole-v1_1"])


def test_the_final_model_is_preferred_to_a_checkpoint_of_the_same_step():
    zoo("--env CartPole-v1 -n 8 -params checkpoint_interval:4")
    assert ZooRun("logs/dqnplus/CartPole-v1_1").latest_model.name == "CartPole-v1.zip"


def test_resume_says_what_is_missing(tmp_path):
    zoo("--env CartPole-v1 -n 8")
    Path("logs/dqnplus/CartPole-v1_1/CartPole-v1.zip").unlink()
    small_model(Rota(), checkpoint_dir="script").learn(4)
    for folder, message in [
        ("nowhere", "There is no folder nowhere"),
        ("logs", "not the folder of a zoo run, like .*CartPole-v1_1"),
        ("logs/dqnplus/CartPole-v1_1", "no checkpoint of its own"),
        ("script", "a run from Python: .*auto_resume=True"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["resume", folder])


@pytest.mark.parametrize(("option", "n_updates"), [("", 125), ("--save-replay-buffer", 150)])
def test_continuing_with_i_neither_explores_nor_warms_up_again(option, n_updates):
    """The first run makes 50 updates and the second 100, less half of the 50 that fall while a buffer refills."""
    Path("recipe.yml").write_text("default: {layer_norm: true}")
    options = "--env CartPole-v1 -conf recipe.yml -n 400 -params learning_starts:200"
    zoo(f"{option} {options} layer_norm:False")  # The recipe says otherwise, but the saved network stands.
    zoo(f"-i logs/dqnplus/CartPole-v1_1/CartPole-v1.zip {options} exploration_fraction:0.9")
    assert pd.read_csv("logs/dqnplus/CartPole-v1_2/training.csv")["epsilon"].max() == pytest.approx(0.01)
    assert DQNPlus.load("logs/dqnplus/CartPole-v1_2/CartPole-v1")._n_updates == n_updates
    assert ZooRun("logs/dqnplus/CartPole-v1_2").config["layer_norm"] is False


def test_continuing_with_i_takes_the_epsilon_that_is_asked_for():
    zoo("--env CartPole-v1 -n 400")
    asked = "-params exploration_initial_eps:0.5 exploration_fraction:100"
    zoo(f"-i logs/dqnplus/CartPole-v1_1/CartPole-v1.zip --env CartPole-v1 -n 400 {asked}")
    assert DQNPlus.load("logs/dqnplus/CartPole-v1_2/CartPole-v1").exploration_rate == pytest.approx(0.5, abs=0.01)


def test_a_recipe_names_the_users_own_parts_and_they_survive_resuming_and_continuing(tmp_path, monkeypatch):
    recipe = {name: f"{part.__module__}.{part.__name__}" for name, part in test_extending.OWN.items()}
    recipe |= {"policy": "MlpPolicy", "n_timesteps": 200, "checkpoint_interval": 40, "callback": f"{__name__}.Crash"}
    (tmp_path / "recipe.yml").write_text(yaml.dump({"default": recipe}))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(Crash, "step", 150)
        zoo("--env CartPole-v1 -conf recipe.yml --save-replay-buffer")
    main(["resume", "logs/dqnplus/CartPole-v1_1"])
    zoo("--env CartPole-v1 -conf recipe.yml --save-replay-buffer -i logs/dqnplus/CartPole-v1_1/CartPole-v1.zip")
    zoo("--env CartPole-v1 -f logs -n 10 --no-render", enjoy)
    model = DQNPlus.load("logs/dqnplus/CartPole-v1_2/CartPole-v1")
    model.load_replay_buffer("logs/dqnplus/CartPole-v1_2/replay_buffer")
    test_extending.assert_all_were_used(model, n_steps=300, n_updates=75)


def test_training_evaluation_and_enjoy_take_no_illegal_action(capsys):
    zoo("--env Rota-v0 -n 200 --eval-freq 100 -params n_envs:2 normalize:True")
    for mode in ("--stochastic", "--deterministic"):
        zoo(f"--env Rota-v0 -f logs -n 70 --no-render {mode}", enjoy)
    printed = capsys.readouterr().out
    assert (printed.count("Eval num_timesteps"), printed.count("10 Episodes")) == (2, 2)


def test_a_nested_space_with_memory_and_many_part_actions_is_trained_and_enjoyed(capsys):
    zoo("--env Panel-v0 -n 120 --eval-freq 100 -params \"policy:'MlpLstmPolicy'\"")
    zoo("--env Panel-v0 -f logs -n 30 --no-render", enjoy)
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("Eval num_timesteps", "Greedy score", "Mean reward"))


def test_masking_can_be_turned_off_for_an_env_whose_masks_are_unusable(monkeypatch):
    monkeypatch.setattr(Rota, "masks_at", staticmethod(lambda _: np.ones(4, bool)))
    monkeypatch.setattr(Rota, "action_masks", lambda _: np.zeros(4, bool))
    zoo("--env Rota-v0 -n 120 --eval-freq 100 -params use_masking:False")
    zoo("--env Rota-v0 -f logs -n 7 --no-render", enjoy)
    main(["report", "logs/dqnplus/Rota-v0_1"])
    assert Path("logs/dqnplus/Rota-v0_1/episode.gif").exists()


@pytest.mark.parametrize(
    ("env_id", "params"),
    [("Rota-v0", "normalize:True"), ("Bits-v0", HER)],
)
def test_an_unfinished_run_is_reported_from_its_checkpoint_alone(env_id, params):
    zoo(f"--env {env_id} -n 120 -params checkpoint_interval:100 {params}")
    run = Path(f"logs/dqnplus/{env_id}_1")
    for final in (run / f"{env_id}.zip", run / env_id / "vecnormalize.pkl"):
        final.unlink(missing_ok=True)
    main(["report", str(run)])
    assert (run / "episode.gif").exists()


def test_a_study_keeps_the_recipe_and_any_trial_can_be_repeated():
    options = "--env CartPole-v1 -n 300 --storage study.log --study-name s --eval-episodes 2"
    chosen = "-params learning_starts:100 batch_size:16 normalize:True checkpoint_interval:100"
    study = "--seed 4 -optimize --n-trials 3 --n-evaluations 1 --optimization-log-path trials --no-optim-plots"
    zoo(f"{options} {study} {chosen}")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    for trial in optuna.load_study(study_name="s", storage=storage).trials:
        assert (trial.state.name, trial.user_attrs["seed"], "batch_size" in trial.params) == ("COMPLETE", 4, False)
        zoo(f"{options} --trial-id {trial.number} --eval-freq 300 -f again{trial.number}")
        tried = DQNPlus.load(f"trials/trial_{trial.number}/best_model")
        assert (tried.policy.net_arch, tried.head) == ([128, 128], trial.params["head"])
        assert_same_weights(tried, DQNPlus.load(f"again{trial.number}/dqnplus/CartPole-v1_1/best_model"))


@pytest.mark.parametrize(("space", "policy"), [(VECTOR, "MlpPolicy"), (IMAGE, "SmallCnnPolicy")])
def test_every_sampled_combination_trains(space, policy):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(20):
        trial = study.ask()
        trial.set_user_attr("fixed", search_space.fixed_names({"policy": policy}, ["batch_size"], space is IMAGE))
        assert small_model(Noise(space), policy, **search_space.sample(trial)).learn(20)._n_updates == 1
    searched = {name for trial in study.trials for name in trial.params}
    assert searched > {"double_q", "dueling", "n_steps", "prioritized", "tau", "head", "noisy", "munchausen"}
    assert ("random_shift" in searched) == (space is IMAGE)
