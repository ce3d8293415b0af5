"""Records what a report draws beside the episodes."""

import csv
import math
import os
import time
from pathlib import Path
from typing import Any, override

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import join, split, split_space

FILE_NAME = "training.csv"
MEANS = ("loss", "mean_q", "td_error")
COLUMNS = ("steps", "seconds", *MEANS, "epsilon", "beta", "predicted", "obtained")
N_ROWS, LONGEST_INTERVAL, SHORTEST_INTERVAL = 100, 10_000, 200
N_PROBES, LONGEST_HORIZON = 32, 2000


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
    batch = buffer.transitions(slots, model.get_vec_normalize_env(), n_steps=horizon)
    q_values, next_q_values = (
        model.q_values(_as_arrays(model, side)) for side in (batch.observations, batch.next_observations)
    )
    if batch.next_masks is not None:
        next_q_values = np.where(batch.next_masks.cpu().numpy(), next_q_values, next_q_values.min())
    actions, rewards, dones, discounts = (
        column.cpu().numpy()[:, 0] for column in (batch.actions, batch.rewards, batch.dones, batch.discounts)
    )
    predicted = q_values[np.arange(N_PROBES), ActionCodec(model.action_space).to_choices(actions)]
    return float(predicted.mean()), float((rewards + (1 - dones) * discounts * next_q_values.max(axis=1)).mean())


def _as_arrays(model: Any, observations: Any) -> Any:
    """A buffer gives discrete observations an axis that their space lacks."""
    spaces = split_space(model.observation_space)
    return join({key: part.cpu().numpy().reshape(-1, *spaces[key].shape) for key, part in split(observations).items()})


class TrainingLog(BaseCallback):
    """Adds a row to `folder`/training.csv a hundred times a run, and at least every 10,000 steps."""

    model: Any

    def __init__(self, folder: str | os.PathLike) -> None:
        super().__init__()
        self._path = Path(folder) / FILE_NAME

    @override
    def _on_training_start(self) -> None:
        self._interval = min(max(self.locals["total_timesteps"] // N_ROWS, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        self._last_step = self.num_timesteps
        self._sums, self._count = [0.0] * len(MEANS), 0
        # A resumed run takes the steps after its checkpoint again.
        lines = self._path.read_text().splitlines(keepends=True)[1:] if self._path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) <= self.num_timesteps]
        self._start = time.monotonic() - (float(kept[-1].split(",")[1]) if kept else 0)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text("".join([",".join(COLUMNS) + "\n", *kept]))

    @override
    def _on_rollout_start(self) -> None:
        logged = self.logger.name_to_value
        if "train/mean_q" in logged:
            self._sums = [total + logged[f"train/{name}"] for total, name in zip(self._sums, MEANS, strict=True)]
            self._count += 1
        if self.model.num_timesteps - self._last_step >= self._interval:
            self._write_row()

    def _write_row(self) -> None:
        model = self.model
        means = [total / self._count if self._count else math.nan for total in self._sums]
        has_beta = model._replay.uses_beta
        can_probe = model._replay.is_ours and model.replay_buffer.size()
        values = [*means, model.exploration_rate, model.beta if has_beta else math.nan]
        values += predicted_and_obtained(model, self._interval) if can_probe else [math.nan] * 2
        self._last_step, self._sums, self._count = model.num_timesteps, [0.0] * len(MEANS), 0
        row = [model.num_timesteps, f"{time.monotonic() - self._start:.3f}", *(f"{value:.6g}" for value in values)]
        with self._path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(row)

    @override
    def _on_step(self) -> bool:
        return True
