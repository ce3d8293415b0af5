"""Logged episodes. They have a buffer of their own, which grows, and which the online steps' buffer holds."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th

from sb3_dqnplus.data import Batch, Steps
from sb3_dqnplus.replay.buffer import ReplayBufferPlus

# Each kind of transition gets at least this share of a batch, however few there are of it.
LEAST_SHARE = 0.25
STREAM = "logged"


def add(owner: ReplayBufferPlus, episodes: Iterable[Steps], are_demonstrations: bool) -> int:
    """Add all of `episodes`, or if one raises an error, none. Return how many transitions they have."""
    buffer = owner.logged or ReplayBufferPlus(1, owner.observation_space, owner.action_space, owner.device, seed=0)
    buffer.config = owner.config
    n_before, before = buffer.n_added, buffer.snapshot()
    try:
        for steps in episodes:
            if buffer.capacity <= (n_needed := buffer.n_added + len(steps.rewards)):
                buffer.rebuild(buffer.snapshot(), 2 * n_needed)
            buffer.add_steps(steps, [STREAM] * len(steps.rewards))
    except BaseException:
        buffer.rebuild(before, buffer.capacity)
        raise
    if buffer.n_added:
        owner.logged = buffer
        buffer.demonstrations = np.pad(
            buffer.demonstrations, (0, buffer.n_added - n_before), constant_values=are_demonstrations
        )
    return buffer.n_added - n_before


def n_logged_in_batch(owner: ReplayBufferPlus, batch_size: int) -> int:
    """The rest are online steps. Both are whole sequences, if there are any."""
    assert owner.logged
    if not owner.n_stored:
        return batch_size
    length = owner.config.sequence_length or 1
    share = np.clip(owner.logged.n_stored / (owner.logged.n_stored + owner.n_stored), LEAST_SHARE, 1 - LEAST_SHARE)
    n_draws = -(-batch_size // length)
    # Rounding at random keeps the share right even in a batch of one.
    return min(int(share * n_draws + owner.rng.random()) * length, batch_size)


def sample(owner: ReplayBufferPlus, count: int, normalizer: Any) -> Batch:
    """Their `indices` are negative: the complement, `~`, of their slots."""
    buffer = owner.logged
    assert buffer
    buffer.config, buffer.device, buffer.beta, buffer.clips_freaks = (
        owner.config,
        owner.device,
        owner.beta,
        owner.clips_freaks,
    )
    buffer.rng.bit_generator.state = owner.rng.bit_generator.state  # One generator, so that a seed covers both.
    batch = buffer.sample(count, normalizer)
    owner.rng.bit_generator.state = buffer.rng.bit_generator.state
    demonstrated = th.tensor(buffer.demonstrations[batch.indices, None], device=owner.device).float()
    return batch._replace(indices=~batch.indices, imitation=demonstrated, conservatism=th.ones_like(demonstrated))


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
