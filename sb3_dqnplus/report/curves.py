"""Curves over the course of training. Runs of one group share a line, their mean, in a band of its uncertainty."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_dqnplus.report import style
from sb3_dqnplus.report.runs import Run

N_POINTS = 400
N_RESAMPLES = 2000
STEPS = "Steps"
METRICS = {"loss": "Loss", "mean_q": "Mean Q-value", "td_error": "Mean TD error", "epsilon": "Epsilon", "beta": "Beta"}

Series = Callable[[Run], tuple[pd.Series, pd.Series]]


def running_mean(values: pd.Series) -> pd.Series:
    """Over a twentieth of the run."""
    return values.rolling(max(len(values) // 20, 1), min_periods=1).mean()


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """The (2, ...) ends of the 95% percentile interval of the mean of `values`, whose first axis is the runs."""
    counts = np.random.default_rng(0).multinomial(len(values), np.full(len(values), 1 / len(values)), N_RESAMPLES)
    with np.errstate(invalid="ignore"), warnings.catch_warnings(action="ignore"):  # A run that has ended is NaN.
        means = (counts @ np.nan_to_num(values)) / (counts @ np.isfinite(values))
        return np.nanquantile(means, [0.025, 0.975], axis=0)


def _logged(column: str, run: Run) -> tuple[pd.Series, pd.Series]:
    return run.training["steps"], run.training[column]


def _smoothed(column: str, run: Run) -> tuple[pd.Series, pd.Series]:
    return run.training["steps"], running_mean(run.training[column])


def groups_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    return {group: [run for run in runs if run.group == group] for group in dict.fromkeys(run.group for run in runs)}


def _draw_group(axes: Any, runs: list[Run], series: Series, color: str, dashes: str) -> Any:
    curves = [(x[y.notna()], y.dropna()) for x, y in map(series, runs) if y.notna().any()]
    if not curves:
        return axes.plot([], [], dashes, color=color)[0]
    grid = np.linspace(min(x.iloc[0] for x, _ in curves), max(x.iloc[-1] for x, _ in curves), N_POINTS)
    # Few points, such as evaluations, are drawn where they were measured.
    if sum(len(x) for x, _ in curves) < N_POINTS:
        grid = np.unique(np.concatenate([x for x, _ in curves]))
    values = pd.DataFrame([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
    if len(curves) > 1:
        axes.fill_between(grid, *bootstrap_interval(values.to_numpy()), color=color, alpha=0.2, linewidth=0)
    return axes.plot(grid, values.mean(), dashes, color=color, marker="o" if len(grid) <= 20 else None, markersize=4)[0]


def _draw(axes: Any, runs: Sequence[Run], series: Series) -> list[Any]:
    """Return a line for each group."""
    return [
        _draw_group(axes, members, series, style.COLORS[number % len(style.COLORS)], style.DASHES[number % 4])
        for number, members in enumerate(groups_of(runs).values())
    ]


def _names(runs: Sequence[Run]) -> list[str]:
    return [name + (f" ({len(members)} runs)" if len(members) > 1 else "") for name, members in groups_of(runs).items()]


def _scores(kind: str, column: str, unit: float, run: Run) -> tuple[pd.Series, pd.Series]:
    table = getattr(run, kind)
    return table[column] / unit, running_mean(table["score"]) if kind == "episodes" else table["score"]


def learning_curves(runs: Sequence[Run]) -> Figure:
    """The scores of training episodes, and beside them those of any evaluations, against steps and wall time."""
    # The zoo evaluates Atari games with the exploration of training.
    explores = any(0 in list(run.evaluations.get("greedy", ())) for run in runs)
    titles = {"episodes": "Training episodes, running mean"}
    titles["evaluations"] = "Evaluations, with exploration" if explores else "Greedy evaluations"
    kinds = list(titles)[: 1 + any(len(run.evaluations) for run in runs)]
    figure, panels = style.new_figure(*((2, 2, 6.4) if len(kinds) > 1 else (1, 2, 3.8)), sharey=True)
    unit, seconds = ("minutes", 60) if max(run.last("seconds") for run in runs) > 300 else ("seconds", 1)
    sides = [("steps", 1, STEPS), ("seconds", seconds, f"Wall time ({unit})")]
    for number, (axes, ((column, scale, label), kind)) in enumerate(zip(panels, product(sides, kinds), strict=True)):
        lines = _draw(axes, runs, partial(_scores, kind, column, scale))
        axes.set_title(titles[kind] if number < 2 else "", fontsize="medium")
        axes.set_xlim(0, 1.02 * max(run.last(column) for run in runs) / scale or 1)
        style.label(axes, label, "" if number % 2 else "Score")
    style.add_legend(figure, lines, _names(runs))
    return figure


def training_curves(runs: Sequence[Run]) -> Figure:
    """Loss, mean Q-value, TD error, epsilon and beta."""
    figure, panels = style.new_figure(2, 3, 5.2)
    panels[-1].remove()
    for axes, (column, title) in zip(panels, METRICS.items(), strict=False):
        lines = _draw(axes, runs, partial(_logged, column))
        style.label(axes, STEPS, title)
        if not any(run.training[column].notna().any() for run in runs):
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "Not in use", ha="center", transform=axes.transAxes)
    style.add_legend(figure, lines, _names(runs))
    return figure


def overestimation(runs: Sequence[Run], greedy: tuple[float, float] | None = None) -> Figure:
    """The Q-values of recent actions beside the discounted returns that followed them.

    :param greedy: The same two for the first run's agent when it does not explore, from `greedy_values`.
    """
    groups = groups_of([run for run in runs if run.training["predicted"].notna().any()])
    figure, panels = style.new_figure(max(len(groups), 1), 1, 0.6 + 2.8 * max(len(groups), 1))
    looks = {"predicted": (style.VERMILION, "--"), "obtained": (style.BLUE, "-")}
    for axes, (name, members) in zip(panels, groups.items(), strict=False):
        lines = [_draw_group(axes, members, partial(_smoothed, column), *look) for column, look in looks.items()]
        axes.set_title(name, fontsize="medium", parse_math=False)
        style.label(axes, STEPS, "Discounted return")
    names = ["Predicted in training", "Obtained in training"]
    if greedy and runs[0].group in groups:
        end = runs[0].last("steps")
        lines += panels[0].plot(end, greedy[0], "^", color=style.VERMILION, markersize=9, markeredgecolor="black")
        lines += panels[0].plot(end, greedy[1], "o", color=style.BLUE, markersize=9, markeredgecolor="black")
        names += ["Predicted in greedy play", "Obtained in greedy play"]
    if groups:
        style.add_legend(figure, lines, names, columns=2)
    return figure


def successes(run: Run) -> Figure:
    """Which training episodes succeeded, and the running success rate. Without `is_success`, any points are success."""
    figure, (marks, rate) = style.new_figure(2, 1, 3.8, sharex=True, height_ratios=(1, 3))
    succeeded = run.episodes["success"] if "success" in run.episodes else run.episodes["score"] > 0
    marks.imshow(succeeded.to_numpy(float)[None], "Blues", vmin=0, vmax=1, aspect="auto")
    marks.set(yticks=[], title="Dark: episodes that reached the gift")
    every = max(len(succeeded) // 2000, 1)
    rate.plot(100 * running_mean(succeeded.astype(float))[::every], color=style.BLUE)
    rate.set_ylim(-2, 102)
    style.label(rate, "Training episode", "Running success rate (%)")
    return figure
