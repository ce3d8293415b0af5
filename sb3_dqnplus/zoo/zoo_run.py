"""The folder that the zoo makes for a run, and the model and envs that can be rebuilt from it."""

import importlib
import io
import os
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import rl_zoo3.import_envs  # noqa: F401  (registers the envs that the zoo knows, such as the ALE games)
import yaml
from rl_zoo3 import utils as zoo
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus.config import clean
from sb3_dqnplus.formats import files
from sb3_dqnplus.runs.folder import SETTINGS, RunFolder
from sb3_dqnplus.zoo import ALGO


def describe_command(args: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The options and the recipe that decide what a run learns."""
    options = {name: args[name] for name in ("algo", "env", "env_kwargs", "trained_agent") if args[name]}
    steps = {"n_timesteps": args["n_timesteps"]} if args["n_timesteps"] > 0 else {}
    return options | config | steps | {"seed": args["seed"]}


class ZooRun:
    """Its settings are YAML that can build any object, so like a saved model it must be trusted."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().resolve()
        if not self.path.is_dir():
            raise FileNotFoundError(f"There is no folder {path}.")
        if not (found := sorted(self.path.glob("*/args.yml"))):
            if (self.path / SETTINGS).exists():
                raise ValueError(f"{path} is a run from Python: give its script `auto_resume=True`, and run it again.")
            below = sorted(self.path.glob("*/*/args.yml")) or sorted(self.path.glob("*/*/*/args.yml"))
            example = below[0].parents[1] if below else "logs/dqnplus/CartPole-v1_1"
            raise FileNotFoundError(
                f"{path} has no ENV/args.yml, so it is not the folder of a zoo run, like {example}."
            )
        self.settings_path = found[0].parent

    def _read(self, name: str, needed: str) -> dict[str, Any]:
        path = self.settings_path / name
        try:
            settings = dict(yaml.unsafe_load(path.read_bytes()))
            settings[needed]
        except (yaml.YAMLError, TypeError, ValueError, KeyError) as error:
            raise ValueError(f"{path} is cut off or corrupt ({type(error).__name__}: {error}).") from error
        return settings

    @cached_property
    def args(self) -> dict[str, Any]:
        """The options of `rl_zoo3.train`."""
        return self._read("args.yml", needed="verbose")

    @cached_property
    def config(self) -> dict[str, Any]:
        """The recipe, with `-params` applied."""
        return self._read("config.yml", needed="policy")

    @cached_property
    def checkpoint(self) -> Path | None:
        """Its checkpoint, unless it has none, or another run has since used its `checkpoint_dir`."""
        elsewhere = clean("checkpoint_dir", self.config.get("checkpoint_dir"))
        if not (path := RunFolder(elsewhere or self.path).checkpoint).is_file():
            return None
        if elsewhere and files.checked_attributes(path).get("_zoo_run_id") != self.args.get("run_id"):
            return None
        return path

    def register_envs(self) -> None:
        for package in self.args["gym_packages"]:
            importlib.import_module(package)

    @property
    def final_model(self) -> Path:
        return self.path / f"{self.settings_path.name}.zip"

    def settings(self) -> dict[str, Any]:
        return describe_command(self.args, self.config)

    @cached_property
    def latest_model(self) -> Path:
        """The final model or the checkpoint, whichever is further on; or else the newest that the run has saved."""
        if self.args["algo"] not in (ALGO, "dqn"):
            raise ValueError(f"{self.path.name} is a run of {self.args['algo']}.")
        if not (saved := [path for path in (*self.path.glob("*.zip"), self.checkpoint) if path]):
            raise FileNotFoundError(f"{self.path} holds no saved model yet.")
        # The zoo also writes the final model at a Ctrl-C, after which the run may have been resumed.
        paths = [path for path in (self.final_model, self.checkpoint) if path in saved]
        return max(
            paths or [max(saved, key=os.path.getmtime)],
            key=lambda path: files.checked_attributes(path)["num_timesteps"],
        )

    def make_env(self) -> VecEnv:
        """One env as `enjoy` builds it, rendering off screen if it can."""
        with redirect_stdout(io.StringIO()):
            hyperparams, stats_path = zoo.get_saved_hyperparams(str(self.settings_path), test_mode=True)
            hyperparams["frame_stack"] = hyperparams.get("frame_stack") or 0
            # Our models hold their statistics, and a run that is still going may have written no file of them.
            has_statistics = files.checked_attributes(self.latest_model).get("_saved_scaling")
            if has_statistics or not hyperparams.get("normalize_kwargs", {}).get("norm_obs", True):
                hyperparams["normalize"] = False
            env_kwargs = self.args["env_kwargs"] or hyperparams.get("env_kwargs") or {}

            def make(**kwargs: Any) -> VecEnv:
                return zoo.create_test_env(
                    self.args["env"],
                    1,
                    stats_path,
                    should_render=False,
                    hyperparams=dict(hyperparams),
                    env_kwargs=kwargs,
                )

            envs = make(**env_kwargs | {"render_mode": None} if "render_mode" in env_kwargs else env_kwargs)
            if "rgb_array" in envs.unwrapped.metadata.get("render_modes", ()):
                envs.close()
                envs = make(**env_kwargs | {"render_mode": "rgb_array"})
        return envs
