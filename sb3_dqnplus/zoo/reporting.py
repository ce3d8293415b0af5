"""`dqnplus report`: gives the report what it needs from zoo runs."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_dqnplus.report.page import write_report
from sb3_dqnplus.report.runs import read_run
from sb3_dqnplus.zoo import ALGO
from sb3_dqnplus.zoo.run_folder import RunFolder

# Runs that differ in nothing else are seeds of one experiment.
INCIDENTAL = {"checkpoint_dir", "checkpoint_interval", "n_threads"}
LONGEST_LABEL = 80


def _settings(folder: RunFolder) -> dict[str, Any]:
    options = {name: folder.args[name] for name in ("algo", "env", "env_kwargs", "trained_agent") if folder.args[name]}
    steps = {"n_timesteps": folder.args["n_timesteps"]} if folder.args["n_timesteps"] > 0 else {}
    return options | {name: value for name, value in (folder.config | steps).items() if name not in INCIDENTAL}


def _labels(folders: list[RunFolder]) -> list[str]:
    """Name each run by the settings in which the runs differ."""
    settings = list(map(_settings, folders))
    names = dict.fromkeys(name for each in settings for name in each)
    varied = [name for name in names if len({repr(each.get(name)) for each in settings}) > 1]
    labels = []
    for each in settings:
        label = ", ".join(f"{name}={each.get(name, 'default')}" for name in varied) or each["env"]
        first_alike = folders[settings.index(each)].path
        labels.append(label if len(label) <= LONGEST_LABEL else f"{first_alike.parent.name}/{first_alike.name}")
    return labels


def report(paths: Sequence[str | os.PathLike], output: str | os.PathLike | None = None) -> Path:
    folders = list({folder.path: folder for folder in map(RunFolder, paths)}.values())
    runs = [read_run(folder.path, label) for folder, label in zip(folders, _labels(folders), strict=True)]
    if len({run.name for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run.name = os.path.relpath(folder.path, os.path.commonpath([each.path for each in folders]))
    settings = {
        run.name: "\n".join(f"{name}: {value}" for name, value in _settings(folder).items())
        + f"\nseed: {folder.args['seed']}"
        for run, folder in zip(runs, folders, strict=True)
    }
    notes = [
        f"{run.name} has no rows in training.csv, so only its episodes are drawn." for run in runs if run.training.empty
    ]

    model = env = None
    try:
        if folders[0].args["algo"] not in (ALGO, "dqn"):
            raise ValueError(f"{runs[0].name} is a run of {folders[0].args['algo']}.")
        source, model = folders[0].latest_model()
        env = folders[0].make_env(model)
        if model.num_timesteps < model._total_timesteps or source.stem != folders[0].settings_path.name:
            notes.append(
                f"The run has not finished, so the agent shown is {source.name}, from step {model.num_timesteps:,}."
            )
    except Exception as error:  # Building the env runs the user's code, and the curves are still worth a page.
        model = env = None
        notes.append(f"No agent is shown: {error}")
    print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)
    return write_report(runs, output or folders[0].path, model, env, settings, notes)
