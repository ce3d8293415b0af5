"""The speed of everything else that users call."""

import io
import time
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.harness import Table, seconds_per_call
from benchmarks.workloads import atari_envs, make_model

MICRO = 1e6


def saved(save: Any) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def model_calls(library: str) -> dict[str, float]:
    start = time.perf_counter()
    getattr(*((import_module("sb3_dqnplus"), "DQNPlus") if library == "off" else (import_module(library), "DQN")))
    rows = {"import": time.perf_counter() - start}
    for workload in ("cartpole", "atari"):
        model = make_model(library, workload, buffer_size=2000, learning_starts=1990).learn(2000)
        batch = model.replay_buffer.sample(64).observations.numpy()
        file, buffer_file = saved(model.save), saved(model.save_replay_buffer)
        calls = {
            "predict 1": partial(model.predict, batch[0], deterministic=True),
            "predict 64": partial(model.predict, batch, deterministic=True),
            "save": partial(saved, model.save),
            "load": lambda model=model, file=file: type(model).load(io.BytesIO(file)),
            "save 2,000 transitions": partial(saved, model.save_replay_buffer),
            "load 2,000 transitions": lambda model=model, file=buffer_file: model.load_replay_buffer(io.BytesIO(file)),
        }
        rows |= {f"{workload}: {name}": seconds_per_call(call) for name, call in calls.items()}
    return {name: MICRO * seconds for name, seconds in rows.items()}


def our_sampler(kind: str, n_rows: int) -> Any:
    from sb3_dqnplus.replay import samplers

    sampler = getattr(samplers, kind)(n_rows, np.random.default_rng(0), 0.6)
    sampler.add(n_rows)
    return lambda count: sampler.draw(count, 0.4)[0], sampler.update


def tianshou_sampler(n_rows: int) -> Any:
    from tianshou.data import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(n_rows, 0.6, 0.4)
    buffer._size = n_rows  # Filled without transitions, so that only its sampler is timed.

    def draw(count: int) -> np.ndarray:
        slots = buffer.sample_indices(count)
        buffer.get_weight(slots)
        return slots

    return draw, buffer.update_weight


def cpprb_sampler(n_rows: int) -> Any:
    from cpprb import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(n_rows, {"flag": {"dtype": np.uint8}}, alpha=0.6)  # It cannot store nothing.
    buffer.add(flag=np.zeros(n_rows))
    return lambda count: buffer.sample(count, 0.4)["indexes"], buffer.update_priorities


def draw_and_update(make_sampler: Any) -> dict[str, float]:
    rng, rows = np.random.default_rng(0), {}
    for n_rows in (10_000, 1_000_000, 10_000_000):
        draw, update = make_sampler(n_rows)
        update(np.arange(n_rows), rng.exponential(size=n_rows))
        for count in (32, 256):

            def cycle(count: int = count, draw: Any = draw, update: Any = update) -> None:
                update(draw(count), rng.exponential(size=count))

            rows[f"{n_rows:,} rows, batch {count}"] = MICRO * seconds_per_call(cycle, 0.5)
    return rows


def env_steps() -> dict[str, float]:
    """Each row adds one wrapper to the row above."""
    import gymnasium as gym

    from sb3_dqnplus.envs import ms_pacman

    def step(env: gym.Env) -> None:
        if any(env.step(env.np_random.integers(4))[2:4]):
            env.reset()

    envs = {name: gym.make(name) for name in ("FrozenLake-v1", "FrozenLakeCrop-v0", "MsPacman-v4")}
    env = envs["MsPacman-v4"]
    for wrapper in (ms_pacman.Recolor, ms_pacman.Dilate, ms_pacman.GrayMaze, ms_pacman.MeanOfFrames):
        env = envs[f"+ {wrapper.__name__}"] = wrapper(env)
    return {name: env.reset(seed=0) and MICRO * seconds_per_call(partial(step, env), 1) for name, env in envs.items()}


def vector_steps(kind: str) -> float:
    from stable_baselines3.common import vec_env

    from sb3_dqnplus.envs.native_atari import NativeAtariVecEnv

    if kind == "native":
        envs = NativeAtariVecEnv("ms_pacman", 8)
    else:
        envs = atari_envs(n_envs=8, vec_env_cls=getattr(vec_env, kind), wrapper_kwargs={"terminal_on_life_loss": False})
    envs.reset()
    speed = 8 / seconds_per_call(lambda: envs.step(np.random.randint(9, size=8)), 2)
    envs.close()
    return speed


SAMPLERS = {
    "Tianshou": tianshou_sampler,
    "cpprb": cpprb_sampler,
    "proportional": partial(our_sampler, "ProportionalSampler"),
    "rank": partial(our_sampler, "RankSampler"),
    "greedy": partial(our_sampler, "GreedySampler"),
}
TABLES = {
    "calls": Table("µs", {"SB3": partial(model_calls, "stable_baselines3"), "off": partial(model_calls, "off")}, False),
    "samplers": Table("µs", {name: partial(draw_and_update, make) for name, make in SAMPLERS.items()}, False),
    "wrappers": Table("µs a step", {"time": env_steps}, False),
    "vector-envs": Table(
        "steps/s", {kind: partial(vector_steps, kind) for kind in ("SubprocVecEnv", "DummyVecEnv", "native")}
    ),
}
