"""What SB3's `EvalCallback` needs in order to be right with our models, and to carry on across a checkpoint."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_dqnplus.env_state.keeper import EnvKeeper
from sb3_dqnplus.formats import files
from sb3_dqnplus.runs.callbacks import EVALUATION_LISTS, evaluators
from sb3_dqnplus.runs.folder import BEST_MODEL
from sb3_dqnplus.runs.interrupts import Interrupts
from sb3_dqnplus.vec_envs.evaluation import EvaluationEnv

# The attribute in which a best model holds its run and its score, so that no kill can part them.
SCORE = "_evaluated_as"


@contextmanager
def lending(owner: Any, **attributes: Any) -> Iterator[None]:
    own = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update({name: own[name] for name, lent in attributes.items() if getattr(owner, name) is lent})


def with_masks_and_limits(callback: EvalCallback, model: Any, interrupts: Interrupts | None) -> Any:
    before_step = interrupts.give_up_if_overdue if interrupts else lambda: None
    return lending(callback, eval_env=EvaluationEnv(callback.eval_env, model, before_step))


class Evaluations:
    """Looks after the evaluations of one run. Those of its first `EvalCallback` also go to its `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._callbacks: list[EvalCallback] = []
        self._keepers: list[EnvKeeper] = []
        self._unmarked_best = -math.inf  # The score of a best model from before checkpoint format 3.

    def attach(self, root: BaseCallback) -> list[Any]:
        """Return the contexts to enter for one `learn`."""
        self._callbacks, known = evaluators(root), {id(keeper.envs): keeper for keeper in self._keepers}
        self._keepers = [known.get(id(each.eval_env)) or EnvKeeper(each.eval_env) for each in self._callbacks]
        contexts = []
        for callback in self._callbacks[:1]:
            paths = {"log_path": str(self._folder / "evaluations"), "best_model_save_path": str(self._folder)}
            taken = {os.path.abspath(getattr(each, name) or "") for each in self._callbacks[1:] for name in paths}
            lent = {name: path for name, path in paths.items() if getattr(callback, name) is None and path not in taken}
            contexts.append(lending(callback, **lent))
        return contexts

    @property
    def envs(self) -> list[Any]:
        return [keeper.envs for keeper in self._keepers]

    def capture(self, is_evaluating: bool) -> dict[str, Any]:
        """In an evaluation that was cut off, an env may be in the middle of a step."""
        envs = [] if is_evaluating else [keeper.capture() for keeper in self._keepers]
        return {"envs": envs, "unmarked_best": self._unmarked_best}

    def restore_envs(self, state: dict[str, Any]) -> None:
        """Each evaluation begins with a reset, so an env that cannot be restored does no harm."""
        self._unmarked_best = state["unmarked_best"]
        for keeper, captured in zip(self._keepers, state["envs"], strict=False):
            keeper.restore(captured, may_reset=False)

    def read_history(self, last_step: float, is_unmarked: bool) -> None:
        """Let a callback that has made no evaluations add to those in its file, up to `last_step`."""
        for callback in self._callbacks:
            if callback.evaluations_timesteps or not callback.log_path:
                continue
            # A kill can cut the file off, and then NumPy may raise anything.
            with suppress(Exception), np.load(f"{callback.log_path}.npz") as file:
                saved, is_kept = dict(file), file["timesteps"] <= last_step
                scores = saved["results"].mean(axis=1)
                self._unmarked_best = scores.max() if is_unmarked else self._unmarked_best
                for key in saved.keys() & EVALUATION_LISTS:
                    setattr(callback, EVALUATION_LISTS[key], saved[key][: np.count_nonzero(is_kept)].tolist())
                callback.best_mean_reward = scores[is_kept].max(initial=-np.inf)

    def write_history(self) -> None:
        """Make each callback's file agree with its lists."""
        for callback in self._callbacks:
            if not callback.log_path:
                continue
            path = Path(f"{callback.log_path}.npz")
            lists = {key: getattr(callback, name) for key, name in EVALUATION_LISTS.items() if getattr(callback, name)}
            if not lists:
                continue
            # All rows of the file must be equally long, so a new number of episodes needs a new file.
            if len(lists["results"][-1]) != callback.n_eval_episodes:
                path = path.with_stem(f"{path.stem}_until_{lists['timesteps'][-1]}")
                vars(callback).update({name: [] for name in EVALUATION_LISTS.values()})
            with files.replacing(path) as file:
                np.savez(file, **lists)

    def save_if_best(self, path: Path, write: Callable[[Any], None], run_id: str) -> bool:
        """If a callback is saving its best model to `path`, do that unless the file there is better."""
        for callback in self._callbacks:
            own = Path(callback.best_model_save_path or "", BEST_MODEL)
            if own == path and callback.last_mean_reward > callback.best_mean_reward:
                score, is_first = callback.last_mean_reward, callback is self._callbacks[0]
                for target in dict.fromkeys([own.absolute(), *[self._folder / BEST_MODEL] * is_first]):
                    if score > self._score_of(target, run_id):
                        with files.replacing(target) as file, lending(callback.model, **{SCORE: [run_id, score]}):
                            write(file)
                return True
        return False

    def _score_of(self, path: Path, run_id: str) -> float:
        try:
            owner, score = files.checked_attributes(path).get(SCORE) or (run_id, self._unmarked_best)
        except FileNotFoundError, ValueError:
            return -math.inf
        return score if owner == run_id else -math.inf
