import argparse
import importlib.util
from pathlib import Path

import pytest
import rl_zoo3
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import StoreDict
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.results import studies
from sb3_dqnplus import zoo

RECIPES = yaml.safe_load(Path(zoo.CONFIG).read_text())
STAND_INS = {"default": "FrozenLake-v1", "atari": "ALE/Pong-v5"}


def manager(env_id, folder, algo="dqnplus", **kwargs):
    zoo.register()
    kwargs |= {"log_interval": -1}
    return ExperimentManager(argparse.Namespace(), algo, env_id, str(folder), eval_freq=-1, verbose=0, **kwargs)


@pytest.mark.parametrize("entry", RECIPES)
def test_every_recipe_trains(entry, tmp_path):
    if entry.startswith("LunarLander") and not importlib.util.find_spec("Box2D"):
        pytest.skip("needs Box2D")
    brief = {"n_envs": 2, "learning_starts": 60, "batch_size": 4}
    experiment = manager(STAND_INS.get(entry, entry), tmp_path, n_timesteps=70, hyperparams=brief)
    model, _ = experiment.setup_experiment()
    experiment.learn(model)
    assert model._n_updates > 0


@pytest.mark.parametrize(
    ("config", "head", "noisy"),
    [
        ("rainbow.yml", "categorical", True),
        ("data_efficient_rainbow.yml", "categorical", True),
        ("gpu_atari.yml", "categorical", False),
        ("nature_atari.yml", "scalar", False),
    ],
)
def test_our_other_configs_are_found_by_name_and_train(config, head, noisy, tmp_path):
    brief = {"n_envs": 1, "learning_starts": 60, "batch_size": 4}
    experiment = manager("ALE/Pong-v5", tmp_path, config=config, n_timesteps=70, hyperparams=brief)
    model, _ = experiment.setup_experiment()
    experiment.learn(model)
    assert (model.head, model.noisy, model.exploration_rate == 0, model._n_updates > 0) == (head, noisy, noisy, True)


def test_other_configs_are_left_alone(tmp_path):
    assert manager("CartPole-v1", tmp_path, config="hyperparams/dqnplus.yml").config == "hyperparams/dqnplus.yml"
    assert Path(manager("CartPole-v1", tmp_path, algo="dqn").config).parts[-3:] == ("rl_zoo3", "hyperparams", "dqn.yml")


def test_the_zoos_test_env_takes_its_arguments_by_position():
    zoo.register()
    envs = rl_zoo3.create_test_env(
        "CartPole-v1", 2, "logs/dqnplus/run/env", 0, None, False, {"normalize": False}, {}, DummyVecEnv
    )
    assert (type(envs), envs.num_envs) == (DummyVecEnv, 2)


@pytest.mark.parametrize(("entry", "game"), [("atari", "ALE/MsPacman-v5"), ("ALE/MsPacman-v5", "ALE/Pong-v5")])
def test_the_benchmarks_give_one_atari_recipe_to_the_games_of_the_other(entry, game, tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("-params", nargs="+", action=StoreDict)
    given = parser.parse_args(studies.recipe(entry)).params
    _, settings = manager(game, tmp_path, hyperparams=given).read_hyperparameters()
    assert dict(settings) | {"n_timesteps": None} == {"policy_kwargs": {}} | RECIPES[entry] | {"n_timesteps": None}
