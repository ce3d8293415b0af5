"""A model's run in its `checkpoint_dir`: what is logged, and when checkpoints are written."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_dqnplus.env_state.keeper import EnvKeeper, uncaptured
from sb3_dqnplus.formats import files, pickles
from sb3_dqnplus.runs import callbacks, checkpoints, env_copy, settings
from sb3_dqnplus.runs import folder as names
from sb3_dqnplus.runs.evaluations import Evaluations
from sb3_dqnplus.runs.folder import RunFolder
from sb3_dqnplus.runs.interrupts import Interrupts
from sb3_dqnplus.runs.logs import Logs
from sb3_dqnplus.runs.resuming import Resumer
from sb3_dqnplus.runs.step_table import carrying_on
from sb3_dqnplus.runs.training_log import TrainingLog
from sb3_dqnplus.saving import normalization

SECONDS_BETWEEN_CHECKPOINTS = 600.0
SECONDS_BETWEEN_LOOKS_AT_SIGNALS = 0.1


class _WithRun(CallbackList):
    """The user's callback, with the run's log before it. A signal stops training as a callback would."""

    def __init__(self, members: list[BaseCallback], interrupts: Interrupts) -> None:
        super().__init__(members)
        self._interrupts = interrupts

    @override
    def _on_step(self) -> bool:
        return super()._on_step() and self._interrupts.pending is None


class Run:
    """One model's use of one folder, over all its calls of `learn`."""

    _callback: BaseCallback

    def __init__(self, model: Any, path: str | Path) -> None:
        self._model, self.folder = model, RunFolder(path)
        self.interrupts, self.logs = Interrupts(), Logs(self.folder.path)
        self.evaluations = Evaluations(self.folder.path)
        self.resumer = Resumer(model, self)
        self._keeper: EnvKeeper | None = None
        self.last_written: dict[str, Any] | None = None  # Of the last checkpoint, what this process may need.
        self.is_cut_short = False

    @property
    def has_begun(self) -> bool:
        return self.last_written is not None

    def require_free_folder(self) -> None:
        # A model with a run of its own, or a copy of one, would lose it.
        may_take_up = self._model.auto_resume and not (self.has_begun or self._model._is_copy_of_a_run)
        if self.folder.holds_another_run and not may_take_up:
            raise ValueError(
                f"{self.folder.path} holds the checkpoint of another run. Take that up with `auto_resume=True`, "
                f"`DQNPlus.resume(folder, env)` or `dqnplus resume RUN_DIR`; or delete its {names.CHECKPOINT}, "
                "or choose another `checkpoint_dir`."
            )

    def env_keeper(self) -> EnvKeeper:
        if self._keeper is None or self._keeper.envs is not self._model.env:
            self._keeper = EnvKeeper(self._model.env)
            with carrying_on(names.ENV_COPY), files.replacing(self.folder.path / names.ENV_COPY) as file:
                pickles.dump(env_copy.capture(self._model.env), file)
        return self._keeper

    def extended(self, callback: BaseCallback) -> BaseCallback:
        members = callbacks.members(callback)
        is_logged = any(isinstance(each, TrainingLog) and each.folder == self.folder.path for each in members)
        logs = [] if is_logged else [TrainingLog(self.folder.path)]
        self._callback = _WithRun([*logs, callback], self.interrupts)
        for each in (*logs, self._callback):
            each.model = self._model
        return self._callback

    @contextmanager
    def attached(self, learn_kwargs: dict[str, Any]) -> Iterator[None]:
        """Around all that callbacks do."""
        self._learn_kwargs, self.is_cut_short = learn_kwargs, True
        with self.evaluations.attached(self._callback):
            if resumed := self.resumer.resumed:
                if resumed["evaluations"]:
                    self.evaluations.restore(resumed["evaluations"])
                self.evaluations.read_history(self._model.num_timesteps, is_unmarked=not resumed["callbacks"])
                self.evaluations.read_best_scores()
            elif self.last_written:
                self.evaluations.read_history()
            all_envs = [self._model.env, *self.evaluations.envs]
            self.logs.attach(self._model, all_envs)
            with self.interrupts.held_back(all_envs):
                yield

    def start(self) -> bool:
        """After the callbacks have started, as a checkpoint's values are later. Return whether to take any steps."""
        model, resumed, self.resumer.resumed = self._model, self.resumer.resumed, None
        owed, n_calls = [], model.num_timesteps // model.n_envs
        if resumed:
            owed = callbacks.restore(self._callback, self.folder.path, resumed["callbacks"] or {}, n_calls)
        self.evaluations.write_history()
        for callback in owed:
            callback._on_step()
        self._next_look = 0.0
        self.write()
        return not (resumed and callbacks.has_met_its_goal(self._callback))

    def write_if_due(self) -> None:
        now, interval = time.monotonic(), self._model.checkpoint_interval
        if now > self._next_look:
            self._next_look = now + SECONDS_BETWEEN_LOOKS_AT_SIGNALS
            self.interrupts.take_over()
        if interval:
            is_due = self._model.num_timesteps // interval > self._last_step // interval
        else:
            is_due = now - self._last_time >= SECONDS_BETWEEN_CHECKPOINTS
        if is_due:
            self.write()

    def finish(self) -> None:
        self.is_cut_short = self.interrupts.pending is not None
        if self.write() and self.is_cut_short:
            self._say_stopped()

    def write_after(self, error: BaseException, has_envs: bool) -> None:
        """The model is whole. Nothing that goes wrong here may hide `error` from the user."""
        normalizer = self._model.get_vec_normalize_env()
        if normalizer is not None and not normalization.is_finite(normalizer):
            return
        try:
            if self.write(has_failed=True, has_envs=has_envs):
                self._say_stopped()
        except Exception as other:
            error.add_note(f"No checkpoint could be written after this error, because of {other!r}.")

    def _say_stopped(self) -> None:
        print(f"Stopped at step {self._last_step}, with a checkpoint in {self.folder.path}", file=sys.stderr)

    def write(self, has_failed: bool = False, has_envs: bool = True) -> bool:
        model, folder = self._model, self.folder
        self._last_step, self._last_time = model.num_timesteps, time.monotonic()
        self.resumer.latest = settings.describe(model, self.resumer.given["env"])
        states = callbacks.capture(self._callback, folder.path, model.num_timesteps, has_failed and has_envs)
        is_evaluating = any(state.get("is_cut_off") for state in states.values())
        with carrying_on(f"the checkpoint of step {self._last_step} to {folder.path}"):
            saved = checkpoints.capture(model) | {
                "id": self.evaluations.run_id,
                "calls": tuple(self.resumer.calls),
                "learn_kwargs": self._learn_kwargs,
                "settings": {"given": self.resumer.given, "latest": self.resumer.latest},
                "envs": self._capture_envs(has_envs),
                "callbacks": states,
                "evaluations": self.evaluations.capture(is_evaluating),
                "logs": self.logs.capture(model.logger),
            }
            folder.write(model.save, {"run": saved, "replay_buffer": model.replay_buffer})
            self.last_written, self._last_time = {"callbacks": states}, time.monotonic()
            with files.replacing(folder.path / names.SETTINGS) as file:
                shown = settings.for_people(self.resumer.given) | {"total_timesteps": self.resumer.calls.total}
                file.write(json.dumps(shown, indent=2).encode())
            if normalizer := model.get_vec_normalize_env():
                with files.replacing(folder.path / names.NORMALIZER) as file:
                    pickles.dump(normalizer, file)
            return True
        return False

    def _capture_envs(self, are_whole: bool) -> dict[str, Any]:
        if self._model._feed:
            return uncaptured("The envs were those of actors")
        return self.env_keeper().capture() if are_whole else uncaptured("An env had failed")
