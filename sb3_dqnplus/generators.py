"""Keeps a run's random numbers apart from those of the rest of the program."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th


def new_generator() -> np.random.Generator:
    """Seeded by NumPy's global generator, which SB3's `seed` sets."""
    return np.random.default_rng(np.random.randint(2**31))


def far_ahead_of(rng: np.random.Generator) -> np.random.Generator:
    """Another generator, which is made without drawing from `rng`."""
    return np.random.Generator(rng.bit_generator.jumped())  # type: ignore[attr-defined]


def global_states() -> dict[str, Any]:
    cuda = th.cuda.get_rng_state_all() if th.cuda.is_initialized() else []
    torch = [state.numpy() for state in (th.get_rng_state(), *cuda)]
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch}


def set_global_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    for generator, state in zip((th.default_generator, *th.cuda.default_generators), states["torch"], strict=False):
        generator.set_state(th.from_numpy(state))


@contextmanager
def left_as_they_were() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


@contextmanager
def torch_seeded_by(rng: np.random.Generator, device: th.device) -> Iterator[None]:
    """Borrow torch's global generator, which is the only one that dropout and compiled graphs can use."""
    generator = th.default_generator
    if device.type == "cuda":
        generator = th.cuda.default_generators[th.cuda.current_device() if device.index is None else device.index]
    state = generator.get_state()
    generator.manual_seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        generator.set_state(state)
