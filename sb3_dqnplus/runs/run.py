"""A model's run in its `checkpoint_dir`: when checkpoints are written, and how the run is taken up again."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, override

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_dqnplus.env_state.keeper import EnvKeeper, uncaptured
from sb3_dqnplus.formats import files, pickles
from sb3_dqnplus.runs import callbacks, checkpoints, env_copy, settings
from sb3_dqnplus.runs import folder as names
from sb3_dqnplus.runs.evaluations import Evaluations
from sb3_dqnplus.runs.folder import RunFolder
from sb3_dqnplus.runs.interrupts import Interrupts
from sb3_dqnplus.runs.logs import Logs
from sb3_dqnplus.runs.step_table import carrying_on
from sb3_dqnplus.runs.training_log import TrainingLog
from sb3_dqnplus.saving import models, normalization

SECONDS_BETWEEN_CHECKPOINTS = 600.0
SECONDS_BETWEEN_LOOKS_AT_SIGNALS = 0.1


class Calls(NamedTuple):
    """The steps that a script has asked of `learn` in all: before its latest call, and with it."""

    before: int = 0
    total: int = 0

    def n_left(self, now: Calls, model: dict[str, Any]) -> int:
        """The steps that `model`, which got this far under these calls, must take for those of `now`."""
        return model["_total_timesteps"] + now.total - self.total - model["num_timesteps"]

    def is_past(self, now: Calls, model: dict[str, Any]) -> bool:
        return now.total <= self.before or (now.total < self.total and self.n_left(now, model) <= 0)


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
        self._keeper: EnvKeeper | None = None
        self._calls = Calls()
        self._given: settings.Described = {}  # As the script set them, whatever callbacks have done since.
        self._latest: settings.Described = {}
        self._resumed: dict[str, Any] | None = None  # A checkpoint whose callbacks have yet to be restored.
        self._last_written: dict[str, Any] | None = None
        self.is_cut_short = self._has_weights = False

    @property
    def has_begun(self) -> bool:
        return self._last_written is not None

    def require_free_folder(self) -> None:
        # A model with a run of its own, or a copy of one, would lose it.
        may_take_up = self._model.auto_resume and not (self.has_begun or self._model._is_copy_of_a_run)
        if self.folder.holds_another_run and not may_take_up:
            raise ValueError(
                f"{self.folder.path} holds the checkpoint of another run. Take that up with `auto_resume=True`, "
                f"`DQNPlus.resume(folder, env)` or `dqnplus resume RUN_DIR`; or delete its {names.CHECKPOINT}, "
                "or choose another `checkpoint_dir`."
            )

    def _env_keeper(self) -> EnvKeeper:
        if self._keeper is None or self._keeper.envs is not self._model.env:
            self._keeper = EnvKeeper(self._model.env)
            with carrying_on(names.ENV_COPY), files.replacing(self.folder.path / names.ENV_COPY) as file:
                pickles.dump(env_copy.capture(self._model.env), file)
        return self._keeper

    # Taking up a checkpoint

    def resume(self, replaced: dict[str, Any]) -> dict[str, Any]:
        """For a model that was loaded from the checkpoint, with `replaced`. Return what its `learn` must be given."""
        model, saved = self._model, checkpoints.read(self.folder)
        checkpoints.require_same_envs(model, self.folder, saved)
        model.checkpoint_dir, model.checkpoint_interval = self.folder.path, saved["checkpoint_interval"]
        own = {*replaced, *["lr_schedule"] * ("learning_rate" in replaced)}
        own |= {"_default_schedule" for name in replaced if name.startswith("exploration_")}
        schedules = {*settings.SCHEDULES, "exploration_schedule"} - own
        checkpoints.restore_replaced(model, self.folder, saved, {settings.TRAINABLE, *schedules})
        model.lr_schedule = replaced.get("lr_schedule", model.lr_schedule)
        self._given = saved["settings"]["given"] if saved["settings"] else settings.describe(model)
        self._take_up(saved)
        self._calls = self._calls_of(saved)
        return saved["learn_kwargs"]

    def _calls_of(self, saved: dict[str, Any]) -> Calls:
        return Calls(*saved["calls"] or (0, files.checked_attributes(self.folder.checkpoint)["_total_timesteps"]))

    def _take_up(self, saved: dict[str, Any]) -> None:
        checkpoints.restore_experience(self._model, self.folder, saved, self._env_keeper())
        if not self._has_weights:
            self.logs.load(saved["logs"])
        self.evaluations.run_id, self._resumed = saved["id"] or self.evaluations.run_id, saved
        self.folder.adopt()

    def plan(self, n_steps: int, resets_count: bool | None, callback: Any) -> tuple[int, bool | None] | None:
        """Turn the arguments of a call of `learn` into what is left of it. None if the run has already got past it."""
        model = self._model
        if self._resumed:
            return n_steps, False
        self.require_free_folder()
        now, calls = settings.describe(model), Calls(self._calls.total, self._calls.total + n_steps)
        if self.folder.holds_another_run:
            if (rest := self._plan_from_checkpoint(now, calls, resets_count is False)) is None:
                self.logs.attach(model, [model.env, *(each.eval_env for each in callbacks.evaluators(callback))])
            return rest
        self._given |= {name: now[name] for name in now if name not in self._latest or now[name] != self._latest[name]}
        self._env_keeper()
        if not (model.auto_resume and self.is_cut_short):
            self._calls = calls
            return n_steps, resets_count
        calls = Calls(self._calls.before, self._calls.before + n_steps)
        if self._calls.is_past(calls, vars(model)):
            self._say_past(calls)
            return None
        self._resumed = self._last_written and self._last_written | {"evaluations": None}
        return self._rest(self._calls, calls)

    def _rest(self, then: Calls, now: Calls) -> tuple[int, bool]:
        self._calls = Calls(then.before, now.total)
        return then.n_left(now, vars(self._model)), False

    def _say_past(self, calls: Calls) -> None:
        print(f"The run in {self.folder.path} has already taken these {calls.total:,} steps.", file=sys.stderr)

    def _plan_from_checkpoint(self, now: settings.Described, calls: Calls, goes_on: bool) -> tuple[int, bool] | None:
        model, saved = self._model, checkpoints.read(self.folder)
        saved_calls = self._calls_of(saved)
        if self._has_weights and saved_calls.is_past(calls, vars(model)):
            self._calls = calls
            return None

        attributes = models.read_attributes(model, self.folder.checkpoint)
        if goes_on and not self._has_weights and 0 < model.num_timesteps == attributes["num_timesteps"]:
            # The script has loaded this very checkpoint, so it counts from there.
            calls = Calls(0, calls.total + saved_calls.total - saved_calls.n_left(saved_calls, attributes))
        is_past = saved_calls.is_past(calls, attributes)
        given, latest = (saved["settings"] or settings.from_attributes(attributes)).values()
        edited = settings.differences(given, now)
        # A script may move on to another env or optimizer after a call that the run has got past.
        if refused := [name for name in edited if name in (settings.FIXED_BY_WEIGHTS if is_past else settings.FIXED)]:
            raise ValueError(
                f"The run in {self.folder.path} cannot go on with other settings: "
                f"{settings.as_changes(refused, given, now)}. Change that back, or choose another `checkpoint_dir`."
            )
        if is_past:  # Whatever the script does with the model before its next call, it has the learned weights.
            models.load_into(model, self.folder.checkpoint, attributes, settings.own_settings(model), False)
            checkpoints.restore_statistics(model, saved)
            self.logs.load(saved["logs"])
            self._calls, self._has_weights, model._last_obs = calls, True, None
            self._say_past(calls)
            return None

        checkpoints.require_same_envs(model, self.folder, saved)
        assignable = model._settings.by_name() | settings.own_settings(model)
        by_callbacks = set(settings.differences(given, latest)) - {*edited, *settings.FIXED}
        for name in by_callbacks & assignable.keys():
            setattr(model, name, attributes[name])
        models.load_into(model, self.folder.checkpoint, attributes, edited)
        checkpoints.restore_replaced(model, self.folder, saved, by_callbacks)
        self._given = now
        self._take_up(saved)
        changes = settings.as_changes([name for name in edited if name in assignable], given, now)
        print(f"Resuming {self.folder.path} from step {model.num_timesteps:,}. {changes}".strip(), file=sys.stderr)
        return self._rest(saved_calls, calls)

    # One call of `learn`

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
            if resumed := self._resumed:
                if resumed["evaluations"]:
                    self.evaluations.restore(resumed["evaluations"])
                self.evaluations.read_history(self._model.num_timesteps, is_unmarked=not resumed["callbacks"])
                self.evaluations.read_best_scores()
            elif self._last_written:
                self.evaluations.read_history()
            all_envs = [self._model.env, *self.evaluations.envs]
            self.logs.attach(self._model, all_envs)
            with self.interrupts.held_back(all_envs):
                yield

    def start(self) -> bool:
        """After the callbacks have started, as a checkpoint's values are later. Return whether to take any steps."""
        model, resumed, self._resumed = self._model, self._resumed, None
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
        self._latest = settings.describe(model, self._given["env"])
        states = callbacks.capture(self._callback, folder.path, model.num_timesteps, has_failed and has_envs)
        is_evaluating = any(state.get("is_cut_off") for state in states.values())
        with carrying_on(f"the checkpoint of step {self._last_step} to {folder.path}"):
            saved = checkpoints.capture(model) | {
                "id": self.evaluations.run_id,
                "calls": tuple(self._calls),
                "learn_kwargs": self._learn_kwargs,
                "settings": {"given": self._given, "latest": self._latest},
                "envs": self._env_keeper().capture() if has_envs else uncaptured("An env had failed"),
                "callbacks": states,
                "evaluations": self.evaluations.capture(is_evaluating),
                "logs": self.logs.capture(model.logger),
            }
            folder.write(model.save, {"run": saved, "replay_buffer": model.replay_buffer})
            self._last_written, self._last_time = {"callbacks": states}, time.monotonic()
            with files.replacing(folder.path / names.SETTINGS) as file:
                shown = settings.for_people(self._given) | {"total_timesteps": self._calls.total}
                file.write(json.dumps(shown, indent=2).encode())
            if normalizer := model.get_vec_normalize_env():
                with files.replacing(folder.path / names.NORMALIZER) as file:
                    pickles.dump(normalizer, file)
            return True
        return False
