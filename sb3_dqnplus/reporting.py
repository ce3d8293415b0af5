"""From the folders of runs, made in Python or by the zoo, to their report."""

import glob
import html
import json
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus import generators
from sb3_dqnplus.dqn_plus import DQNPlus
from sb3_dqnplus.report.page import write_report
from sb3_dqnplus.report.runs import read_run
from sb3_dqnplus.runs import env_copy
from sb3_dqnplus.runs import folder as names
from sb3_dqnplus.runs.settings import OF_THE_FOLDER
from sb3_dqnplus.training.offline import has_no_env

# Runs that differ in nothing else are seeds of one experiment.
INCIDENTAL = {"seed", "n_threads", *OF_THE_FOLDER}
LONGEST_LABEL = 80
ZOO_OPTIONS = "*/args.yml"


class Report(NamedTuple):
    """A notebook shows the page itself."""

    path: Path

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text("utf-8"))
        frame = 'sandbox="allow-downloads" title="Report" style="width: 100%; height: 80vh; border: 0"'
        return f'<iframe {frame} srcdoc="{page}"></iframe>'


class _PythonRun:
    """It offers what a `ZooRun` does."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def settings(self) -> dict[str, Any]:
        if not (path := self.path / names.SETTINGS).exists():
            return {"env": self.path.name}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is cut off or corrupt ({error}).") from error

    @property
    def latest_model(self) -> Path:
        for path in (names.RunFolder(self.path).checkpoint, self.path / names.BEST_MODEL):
            if path.is_file():
                return path
        raise FileNotFoundError(f"{self.path} holds no saved model yet.")

    def register_envs(self) -> None:
        if (path := self.path / names.ENV_COPY).exists():
            env_copy.find_modules(path)

    def make_env(self) -> VecEnv:
        return env_copy.rebuild(self.path / names.ENV_COPY)


def _is_run(path: Path) -> bool:
    return any(any(path.glob(pattern)) for pattern in (names.EPISODES, "*monitor.csv", ZOO_OPTIONS))


def _runs_at(given: str | os.PathLike) -> list[Path]:
    """A run, the runs in a folder, or those that match a pattern, which a Windows shell would not expand."""
    path = Path(given).expanduser()
    matches = [path] if path.is_dir() else [Path(each) for each in glob.glob(str(path)) if os.path.isdir(each)]
    if not matches:
        raise FileNotFoundError(f"There is no folder {given}.")
    runs = [run for each in matches for run in ([each] if _is_run(each) else filter(_is_run, each.glob("*/")))]
    if not runs:
        example = next(filter(_is_run, path.glob("*/*/")), "logs/dqnplus/CartPole-v1_1")
        raise FileNotFoundError(f"{given} holds no run. Name a `checkpoint_dir`, or a zoo run's folder like {example}.")
    return sorted(run.resolve() for run in runs)


def _opened(path: Path) -> Any:
    if not any(path.glob(ZOO_OPTIONS)):
        return _PythonRun(path)
    from sb3_dqnplus.zoo.zoo_run import ZooRun  # Importing the zoo changes gymnasium, so only its own runs do that.

    return ZooRun(path)


def _labels(paths: list[Path], all_settings: list[dict[str, Any]]) -> list[str]:
    """Name each run by the settings in which the runs differ."""
    settings = [{name: value for name, value in each.items() if name not in INCIDENTAL} for each in all_settings]
    keys = dict.fromkeys(name for each in settings for name in each)
    varied = [name for name in keys if len({repr(each.get(name)) for each in settings}) > 1]
    labels = []
    for each in settings:
        label = ", ".join(f"{name}={each.get(name, 'default')}" for name in varied) or each["env"]
        first_alike = paths[settings.index(each)]
        labels.append(label if len(label) <= LONGEST_LABEL else f"{first_alike.parent.name}/{first_alike.name}")
    return labels


def make_report(*folders: str | os.PathLike, output: str | os.PathLike | None = None, env: Any = None) -> Report:
    """Write report.html for one or more runs, finished or not. The agent shown is the first run's.

    :param folders: Each is a `checkpoint_dir`, a zoo run's folder, or a folder of these.
    :param output: The folder to write to. By default, the first run's.
    :param env: For the agent to play, without any `VecNormalize`. By default, the run's own is built again.
    """
    if not (paths := list(dict.fromkeys(run for folder in folders for run in _runs_at(folder)))):
        raise ValueError("Name the folder of at least one run.")
    first, *_ = opened = list(map(_opened, paths))
    settings = [each.settings() for each in opened]
    runs = list(map(read_run, paths, _labels(paths, settings), strict=True))
    if len({run.name for run in runs}) < len(runs):
        for run, path in zip(runs, paths, strict=True):
            run.name = os.path.relpath(path, os.path.commonpath(paths))
    texts = {
        run.name: "\n".join(f"{name}: {value}" for name, value in each.items())
        for run, each in zip(runs, settings, strict=True)
    }

    with ExitStack() as stack:
        stack.enter_context(generators.left_as_they_were())
        # Some envs want a display even to draw off screen, and highway-env draws nothing on SDL's "dummy" one.
        stack.enter_context(patch.dict(os.environ, SDL_VIDEODRIVER="offscreen"))
        notes = []
        model: DQNPlus | None
        try:
            first.register_envs()
            source = first.latest_model
            env = stack.enter_context(closing(first.make_env())) if env is None else env
            model = DQNPlus.load_to_play(source, env)
            if has_no_env(model.env):
                raise ValueError("the run has no env. In Python, pass `env` to `make_report`.")
        except Exception as error:  # Building the env runs the user's code, and the curves are still worth a page.
            model = env = None
            notes.append(f"No agent is shown: {error}")
        if model and model.num_timesteps < model._total_timesteps:
            notes.append(
                f"The run has not finished, so the agent shown is {source.name}, from step {model.num_timesteps:,}."
            )
        print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)
        return Report(write_report(runs, output or paths[0], model, model and model.env, texts, notes))
