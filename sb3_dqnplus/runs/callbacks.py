"""Finds the callbacks inside a callback, and carries what they have counted across a checkpoint."""

import pickle
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, CheckpointCallback, EvalCallback

from sb3_dqnplus.env_state.slots import offers_state

EVALUATION_LISTS = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}
# Those of SB3's callbacks, and of users' that follow them. Any other attribute may be a flag that stopped the run.
COUNTS = (
    *("n_calls", "best_mean_reward", "last_mean_reward", *EVALUATION_LISTS.values(), "last_time_trigger"),
    *("n_episodes", "last_best_mean_reward", "no_improvement_evals"),
)

type States = dict[tuple[str, int], dict[str, Any]]


def members(root: Any) -> list[Any]:
    """`root`, and every callback within it."""
    found = [root] if isinstance(root, BaseCallback) else []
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


def by_name(root: BaseCallback) -> dict[tuple[str, int], Any]:
    """Each is known by its class, and by how many of that class come before it."""
    counts, named = Counter[str](), {}
    for callback in members(root):
        named[name := type(callback).__qualname__, counts[name]] = callback
        counts[name] += 1
    return named


def _was_cut_off(callback: Any, step: int) -> bool:
    """Whether an exception ended its evaluation at `step`."""
    is_due = (
        isinstance(callback, EvalCallback) and callback.eval_freq > 0 and callback.n_calls % callback.eval_freq == 0
    )
    return is_due and callback.n_calls > 0 and bool(callback.log_path) and callback.evaluations_timesteps[-1:] != [step]


def capture(root: BaseCallback, step: int, has_failed: bool) -> States:
    """:param has_failed: Whether an exception may have kept callbacks from this step, which they are then owed."""
    states: States = {}
    stepped = list(map(id, _called_each_step(root)))
    for name, callback in by_name(root).items():
        counts = {key: value for key, value in vars(callback).items() if key in COUNTS}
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


def restore(root: BaseCallback, states: States, n_calls: int) -> list[Any]:
    """Return those of SB3's callbacks that are owed a step.

    :param n_calls: For a callback that the run has not had, so that it keeps in step with the run.
    """
    named = by_name(root)
    for callback in _called_each_step(root):
        callback.n_calls = n_calls
    for name in named.keys() & states:
        vars(named[name]).update(deepcopy(states[name]["counts"]))
    for name, callback in named.items():
        if "own" in states.get(name, ()) and offers_state(callback):
            callback.set_state(pickle.loads(states[name]["own"]))
    owed = [callback for name, callback in named.items() if states.get(name, {}).get("is_owed")]
    return [callback for callback in owed if isinstance(callback, EvalCallback | CheckpointCallback)]
