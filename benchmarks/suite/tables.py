"""The manual's tables of the suite, worked out from docs/data."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.results import data
from benchmarks.suite.tasks import SET_ASIDE, SPACES, SUITE, TASKS

OURS, PEERS = "DQNPlus", ["SB3 DQN", "SB3 PPO"]
N_RESAMPLES = 2000

type Rows = Iterator[Iterable[str]]


def _shown(score: float) -> str:
    size = abs(score)
    return f"{score:.3f}" if size < 1 else f"{score:.1f}" if size < 50 else f"{score:,.0f}"


def _runs() -> pd.DataFrame:
    """With each score normalized: 0 is random play, and 1 the task's mark, or else the best contender's median."""
    runs = data.read("suite")
    medians = runs.pivot_table("score", "task", "contender", "median")
    marks = pd.Series({name: task.mark for name, task in TASKS.items()}, dtype=float)
    marks = marks.fillna(medians[[OURS, *PEERS]].max(axis=1))
    random, mark = runs.task.map(medians.Random), runs.task.map(marks)
    return runs.assign(normalized=(runs.score - random) / (mark - random))


def _scores(names: Iterable[str]) -> Iterator[tuple[str, pd.Series, list[str]]]:
    runs = _runs()
    for name in names:
        scores = runs[runs.task == name].groupby("contender").score
        ours, medians = scores.get_group(OURS), scores.median()
        others = [_shown(medians[each]) if each in medians else "" for each in ("Random", *PEERS)]
        yield name, ours, [*others, f"**{_shown(ours.median())}**", " / ".join(map(_shown, ours))]


def suite() -> Rows:
    yield "Task", "Steps", "Random", *PEERS, OURS, "Each seed", "Mark"
    for name, ours, cells in _scores(SUITE):
        task = SUITE[name]
        yield name, f"{task.steps:,}", *cells, f"{task.mark:g}" + ("" if ours.median() >= task.mark else ", missed")


def set_aside() -> Rows:
    yield "Task", "Random", *PEERS, OURS, "Each seed"
    for name, _, cells in _scores(SET_ASIDE):
        yield name, *cells


def _interquartile_mean(runs: pd.DataFrame) -> float:
    """With equal weight for each task, however many seeds it has."""
    by_task = [each.to_numpy() for _, each in runs.groupby("task").normalized]
    n_each = np.lcm.reduce([*map(len, by_task)])
    return stats.trim_mean(np.concatenate([each.repeat(n_each // len(each)) for each in by_task]), 0.25)


def summary() -> Rows:
    yield "Tasks", "Agent", "Interquartile mean", "Time for one run of each"
    runs = _runs()
    shared = runs.pivot_table("score", "task", "contender")[[OURS, *PEERS]].dropna().index
    for title, names in (("Suite", SUITE), ("Set aside", SET_ASIDE)):
        for contender in (*PEERS, OURS):
            own = runs[runs.task.isin(shared.intersection(list(names))) & (runs.contender == contender)]
            seconds = own.groupby("task").seconds.median().sum()
            yield f"{title} ({own.task.nunique()})", contender, f"{_interquartile_mean(own):.2f}", f"{seconds:,.0f} s"


def ablation() -> Rows:
    """Each change's runs are set against the mean of all the defaults' runs of the same task."""
    yield "Change", "Runs", "Change in normalized score", "95% interval", "Time"
    runs, rng = _runs().set_index("task"), np.random.default_rng(0)
    ours = runs[runs.contender == OURS].groupby("task")[["normalized", "seconds"]].mean()
    for change, own in runs[~runs.contender.isin([OURS, "Random", *PEERS])].groupby("contender"):
        differences = (own.normalized - ours.normalized).dropna().to_numpy()
        low, high = np.percentile(rng.choice(differences, (N_RESAMPLES, len(differences))).mean(axis=1), [2.5, 97.5])
        time = (own.seconds / ours.seconds).median()
        yield change, str(len(differences)), f"{differences.mean():+.2f}", f"{low:+.2f} to {high:+.2f}", f"{time:.2f}x"


def race() -> Rows:
    runs = data.read("race")
    contenders = [*sorted(set(runs.contender) - {OURS}), OURS]
    yield "Seconds to solve", *contenders
    for task, own in runs.groupby("task"):
        each = own.groupby("contender").seconds.agg(
            lambda seconds: " / ".join(f"{one:.{one < 10:d}f}" for one in seconds)
        )
        yield task, *(each.get(contender, "").replace("inf", "no") for contender in contenders)


def spaces() -> Rows:
    yield "Task", "Random", "Peer", "Its steps", "Its score", "Its time", "Our steps", OURS, "Each seed", "Our time"
    runs = data.read("spaces")
    for name, task in SPACES.items():
        random, peer, ours = (runs[(runs.task == name) & (runs.contender == each)] for each in ("Random", "Peer", OURS))
        theirs = task.peer, f"{task.steps:,}", " / ".join(map(_shown, peer.score)), f"{peer.seconds.median():.0f} s"
        own = (
            f"**{_shown(ours.score.median())}**",
            " / ".join(map(_shown, ours.score)),
            f"{ours.seconds.median():.0f} s",
        )
        yield name, _shown(random.score.median()), *theirs, f"{task.steps * task.our_share:,.0f}", *own


TABLES = (suite, set_aside, summary, ablation, race, spaces)
