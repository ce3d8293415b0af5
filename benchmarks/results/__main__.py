"""Rewrite the tables and curves of the manual from docs/data."""

import math

import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import data, tables
from sb3_dqnplus.report import style

MOST_COLUMNS = 3
CURVES = {
    "atari": "Training score",
    "overestimation": "Learned minus exact value",
}


def draw(study: str, quantity: str) -> Figure:
    """A panel for each task, with each contender's mean over seeds and a band from its worst seed to its best."""
    rows = data.read(study)
    contenders = sorted(set(rows.contender))
    n_tasks = rows.task.nunique()
    n_lines, n_columns = math.ceil(n_tasks / MOST_COLUMNS), min(n_tasks, MOST_COLUMNS)
    figure, panels = style.new_figure(n_lines, n_columns, 1 + 2.4 * n_lines)
    for spare in panels[n_tasks:]:
        spare.remove()
    lines = {}
    for axes, (task, task_rows) in zip(panels[:n_tasks], rows.groupby("task"), strict=True):
        for contender, runs in task_rows.groupby("contender"):
            curves, place = data.curves(runs).dropna(axis=1, how="all"), contenders.index(contender)
            steps = (curves.columns + 0.5) / data.N_CURVE_POINTS * np.median(runs.steps)
            color, dashes = style.COLORS[place], style.DASHES[place % len(style.DASHES)]
            (lines[contender],) = axes.plot(steps, curves.mean(), dashes, color=color)
            axes.fill_between(steps, curves.min(), curves.max(), color=color, alpha=0.12, linewidth=0)
        axes.set_title(task, fontsize="medium")
        style.label(axes, "Steps", quantity if axes is panels[0] else "")
    style.add_legend(figure, [lines[name] for name in contenders], contenders)
    return figure


if __name__ == "__main__":
    for study, quantity in CURVES.items():
        draw(study, quantity).savefig(data.DOCS / "images" / f"{study}.png", dpi=100)
    for page in data.DOCS.glob("*.md"):
        page.write_text(tables.filled_in(page.read_text("utf-8")), "utf-8")
