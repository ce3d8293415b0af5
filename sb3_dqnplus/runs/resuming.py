"""Works out what is left of a call of `learn`, and takes up the checkpoint that it continues."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from sb3_dqnplus import defaults
from sb3_dqnplus.formats import files
from sb3_dqnplus.runs import callbacks, checkpoints, settings
from sb3_dqnplus.saving import models

if TYPE_CHECKING:
    from sb3_dqnplus.runs.run import Run


class Calls(NamedTuple):
    """The steps that a script has asked of `learn` in all: before its latest call, and with it."""

    before: int = 0
    total: int = 0

    def n_left(self, now: Calls, model: dict[str, Any]) -> int:
        """The steps that `model`, which got this far under these calls, must take for those of `now`."""
        return model["_total_timesteps"] + now.total - self.total - model["num_timesteps"]

    def is_past(self, now: Calls, model: dict[str, Any]) -> bool:
        return now.total <= self.before or (now.total < self.total and self.n_left(now, model) <= 0)


class Resumer:
    """Follows a script through its calls of `learn`, so that the same script can later find its place."""

    def __init__(self, model: Any, run: Run) -> None:
        self._model, self._run, self._folder = model, run, run.folder
        self.calls = Calls()
        self.given: settings.Described = {}  # As the script set them, whatever callbacks have done since.
        self.latest: settings.Described = {}
        self.resumed: dict[str, Any] | None = None  # A checkpoint whose callbacks have yet to be restored.
        self._has_weights = False  # From the checkpoint, for calls that the run has got past.

    def resume(self, replaced: dict[str, Any]) -> dict[str, Any]:
        """For a model that was loaded from the checkpoint, with `replaced`. Return what its `learn` must be given."""
        model, saved = self._model, checkpoints.read(self._folder)
        checkpoints.require_same_envs(model, self._folder, saved)
        model.checkpoint_dir, model.checkpoint_interval = self._folder.path, saved["checkpoint_interval"]
        own = {*replaced, *["lr_schedule"] * ("learning_rate" in replaced)}
        own |= {"_default_schedule" for name in replaced if name.startswith("exploration_")}
        schedules = {*settings.SCHEDULES, "exploration_schedule"} - own
        checkpoints.restore_replaced(model, self._folder, saved, {settings.TRAINABLE, *schedules})
        model.lr_schedule = replaced.get("lr_schedule", model.lr_schedule)
        self.given = saved["settings"]["given"] if saved["settings"] else settings.describe(model)
        self._take_up(saved)
        self.calls = self._calls_of(saved)
        return saved["learn_kwargs"]

    def _calls_of(self, saved: dict[str, Any]) -> Calls:
        return Calls(*saved["calls"] or (0, files.checked_attributes(self._folder.checkpoint)["_total_timesteps"]))

    def _take_up(self, saved: dict[str, Any]) -> None:
        checkpoints.restore_experience(self._model, self._folder, saved, self._run.env_keeper())
        if not self._has_weights:
            self._run.logs.load(saved["logs"])
        self._run.evaluations.run_id, self.resumed = saved["id"] or self._run.evaluations.run_id, saved
        self._folder.adopt()

    def plan(self, n_steps: int, resets_count: bool | None, callback: Any) -> tuple[int, bool | None] | None:
        """Turn the arguments of a call of `learn` into what is left of it. None if the run has already got past it."""
        model = self._model
        if self.resumed:
            return n_steps, False
        self._run.require_free_folder()
        now, calls = settings.describe(model), Calls(self.calls.total, self.calls.total + n_steps)
        if self._folder.holds_another_run:
            if (rest := self._plan_from_checkpoint(now, calls, resets_count is False)) is None:
                self._run.logs.attach(model, [model.env, *(each.eval_env for each in callbacks.evaluators(callback))])
            return rest
        self.given |= {name: now[name] for name in now if name not in self.latest or now[name] != self.latest[name]}
        self._run.env_keeper()
        if not (model.auto_resume and self._run.is_cut_short):
            self.calls = calls
            return n_steps, resets_count
        calls = Calls(self.calls.before, self.calls.before + n_steps)
        if self.calls.is_past(calls, vars(model)):
            self._say_past(calls)
            return None
        self.resumed = self._run.last_written and self._run.last_written | {"evaluations": None}
        return self._rest(self.calls, calls)

    def _rest(self, then: Calls, now: Calls) -> tuple[int, bool]:
        self.calls = Calls(then.before, now.total)
        return then.n_left(now, vars(self._model)), False

    def _say_past(self, calls: Calls) -> None:
        print(f"The run in {self._folder.path} has already taken these {calls.total:,} steps.", file=sys.stderr)

    def _plan_from_checkpoint(self, now: settings.Described, calls: Calls, goes_on: bool) -> tuple[int, bool] | None:
        model, saved = self._model, checkpoints.read(self._folder)
        saved_calls = self._calls_of(saved)
        if self._has_weights and saved_calls.is_past(calls, vars(model)):
            self.calls = calls
            return None

        attributes = models.read_attributes(model, self._folder.checkpoint)
        if goes_on and not self._has_weights and 0 < model.num_timesteps == attributes["num_timesteps"]:
            # The script has loaded this very checkpoint, so it counts from there.
            calls = Calls(0, calls.total + saved_calls.total - saved_calls.n_left(saved_calls, attributes))
        is_past = saved_calls.is_past(calls, attributes)
        given, latest = (saved["settings"] or settings.from_attributes(attributes)).values()
        # An older checkpoint's model has settings that its run did not record.
        given = settings.from_attributes(attributes)["given"] | given
        edited = settings.differences(given, now)
        # A script may move on to another env or optimizer after a call that the run has got past.
        if refused := [name for name in edited if name in (settings.FIXED_BY_WEIGHTS if is_past else settings.FIXED)]:
            raise ValueError(
                f"The run in {self._folder.path} cannot go on with other settings: "
                f"{settings.as_changes(refused, given, now)}. Change that back, or choose another `checkpoint_dir`."
            )
        if is_past:  # Whatever the script does with the model before its next call, it has the learned weights.
            models.load_into(model, self._folder.checkpoint, attributes, settings.own_settings(model), False)
            checkpoints.restore_statistics(model, saved)
            self._run.logs.load(saved["logs"])
            self.calls, self._has_weights, model._last_obs = calls, True, None
            self._say_past(calls)
            return None

        checkpoints.require_same_envs(model, self._folder, saved)
        assignable = model._settings.by_name() | settings.own_settings(model)
        by_callbacks = set(settings.differences(given, latest)) - {*edited, *settings.FIXED}
        overruled = {other for name in by_callbacks for other in defaults.OVERRULED.get(name, ())} - {*edited}
        for name in filter(
            (by_callbacks | overruled).__contains__, assignable
        ):  # A cause comes before what it overrules.
            setattr(model, name, attributes[name])
        models.load_into(model, self._folder.checkpoint, attributes, edited)
        checkpoints.restore_replaced(model, self._folder, saved, by_callbacks)
        self.given = now
        self._take_up(saved)
        changes = settings.as_changes([name for name in edited if name in assignable], given, now)
        print(f"Resuming {self._folder.path} from step {model.num_timesteps:,}. {changes}".strip(), file=sys.stderr)
        return self._rest(saved_calls, calls)
