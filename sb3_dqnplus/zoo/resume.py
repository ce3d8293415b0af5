"""`dqnplus resume`: finishes a zoo run from its checkpoint, in its own folder."""

import argparse
import inspect
import os
from collections import OrderedDict
from typing import Any, override

import torch as th

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.config import clean
from sb3_dqnplus.distributed.cluster import join_named_cluster
from sb3_dqnplus.formats import files
from sb3_dqnplus.zoo import ALGO
from sb3_dqnplus.zoo.manager import ExperimentManager, Manager
from sb3_dqnplus.zoo.zoo_run import ZooRun

# The manager's names for options of `rl_zoo3.train`, where the two differ.
RENAMED = {"env": "env_id", "eval_episodes": "n_eval_episodes", "vec_env": "vec_env_type"}


class ResumingManager(Manager):
    def __init__(self, run: ZooRun, **overrides: Any) -> None:
        options = {RENAMED.get(name, name): value for name, value in run.args.items()} | overrides
        taken = options.keys() & inspect.signature(ExperimentManager).parameters
        super().__init__(argparse.Namespace(**run.args), **{name: options[name] for name in taken})
        self._config = self._saved_config = run.config
        self.save_path, self.params_path = str(run.path), str(run.settings_path)

    @override
    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that the run saved, as its recipe file may have changed since. The checkpoint has the learning rate."""
        return self._config | {"learning_rate": 0.0}, OrderedDict(self._config)


def resume(
    folder: str | os.PathLike, progress_bar: bool = False, device: str | None = None, n_actors: int | None = None
) -> None:
    run = ZooRun(folder)
    if run.args["algo"] != ALGO:
        raise ValueError(f"{folder} is a run of {run.args['algo']}, not of {ALGO}.")
    if run.checkpoint is None:
        final = files.checked_attributes(run.final_model) if run.final_model.exists() else None
        if final and final["num_timesteps"] >= final["_total_timesteps"]:
            print(f"{folder} has finished. To train it further, pass {run.final_model} to `rl_zoo3.train -i`.")
            return
        raise FileNotFoundError(
            f"{folder} has no checkpoint of its own. Continue from a saved model with `rl_zoo3.train -i`."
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
    if clean("actor_backend", run.config.get("actor_backend", "processes")) == "ray" and n_actors != 0:
        join_named_cluster()
    try:
        model = DQNPlus.resume(
            run.checkpoint.parent,
            manager.env_maker(),
            manager.callbacks,
            device=device or manager.device,
            n_actors=n_actors,
        )
    except KeyboardInterrupt:
        manager.print_next_command("resume")
        raise
    model.env.close()
    manager.save_trained_model(model)
