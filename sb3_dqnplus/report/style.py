"""How every figure looks. Figures are made without pyplot, so they need no display and change no global setting."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

# The palette of Okabe and Ito, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, BLACK = COLORS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#000000",
)
DASHES = ("-", "--", ":", "-.")
WIDTH = 9  # Inches: shown 900 pixels wide, the text keeps its size.


def new_figure(rows: int, columns: int, height: float, **kwargs: Any) -> tuple[Figure, Any]:
    figure = Figure((WIDTH, height), dpi=130, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **kwargs).ravel()


def label(axes: Any, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] >= 1000 else "{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def add_legend(figure: Figure, handles: list[Any], names: list[str], columns: int | None = None) -> None:
    columns = columns or max(1, min(len(names), 90 // (max(map(len, names)) + 8)))
    legend = figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A run's name may hold dollar signs.
