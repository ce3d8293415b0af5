"""Records what a report draws: episodes, evaluations, and the means of updates."""

import math
import os
import time
from pathlib import Path
from typing import Any, override

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dqnplus.runs import folder as names
from sb3_dqnplus.runs.callbacks import evaluators
from sb3_dqnplus.runs.step_table import StepTable
from sb3_dqnplus.spaces.observations import join, split, split_space
from sb3_dqnplus.vec_envs.monitors import is_monitored

MEANS = ("loss", "mean_q", "td_error")
COLUMNS = ("steps", "seconds", *MEANS, "epsilon", "beta", "predicted", "obtained")
EPISODE_COLUMNS = ("steps", "seconds", "score", "success")
EVALUATION_COLUMNS = ("steps", "score", "deviation", "episodes", "greedy")
N_ROWS, LONGEST_INTERVAL, SHORTEST_INTERVAL = 100, 10_000, 200
N_PROBES, LONGEST_HORIZON = 32, 2000
SECONDS_BETWEEN_WRITES = 1.0


def predicted_and_obtained(model: Any, n_recent_steps: int) -> tuple[float, float]:
    """The mean Q-value of some recent actions, and the mean discounted return that followed them.

    A return that was cut short, by a time limit or by the present, is completed by the value where it stops.
    """
    buffer = model.replay_buffer
    horizon = LONGEST_HORIZON if model.gamma == 1 else min(math.ceil(3 / (1 - model.gamma)), LONGEST_HORIZON)
    n_rows = min(buffer.size(), n_recent_steps // model.n_envs + 2 * horizon)
    # The older half, whose episodes have had time to go on.
    rows = buffer.pos - np.linspace(n_rows, (n_rows + 1) // 2, N_PROBES).astype(int)
    slots = rows % buffer.buffer_size * model.n_envs + np.arange(N_PROBES) % model.n_envs
    batch = buffer.transitions(slots, model._scaler(), n_steps=horizon)
    obs, next_obs = (_as_arrays(model, side) for side in (batch.observations, batch.next_observations))
    actor, next_q_values = model.actor, model.actor.q_values(next_obs)
    if (masks := model._masks_in(next_obs) if batch.next_masks is None else batch.next_masks.cpu().numpy()) is not None:
        next_q_values = np.where(actor.codec.to_choice_masks(masks), next_q_values, -np.inf)
    next_values = actor.q_values(next_obs, actions=actor.codec.to_actions(actor.codec.best(next_q_values)))
    rewards, dones, discounts = (column.cpu().numpy()[:, 0] for column in (batch.rewards, batch.dones, batch.discounts))
    predicted = actor.q_values(obs, actions=batch.actions.cpu())
    return float(predicted.mean()), float((rewards + (1 - dones) * discounts * next_values).mean())


def _as_arrays(model: Any, observations: Any) -> Any:
    """A buffer gives discrete observations an axis that their space lacks."""
    spaces = split_space(model.observation_space)
    return join({key: part.cpu().numpy().reshape(-1, *spaces[key].shape) for key, part in split(observations).items()})


class TrainingLog(BaseCallback):
    """Writes episodes.csv, evaluations.csv and training.csv to `folder`. A run with `checkpoint_dir` has one by itself.

    Steps are counted over the model's whole life, so each `learn` adds to the files.
    """

    model: Any

    def __init__(self, folder: str | os.PathLike) -> None:
        super().__init__()
        self.folder = Path(folder).expanduser().absolute()
        self._episodes = StepTable(self.folder / names.EPISODES, EPISODE_COLUMNS)
        self._training = StepTable(self.folder / names.TRAINING, COLUMNS)
        self._evaluations = StepTable(self.folder / names.EVALUATIONS, EVALUATION_COLUMNS)
        self._evaluator: Any = None

    @property
    def _step(self) -> int:
        return self.model._progress.n_earlier_steps + self.model.num_timesteps

    @override
    def _on_training_start(self) -> None:
        model, envs = self.model, self.training_env
        # Any later rows are of steps that this model has yet to take.
        lasts = [table.rewind(self._step) for table in (self._episodes, self._training)]
        self._start = time.monotonic() - max((float(row[1]) for row in lasts if row), default=0)
        self._last_evaluated = int((self._evaluations.rewind(self._step) or [b"0"])[0])
        self._evaluator = next(iter(evaluators(self.locals.get("callback"))), None)
        self._n_evaluations = len(self._evaluator.evaluations_timesteps) if self._evaluator else 0

        self._interval = min(max(self.locals["total_timesteps"] // N_ROWS, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        self._last_step, self._n_updates, self._next_write = self._step, model._n_updates, 0.0
        self._sums, self._count = [0.0] * len(MEANS), 0
        # Actors always monitor their envs.
        self._scores = None if model._feed or is_monitored(envs) else np.zeros(envs.num_envs)

    @override
    def _on_step(self) -> bool:
        if self._scores is not None:
            normalizer = self.model.get_vec_normalize_env()
            self._scores *= ~np.asarray(self.model._last_episode_starts, bool)
            self._scores += normalizer.old_reward if normalizer else self.locals["rewards"]
        for index in self.locals["dones"].nonzero()[0].tolist():
            info = self.locals["infos"][index]
            # Atari's wrappers also end an episode at each lost life, which a Monitor does not count.
            if "episode" in info or self._scores is not None:
                score = info["episode"]["r"] if self._scores is None else self._scores[index]
                self._episodes.add(self._step, time.monotonic() - self._start, score, info.get("is_success"))
        return True

    @override
    def _on_rollout_start(self) -> None:
        logged = self.logger.name_to_value
        if self.model._n_updates != self._n_updates and "train/mean_q" in logged:
            self._sums = [total + logged[f"train/{name}"] for total, name in zip(self._sums, MEANS, strict=True)]
            self._count, self._n_updates = self._count + 1, self.model._n_updates
        if self._step - self._last_step >= self._interval:
            self._add_training_row()
        if time.monotonic() > self._next_write:
            self.flush()

    def _add_training_row(self) -> None:
        model = self.model
        means = [total / self._count if self._count else None for total in self._sums]
        # A memory's state is not stored for every step.
        can_probe = model._replay.is_ours and model.replay_buffer.size() and not model.actor.core
        values = [*means, model.exploration_rate, model.beta if model._replay.uses_beta else None]
        values += predicted_and_obtained(model, self._interval) if can_probe else [None] * 2
        self._last_step, self._sums, self._count = self._step, [0.0] * len(MEANS), 0
        self._training.add(self._step, time.monotonic() - self._start, *values)

    def flush(self) -> None:
        if evaluator := self._evaluator:
            made = zip(evaluator.evaluations_timesteps, evaluator.evaluations_results, strict=False)
            for timestep, scores in list(made)[self._n_evaluations :]:
                if (step := self.model._progress.n_earlier_steps + timestep) > self._last_evaluated:
                    self._evaluations.add(step, np.mean(scores), np.std(scores), len(scores), evaluator.deterministic)
            self._n_evaluations = len(evaluator.evaluations_timesteps)
        for table in (self._episodes, self._training, self._evaluations):
            table.flush()
        self._next_write = time.monotonic() + SECONDS_BETWEEN_WRITES

    @override
    def _on_training_end(self) -> None:
        self.flush()

    def get_state(self) -> dict[str, Any]:
        self.flush()
        kept = ("_last_step", "_n_updates", "_sums", "_count", "_scores")
        return {name: getattr(self, name) for name in kept} | {"seconds": time.monotonic() - self._start}

    def set_state(self, state: dict[str, Any]) -> None:
        scores, self._start = self._scores, time.monotonic() - state["seconds"]
        vars(self).update({name: value for name, value in state.items() if name != "seconds"})
        self._scores = scores if scores is None or self._scores is None else self._scores
        self._n_evaluations = len(self._evaluator.evaluations_timesteps) if self._evaluator else 0
        self._training.rewind(self._last_step)
