"""Finds the callbacks inside a callback, and carries what they have counted across a checkpoint."""

import os
import pickle
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)

from sb3_dqnplus.env_state.slots import offers_state

EVALUATION_LISTS = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}
# What each kind of callback counts. Any other attribute may be a setting, or a flag that stopped the run.
COUNTS = {
    BaseCallback: ("n_calls", "best_mean_reward"),
    EvalCallback: ("last_mean_reward", *EVALUATION_LISTS.values()),
    EveryNTimesteps: ("last_time_trigger",),
    StopTrainingOnMaxEpisodes: ("n_episodes",),
    StopTrainingOnNoModelImprovement: ("last_best_mean_reward", "no_improvement_evals"),
}

type States = dict[tuple[str, int], dict[str, Any]]


def members(root: Any) -> list[Any]:
    """`root`, and every callback within it."""
    found = [each for each in (root if isinstance(root, list) else [root]) if isinstance(each, BaseCallback)]
    for callback in found:
        held = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
        held += callback.callbacks if isinstance(callback, CallbackList) else []
        found += [each for each in held if isinstance(each, BaseCallback) and id(each) not in map(id, found)]
    return found


def evaluators(root: Any) -> list[EvalCallback]:
    return [callback for callback in members(root) if isinstance(callback, EvalCallback)]


def _called_each_step(root: BaseCallback) -> Iterator[BaseCallback]:
    if isinstance(root, CallbackList):
        for callback in root.callbacks:
            yield from _called_each_step(callback)
    else:
        yield root


def by_name(root: BaseCallback, folder: Path) -> dict[tuple[str, int], Any]:
    """Each is known by the file that it keeps, or else its class, and by how many such come before it."""
    counts, named = Counter[str](), {}
    for callback in members(root):
        name = type(callback).__qualname__
        if isinstance(callback, EvalCallback) and callback.log_path:
            name = os.path.abspath(callback.log_path).removeprefix(str(folder))
        named[name, counts[name]] = callback
        counts[name] += 1
    return named


def has_met_its_goal(root: BaseCallback) -> bool:
    """Whether one of SB3's callbacks has seen enough, and would not say so again at once."""
    return any(map(_has_met_its_goal, members(root)))


def _has_met_its_goal(callback: Any) -> bool:
    match callback:
        case StopTrainingOnRewardThreshold():
            return callback.parent.best_mean_reward >= callback.reward_threshold
        case StopTrainingOnNoModelImprovement():
            return callback.no_improvement_evals > callback.max_no_improvement_evals
        case StopTrainingOnMaxEpisodes():
            return callback.n_episodes >= callback._total_max_episodes
    return False


def _was_cut_off(callback: Any, step: int) -> bool:
    """Whether an exception ended its evaluation at `step`."""
    is_due = (
        isinstance(callback, EvalCallback) and callback.eval_freq > 0 and callback.n_calls % callback.eval_freq == 0
    )
    return is_due and callback.n_calls > 0 and bool(callback.log_path) and callback.evaluations_timesteps[-1:] != [step]


def capture(root: BaseCallback, folder: Path, step: int, has_failed: bool) -> States:
    """:param has_failed: Whether an exception may have kept callbacks from this step, which they are then owed."""
    states: States = {}
    stepped = list(map(id, _called_each_step(root)))
    for name, callback in by_name(root, folder).items():
        keys = [key for kind, own in COUNTS.items() if isinstance(callback, kind) for key in own]
        counts = {key: value for key, value in vars(callback).items() if key in keys}
        states[name] = {"counts": deepcopy(counts)}
        state = states[name]
        if offers_state(callback):
            state["own"] = pickle.dumps(callback.get_state())
        if has_failed and id(callback) in stepped:
            is_missed = callback.num_timesteps != step
            state["counts"]["n_calls"] += is_missed
            state["is_cut_off"] = not is_missed and _was_cut_off(callback, step)
            state["is_owed"] = is_missed or state["is_cut_off"]
    return states


def restore(root: BaseCallback, folder: Path, states: States, n_calls: int) -> list[Any]:
    """Return those of SB3's callbacks that are owed a step.

    :param n_calls: For a callback that the run has not had, so that it keeps in step with the run.
    """
    named = by_name(root, folder)
    for callback in _called_each_step(root):
        callback.n_calls = n_calls
    for name in named.keys() & states:
        vars(named[name]).update(deepcopy(states[name]["counts"]))
    for name, callback in named.items():
        if "own" in states.get(name, ()) and offers_state(callback):
            callback.set_state(pickle.loads(states[name]["own"]))
    owed = [callback for name, callback in named.items() if states.get(name, {}).get("is_owed")]
    return [callback for callback in owed if isinstance(callback, EvalCallback | CheckpointCallback)]
