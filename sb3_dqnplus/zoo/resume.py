"""`dqnplus resume`: finishes a zoo run from its checkpoint, in its own folder."""

import argparse
import inspect
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any, override

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.zoo import ALGO
from sb3_dqnplus.zoo.manager import ExperimentManager, Manager
from sb3_dqnplus.zoo.run_folder import RunFolder

# The manager's names for options of `rl_zoo3.train`, where the two differ.
RENAMED = {"env": "env_id", "eval_episodes": "n_eval_episodes", "vec_env": "vec_env_type"}
EVALUATION_LISTS = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}


class ResumingManager(Manager):
    def __init__(self, run: RunFolder, **overrides: Any) -> None:
        options = {RENAMED.get(name, name): value for name, value in run.args.items()} | overrides
        taken = options.keys() & inspect.signature(ExperimentManager).parameters
        super().__init__(argparse.Namespace(**run.args), **{name: options[name] for name in taken})
        self._config = run.config
        self.save_path, self.params_path = str(run.path), str(run.settings_path)

    @override
    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that the run saved, as its recipe file may have changed since. The checkpoint has the learning rate."""
        return self._config | {"learning_rate": 0.0}, OrderedDict(self._config)


class CatchUp(BaseCallback):
    """Brings the zoo's callbacks to the checkpoint's step, so that they keep their rhythm and their history."""

    def __init__(self, callbacks: list[BaseCallback]) -> None:
        super().__init__()
        self._callbacks = callbacks

    @override
    def _on_training_start(self) -> None:
        for callback in self._callbacks:
            callback.n_calls = self.num_timesteps // self.model.n_envs
            if isinstance(callback, EvalCallback) and (path := Path(f"{callback.log_path}.npz")).exists():
                self._read_evaluations(callback, path)

    def _read_evaluations(self, callback: EvalCallback, path: Path) -> None:
        try:
            with np.load(path) as file:
                saved = dict(file)
        except Exception as error:  # A kill can cut it off, which is no reason to lose the run.
            print(f"Starting {path} again, as it cannot be read: {error!r}")
            return
        n_kept = np.count_nonzero(saved["timesteps"] <= self.num_timesteps)
        for key in saved.keys() & EVALUATION_LISTS:
            setattr(callback, EVALUATION_LISTS[key], saved[key][:n_kept].tolist())
        callback.best_mean_reward = saved["results"][:n_kept].mean(axis=1).max(initial=-np.inf)

    @override
    def _on_step(self) -> bool:
        return True


def resume(folder: str | os.PathLike, progress_bar: bool = False, device: str | None = None) -> DQNPlus:
    run = RunFolder(folder)
    if run.args["algo"] != ALGO:
        raise ValueError(f"{folder} is a run of {run.args['algo']}, not of {ALGO}.")
    if run.checkpoint is None:
        raise FileNotFoundError(
            f"{folder} has no checkpoint of its own. Train with `-params checkpoint_interval:STEPS` to keep one, "
            "or continue from a saved model with `rl_zoo3.train -i`."
        )
    run.register_envs()
    if run.args["num_threads"] > 0:
        th.set_num_threads(run.args["num_threads"])

    manager = ResumingManager(run, show_progress=progress_bar or run.args["progress"])
    _, manager.env_wrapper, manager.callbacks, manager.vec_env_wrapper = manager._preprocess_hyperparams(
        manager.read_hyperparameters()[0]
    )
    manager.monitor_kwargs = manager.monitor_kwargs | {"override_existing": False}
    manager.create_callbacks()
    envs = manager.create_envs(manager.n_envs)
    callbacks = [*manager.callbacks, CatchUp(manager.callbacks)]
    model = DQNPlus.resume(run.checkpoint, envs, callbacks, device=device or manager.device)
    manager.save_trained_model(model)
    envs.close()
    return model
