"""Frozen Lake: the learned policy beside the best one, and what the agent sees."""

from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from sb3_dqnplus.envs.lake_odds import best_success_probability, optimal_q_values, success_probability
from sb3_dqnplus.report import style

ARROWS = "←↓→↑"
ENDINGS: dict[Any, str] = {b"H": "hole", b"G": "gift"}


def _draw_map(axes: Any, cells: np.ndarray, q_values: np.ndarray, tolerance: float, top: float) -> Any:
    values = np.where(np.isin(cells, list(ENDINGS)), np.nan, q_values.max(axis=1).reshape(cells.shape))
    axes.set(facecolor="0.88", xlabel="Column", ylabel="Row", xticks=range(cells.shape[1]), yticks=range(len(cells)))
    for cell, (row, column) in enumerate(np.ndindex(cells.shape)):
        value = values[row, column]
        arrows = "".join(arrow for arrow, q in zip(ARROWS, q_values[cell], strict=True) if q >= value - tolerance)
        text = ENDINGS.get(cells[row, column]) or f"{arrows}\n{value:.2f}"
        color = "white" if value < 0.55 * top else "black"
        axes.text(column, row, text, ha="center", va="center", color=color, size=min(13, 68 / max(cells.shape)))
    return axes.imshow(values, "cividis", vmin=0, vmax=top)


def policy_maps(model: Any, env: gym.Env) -> Figure:
    """The greedy arrow and value on each cell, beside the optimal ones at the model's gamma."""
    lake, view = env.get_wrapper_attr("lake"), env.get_wrapper_attr("view")
    learned, optimal = model.q_values(np.stack([view(cell) for cell in lake.P])), optimal_q_values(env, model.gamma)
    figure, (left, right) = style.new_figure(1, 2, 4.4)
    top = max(optimal.max(), 1e-9)
    _draw_map(left, lake.desc, learned, 0, top)
    figure.colorbar(_draw_map(right, lake.desc, optimal, 1e-9, top), label="Value of the best action", shrink=0.8)
    left.set_title(f"Learned: succeeds {success_probability(model, env):.1%}")
    right.set_title(f"Optimal: at most {best_success_probability(env):.1%}")
    return figure


def views(env: gym.Env) -> Figure:
    """What the agent sees on each cell."""
    lake, view = env.get_wrapper_attr("lake"), env.get_wrapper_attr("view")
    images = [np.pad(view(cell)[0], 3) for cell in lake.P]
    figure, (axes,) = style.new_figure(1, 1, 7)
    sheet = np.block([images[row * lake.ncol : (row + 1) * lake.ncol] for row in range(lake.nrow)])
    axes.imshow(sheet, "gray", vmin=0, vmax=255, extent=(-0.5, lake.ncol - 0.5, lake.nrow - 0.5, -0.5))
    axes.set(xlabel="Agent's column", ylabel="Agent's row", xticks=range(lake.ncol), yticks=range(lake.nrow))
    return figure
