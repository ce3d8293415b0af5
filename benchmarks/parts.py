"""The speed of everything else that users call."""

import io
import time
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import tianshou_peer
from benchmarks.harness import MICRO, Benchmark, seconds_per_call
from benchmarks.samplers import draw_and_update, our_sampler
from benchmarks.workloads import atari_envs, make_model


def saved(save: Any) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def model_calls(library: str) -> dict[str, float]:
    start = time.perf_counter()
    getattr(*((import_module("sb3_dqnplus"), "DQNPlus") if library == "off" else (import_module(library), "DQN")))
    rows = {"Import": time.perf_counter() - start}
    for title in ("CartPole", "Atari"):
        model = make_model(library, title.lower(), buffer_size=2000, learning_starts=1990).learn(2000)
        batch = model.replay_buffer.sample(64).observations.numpy()
        file, buffer_file = saved(model.save), saved(model.save_replay_buffer)
        calls = {
            "predict 1": partial(model.predict, batch[0], deterministic=True),
            "predict 64": partial(model.predict, batch, deterministic=True),
            "predict 1 to 49 in turn": lambda model=model, batch=batch: [
                model.predict(batch[:size], deterministic=True) for size in range(1, 50)
            ],
            "save": partial(saved, model.save),
            "load": lambda model=model, file=file: type(model).load(io.BytesIO(file)),
            "save 2,000 transitions": partial(saved, model.save_replay_buffer),
            "load 2,000 transitions": lambda model=model, file=buffer_file: model.load_replay_buffer(io.BytesIO(file)),
        }
        rows |= {f"{title}: {name}": seconds_per_call(call) for name, call in calls.items()}
    return {name: MICRO * seconds for name, seconds in rows.items()}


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

    if kind == "NativeAtariVecEnv":
        envs = NativeAtariVecEnv("ms_pacman", 8)
    else:
        envs = atari_envs(n_envs=8, vec_env_cls=getattr(vec_env, kind), wrapper_kwargs={"terminal_on_life_loss": False})
    envs.reset()
    speed = 8 / seconds_per_call(lambda: envs.step(np.random.randint(9, size=8)), 2)
    envs.close()
    return speed


SAMPLERS = {
    kind: partial(draw_and_update, partial(our_sampler, f"{kind}Sampler"))
    for kind in ("Proportional", "Rank", "Greedy")
}
VECTOR_ENVS = {kind: partial(vector_steps, kind) for kind in ("DummyVecEnv", "SubprocVecEnv", "NativeAtariVecEnv")}
BENCHMARKS = {
    "calls": Benchmark(
        "calls", "", {"SB3": partial(model_calls, "stable_baselines3"), "Off": partial(model_calls, "off")}
    ),
    "samplers": Benchmark("samplers", "", tianshou_peer.contender("sampler") | SAMPLERS),
    "wrappers": Benchmark("wrappers", "", {"Time": env_steps}),
    "vector-envs": Benchmark("vector_envs", "Eight games of Ms. Pac-Man", VECTOR_ENVS),
}
