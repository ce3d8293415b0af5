"""Chooses the figures that suit some runs and an agent, and writes them with a page that holds them all."""

import base64
import mimetypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.vec_env import DummyVecEnv
from tqdm import tqdm

from sb3_dqnplus.report import curves, lake
from sb3_dqnplus.report.episode import Film
from sb3_dqnplus.report.greedy_values import greedy_values
from sb3_dqnplus.report.preprocessing import preprocessing_steps
from sb3_dqnplus.report.runs import Run


class Section(NamedTuple):
    file_name: str
    title: str
    caption: str
    write: Callable[[Path], None]


def _png(name: str, title: str, caption: str, draw: Callable[..., Figure], *args: Any) -> Section:
    return Section(f"{name}.png", title, caption, lambda path: draw(*args).savefig(path))


def _training_sections(runs: Sequence[Run], play: Callable[[], tuple[float, float] | None]) -> Iterator[Section]:
    caption = "Training episodes include exploration, so they score below the greedy policy."
    if not any(len(run.evaluations) for run in runs):
        caption += " To see that too, train with an EvalCallback."
    if len(curves.groups_of(runs)) < len(runs):
        caption += " Runs with equal settings share a mean, in its 95% bootstrap interval."
    yield _png("learning", "Learning curves", caption, curves.learning_curves, runs)
    if logged := [run for run in runs if len(run.training)]:
        caption = "Means over the sampled batches, and the two schedules."
        yield _png("training", "Inside the updates", caption, curves.training_curves, logged)
    if any(run.training["predicted"].notna().any() for run in runs):
        caption = (
            "The Q-values of the actions taken, and the discounted rewards that followed, as clipped or scaled for "
            "learning. Exploring lowers what training obtains, so overestimation is the gap in greedy play."
        )
        yield _png("values", "Predicted and obtained value", caption, lambda: curves.overestimation(runs, play()))


def _agent_sections(run: Run, model: Any, env: Any) -> Iterator[Section]:
    envs = model._wrap_env(env)
    caption = f"A greedy episode by the agent of {run.name}. Its choice is the orange bar."
    film = Film(model, envs)

    def save_film(path: Path) -> None:
        film.save_mp4(path)
        film.save_gif(path.with_suffix(".gif"))

    yield Section("episode.mp4", "One episode", caption + " Only its start is shown." * (not film.is_whole), save_film)
    if not isinstance(envs.unwrapped, DummyVecEnv):
        return
    game = envs.unwrapped.envs[0]
    if game.has_wrapper_attr("lake") and game.observation_space == model.observation_space:
        if len(run.episodes):
            yield _png("successes", "Reaching the gift", f"The training episodes of {run.name}.", curves.successes, run)
        caption = "Both probabilities are exact, from the lake's transition table. Tied optimal moves are all shown."
        yield _png("policy", "The policy on the map", caption, lake.policy_maps, model, game)
        yield _png("views", "The view from each cell", "All that the network is given.", lake.views, game)
    elif game.has_wrapper_attr("ale") and len(game.unwrapped.observation_space.shape or ()) > 1:
        caption = "The same moment after each wrapper that changes the image."
        yield _png("preprocessing", "Preprocessing", caption, preprocessing_steps, game)


def _summaries(runs: Sequence[Run]) -> Iterator[tuple[str, list[str]]]:
    """A row of the table for each run, and one for each group of several."""
    for group, members in curves.groups_of(runs).items():
        scores = np.array(
            [[run.episodes["score"].iloc[-100:].mean(), run.evaluations["score"].iloc[-1:].mean()] for run in members]
        )
        for run, own in zip(members, scores, strict=True):
            counts = [f"{run.last('steps'):,.0f}", f"{len(run.episodes):,}", f"{run.last('seconds') / 60:,.1f}"]
            yield run.name, [*counts, *("" if np.isnan(score) else f"{score:,.2f}" for score in own)]
        if len(members) > 1:
            means = zip(scores.mean(axis=0), *curves.bootstrap_interval(scores), strict=True)
            texts = ["" if np.isnan(mean) else f"{mean:,.2f} ({low:,.2f} to {high:,.2f})" for mean, low, high in means]
            yield f"Mean of {group}", ["", "", "", *texts]


def write_report(
    runs: Sequence[Run],
    folder: str | os.PathLike,
    model: Any = None,
    env: Any = None,
    settings: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Write report.html and its figures to `folder`, and return the page's path.

    :param model: The agent of the first run. It is shown playing `env`, which should not be its training env.
    :param settings: Text to show at the end, under each title.
    :param notes: Remarks to show at the top.
    """
    if (model is None) != (env is None):
        raise ValueError("To show an agent, pass both `model` and an `env` for it to play.")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)

    def play() -> tuple[float, float] | None:
        # An env that is only played gives no normalized rewards to compare with.
        return greedy_values(model, env) if model and not model._learns_scaled_rewards else None

    sections = [*_training_sections(runs, play), *(_agent_sections(runs[0], model, env) if model else ())]
    sources = []
    for section in (progress := tqdm(sections, leave=False, disable=None)):
        progress.set_description(section.title)
        section.write(path := folder / section.file_name)
        sources.append(
            f"data:{mimetypes.guess_file_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        )

    template = jinja2.Template((files(__package__) / "page.html").read_text("utf-8"), autoescape=True, trim_blocks=True)
    title = runs[0].name + (f" and {len(runs) - 1} more" if len(runs) > 1 else "")
    page = template.render(
        title=title,
        rows=list(_summaries(runs)),
        sections=zip(sections, sources, strict=True),
        settings=settings,
        notes=notes,
    )
    (path := folder / "report.html").write_text(page, "utf-8", errors="replace")
    return path
