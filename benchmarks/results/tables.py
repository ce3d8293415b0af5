"""The tables of the manual, worked out from docs/data."""

import re
from collections.abc import Iterable, Iterator

import pandas as pd
from scipy import stats

from benchmarks.results import data, speeds
from benchmarks.results.atari import ATARI_5, atari_5, human_normalized
from benchmarks.suite import tables as suite

type Rows = Iterator[Iterable[str]]


def half_interval(values: pd.Series) -> float:
    """Half the width of the 95% confidence interval of their mean, by Student's t."""
    return values.sem() * stats.t.ppf(0.975, len(values) - 1)


def _mean(values: pd.Series, digits: int, sign: str = "") -> str:
    return f"{values.mean():{sign}.{digits}f} ± {half_interval(values):.{digits}f}"


def _time(seconds: pd.Series) -> str:
    median = seconds.median()
    return f"{median:.0f} s" if median < 300 else f"{median / 60:.0f} min"


def _run(task: str, contender: str, runs: pd.DataFrame) -> tuple[str, ...]:
    return f"`{task}`", contender, f"{round(runs.steps.median(), -3):,.0f}", _time(runs.seconds)


def pixels() -> Rows:
    yield "Task", "Agent", "Steps", "Time", "Median", "Each seed"
    for (task, contender), runs in data.read("pixels").groupby(["task", "contender"]):
        yield *_run(task, contender, runs), f"{runs.score.median():.3f}", " / ".join(map("{:.3f}".format, runs.score))


def atari() -> Rows:
    yield "Task", "Agent", "Steps", "Time", "Each seed", "Human-normalized", "Stalled"
    rows = data.read("atari")
    for (task, contender), runs in rows.groupby(["task", "contender"]):
        digits = int(runs.score.abs().max() < 100)
        each = " / ".join(f"{run.score:,.{digits}f} ± {run.standard_error:,.{digits}f}" for run in runs.itertuples())
        stalled = f"{runs.stalled.mean():.0%}" if runs.stalled.notna().all() else ""
        yield *_run(task, contender, runs), each, f"{human_normalized(task, runs.score.mean()):.0f}", stalled
    for contender, runs in rows.groupby("contender"):
        if set(ATARI_5) <= set(runs.task):
            yield "Atari-5", contender, "", "", "", f"**{atari_5(dict(runs.groupby('task').score.mean())):.0f}**", ""


def cliffwalk() -> Rows:
    medians = data.read("cliffwalk").astype({"task": int}).pivot_table("updates", "task", "contender", "median")
    yield "States", "Uniform", "Proportional", "Rank"
    for size, row in medians.iterrows():
        fewer = (f"{row[name]:,.0f} ({row.Uniform / row[name]:.1f}x fewer)" for name in ("Proportional", "Rank"))
        yield str(size), f"{row.Uniform:,.0f}", *fewer


def overestimation() -> Rows:
    yield "Lake", "Plain targets", "Double targets", "Difference, seed by seed"
    for task, runs in data.read("overestimation").groupby("task"):
        excess = runs.pivot_table("excess", "seed", "contender")
        digits = 3 if excess.Plain.mean() < 1 else 0
        yield (
            task,
            *(_mean(values, digits, "+") for values in (excess.Plain, excess.Double, excess.Double - excess.Plain)),
        )


def masks() -> Rows:
    medians = data.read("masks").pivot_table("score", ["n_actions", "steps", "task"], "contender", "median")
    yield "Task", *medians.columns
    for (*_, task), row in medians.iterrows():
        yield task, *map("{:.0f}".format, row)


def offline() -> Rows:
    names = {"Logs": "The logs", "BC": "Behaviour cloning", "CQL": "d3rlpy's CQL", "DQNPlus": "DQNPlus"}
    yield "Logs", *names.values()
    runs = data.read("offline")
    for task, own in runs.groupby("task"):
        scores = [own.score[own.contender == each] for each in names]
        spreads = [f" ({each.min():.0f} to {each.max():.0f})" * (len(each) > 1) for each in scores]
        yield task, *(f"{each.median():.0f}{spread}" for each, spread in zip(scores, spreads, strict=True))
    by_agent = [runs[runs.contender == each] for each in names]
    yield "Seeds", *(str(each.seed.nunique()) for each in by_agent)
    yield "Time", "", *(_time(each.seconds) for each in by_agent[1:])


def demonstrations() -> Rows:
    yield "Demonstrations", "Steps", "Median", "Each seed"
    for (contender, steps), runs in data.read("demonstrations").groupby(["contender", "steps"]):
        yield contender, f"{steps:,}", f"{runs.score.median():.2f}", " / ".join(map("{:.2f}".format, runs.score))


def cluster() -> Rows:
    yield "Seconds to solve CartPole", "Median", "Each seed"
    for contender, runs in data.read("cluster").groupby("contender"):
        shown = [
            "no" if seconds == float("inf") else f"{seconds:.0f}" for seconds in (runs.seconds.median(), *runs.seconds)
        ]
        yield contender, shown[0], " / ".join(shown[1:])


def markdown(name: str) -> str:
    by_name = {
        table.__name__: table
        for table in (pixels, atari, cliffwalk, overestimation, masks, offline, demonstrations, cluster, *suite.TABLES)
    }
    if name in speeds.UNITS:
        return data.markdown(speeds.rows(name))
    return data.markdown(by_name[name]())


def filled_in(page: str) -> str:
    """`page` with the table after each `<!-- table: NAME -->` made anew."""
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda found: found[1] + markdown(found[2]), page)
