"""Batches that hold both online steps and logged ones."""

import numpy as np
import torch as th

from sb3_dqnplus.data import Batch

# Each kind of transition gets at least this share of a batch, however few there are of it.
LEAST_SHARE = 0.25


def n_logged_draws(n_draws: int, n_logged: int, n_online: int, rng: np.random.Generator) -> int:
    if not n_online:
        return n_draws
    share = min(max(n_logged / (n_logged + n_online), LEAST_SHARE), 1 - LEAST_SHARE)
    return int(share * n_draws + rng.random())  # Rounding at random keeps the share right even for one draw.


def as_logged(batch: Batch, demonstrations: np.ndarray) -> Batch:
    """With the weights of the losses for logged actions, and negative `indices`: the complement, `~`, of its slots."""
    imitation = th.tensor(demonstrations[batch.indices, None]).to(batch.weights)
    return batch._replace(indices=~batch.indices, imitation=imitation, conservatism=th.ones_like(imitation))


def mixed(first: Batch, second: Batch) -> Batch:
    """One batch of both. Sequences go side by side, as their rows are in order of time first."""
    widths = [len(batch.rewards if batch.states is None else batch.states) for batch in (first, second)]
    all_columns = first.columns(), second.columns()
    if first.states is not None:
        for columns, width, start in zip(all_columns, widths, (0, widths[0]), strict=True):
            for name in ("rows", "next_rows"):
                steps, places = columns[name, None] // width, columns[name, None] % width
                columns[name, None] = steps * sum(widths) + start + places
    merged = {}
    for key in all_columns[0] | all_columns[1]:
        # Where only one has a column, the other's actions are all legal, and its weights and states are 0.
        known = max((columns[key] for columns in all_columns if key in columns), key=lambda column: column[0].numel())
        sides = []
        for columns, width in zip(all_columns, widths, strict=True):
            if key not in columns or columns[key].shape[1:] != known.shape[1:]:
                n_rows = width if key[0] == "states" else len(columns["rewards", None])
                columns[key] = known.new_full((n_rows, *known.shape[1:]), known.dtype == th.bool)
            sides.append(columns[key].unflatten(0, (-1, width)))
        merged[key] = th.cat(sides, dim=1).flatten(0, 1)
    indices = np.hstack(
        [batch.indices.reshape(-1, width) for batch, width in zip((first, second), widths, strict=True)]
    )
    return first.with_columns(merged)._replace(indices=indices.ravel())
