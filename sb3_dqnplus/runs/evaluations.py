"""What SB3's `EvalCallback` needs in order to be right with our models, and to carry on across a checkpoint."""

import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_dqnplus import generators
from sb3_dqnplus.env_state.keeper import EnvKeeper
from sb3_dqnplus.formats import files
from sb3_dqnplus.runs.callbacks import EVALUATION_LISTS, by_name, evaluators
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
        self.run_id = uuid.uuid4().hex
        self._callbacks: list[EvalCallback] = []
        self._keepers: dict[Any, EnvKeeper] = {}
        self._is_path_lent = False
        self._saved_scores: set[float] = set()  # Of the best models that the run knows it has written.
        self._unmarked_best = -math.inf  # The score of a best model from before checkpoint format 3.

    @contextmanager
    def attached(self, root: BaseCallback) -> Iterator[None]:
        """For one `learn`."""
        self._callbacks, known = evaluators(root), {id(keeper.envs): keeper for keeper in self._keepers.values()}
        paths = {"log_path": str(self._folder / "evaluations"), "best_model_save_path": str(self._folder)}
        taken = {os.path.abspath(getattr(each, name) or "") for each in self._callbacks[1:] for name in paths}
        with ExitStack() as stack:
            for first in self._callbacks[:1]:
                lent = {name: path for name, path in paths.items() if not getattr(first, name) and path not in taken}
                stack.enter_context(lending(first, **lent))
                self._is_path_lent = "best_model_save_path" in lent
            self._keepers = {
                name: known.get(id(callback.eval_env)) or EnvKeeper(callback.eval_env)
                for name, callback in by_name(root, self._folder).items()
                if isinstance(callback, EvalCallback)
            }
            yield

    @property
    def envs(self) -> list[Any]:
        return [keeper.envs for keeper in self._keepers.values()]

    def capture(self, is_evaluating: bool) -> dict[str, Any]:
        """In an evaluation that was cut off, an env may be in the middle of a step."""
        envs = {} if is_evaluating else {name: keeper.capture() for name, keeper in self._keepers.items()}
        return {"envs": envs, "saved_scores": self._saved_scores, "unmarked_best": self._unmarked_best}

    def restore(self, state: dict[str, Any]) -> None:
        """Each evaluation begins with a reset, so an env that cannot be restored does no harm."""
        self._saved_scores, self._unmarked_best = state["saved_scores"], state["unmarked_best"]
        with generators.left_as_they_were():
            for name in self._keepers.keys() & state["envs"]:
                self._keepers[name].restore(state["envs"][name], may_reset=False)

    def read_history(self, last_step: float = math.inf, is_unmarked: bool = False) -> None:
        """Let a callback that has made no evaluations add to those in its file, up to `last_step`."""
        for callback in self._callbacks:
            if callback.evaluations_timesteps or not callback.log_path:
                continue
            # A kill can cut the file off, and then NumPy may raise anything.
            with suppress(Exception), np.load(f"{callback.log_path}.npz") as file:
                saved, n_kept = dict(file), np.count_nonzero(file["timesteps"] <= last_step)
                self._unmarked_best = saved["results"].mean(axis=1).max() if is_unmarked else self._unmarked_best
                for key in saved.keys() & EVALUATION_LISTS:
                    setattr(callback, EVALUATION_LISTS[key], saved[key][:n_kept].tolist())

    def read_best_scores(self) -> None:
        """For a callback that the checkpoint does not know, lest its first model replace the run's best."""
        for callback in self._callbacks:
            if callback.best_model_save_path and not callback.n_calls:
                callback.best_mean_reward = self._score_of(Path(callback.best_model_save_path, BEST_MODEL))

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

    def save_if_best(self, path: Path, write: Callable[[Any], None]) -> bool:
        """If a callback is saving its best model to `path`, do that, and return True.

        The run's own file must be beaten. So must one from after the checkpoint, of which the callback knows nothing.
        """
        for callback in self._callbacks:
            own, score = Path(callback.best_model_save_path or "", BEST_MODEL), callback.last_mean_reward
            if own == path and score > callback.best_mean_reward:
                is_first = callback is self._callbacks[0]
                for target in dict.fromkeys([own.absolute(), *[self._folder / BEST_MODEL] * is_first]):
                    is_users = target == own.absolute() and not (is_first and self._is_path_lent)
                    if score > (kept := self._score_of(target)) or (is_users and kept in self._saved_scores):
                        with files.replacing(target) as file, lending(callback.model, **{SCORE: [self.run_id, score]}):
                            write(file)
                self._saved_scores.add(score)
                return True
        return False

    def _score_of(self, path: Path) -> float:
        try:
            owner, score = files.checked_attributes(path).get(SCORE) or (self.run_id, self._unmarked_best)
        except FileNotFoundError, ValueError:
            return -math.inf
        return score if owner == self.run_id else -math.inf
