"""Resident memory of the replay buffer on Atari games, with everything counted."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Benchmark, in_new_process, peak_bytes
from benchmarks.workloads import atari_envs

N_PLAYED = 6000
GAMES = ("MsPacman", "Breakout", "Pong", "Seaquest", "SpaceInvaders", "Enduro")


def resident() -> int:
    return psutil.Process().memory_info().rss


def random_play(game: str) -> Iterator[tuple]:
    envs = atari_envs(game)
    before, rng = envs.reset(), np.random.default_rng(0)
    while True:
        action = rng.integers(envs.action_space.n, size=1)
        after, reward, done, infos = envs.step(action)
        yield before, infos[0]["terminal_observation"][None] if done[0] else after, action, reward, done, [{}]
        before = after


def trained_play(path: str) -> Iterator[tuple]:
    """The standard 84x84x4 view of games played by a saved MsPacmanMean-v0 agent."""
    import cv2
    import gymnasium as gym

    from sb3_dqnplus import DQNPlus

    model, env = DQNPlus.load(path), gym.make("MsPacmanMean-v0")
    view, before = env.reset(seed=0)[0], np.zeros((1, 4, 84, 84), np.uint8)
    while True:
        action = model.predict(view, deterministic=True)[0]
        view, reward, done, _, _ = env.step(action)
        frame = cv2.resize(env.unwrapped.ale.getScreenGrayscale(), (84, 84), interpolation=cv2.INTER_AREA)
        after = np.concatenate([before[:, 1:], frame[None, None]], axis=1)
        yield before, after, action, np.array([reward]), np.array([done]), [{}]
        view, before = (env.reset()[0], 0 * after) if done else (view, after)


def filling(library: str, play: Any, capacity: int) -> tuple[Any, Any, int]:
    """A new buffer, a function that fills it by going round some recorded steps, and the memory in use before."""
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    from sb3_dqnplus import ReplayBufferPlus

    player = play()
    steps = cycle(list(islice(player, N_PLAYED)))
    baseline = resident()
    kind = ReplayBufferPlus if library == "ours" else ReplayBuffer
    buffer = kind(capacity, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18), "cpu")

    def fill(_keep_in_memory: Any = player) -> None:
        for step in islice(steps, capacity):
            buffer.add(*step)
        buffer.sample(32)

    return buffer, fill, baseline


def bytes_per_transition(library: str, play: Any, capacity: int) -> float:
    _, fill, baseline = filling(library, play, capacity)
    fill()
    return (resident() - baseline) / capacity


def our_games() -> dict[str, float]:
    plays = {game: partial(random_play, game) for game in GAMES}
    if agent := os.environ.get("MS_PACMAN_AGENT"):
        plays["MsPacman, trained"] = partial(trained_play, agent)
    return {name: in_new_process(partial(bytes_per_transition, "ours", play, 300_000)) for name, play in plays.items()}


def sb3_game() -> dict[str, float]:
    return {"MsPacman": bytes_per_transition("SB3", partial(random_play, "MsPacman"), 20_000)}


def wraps_and_saving() -> dict[str, float]:

    from stable_baselines3.common.save_util import save_to_pkl

    buffer, fill, baseline = filling("ours", partial(random_play, "MsPacman"), 100_000)
    rows = {"Empty": resident() - baseline}
    for n_wraps in range(11):
        fill()
        if n_wraps in (0, 1, 10):
            rows[f"Full, wrapped {n_wraps} times"] = resident() - baseline
    with tempfile.TemporaryDirectory() as folder:
        save_to_pkl(path := Path(folder, "buffer.pkl"), buffer)
        rows["Peak, after saving"] = peak_bytes() - baseline
        rows["Saved file"] = path.stat().st_size
    return {name: size / 1e6 for name, size in rows.items()}


def checkpoint_seconds() -> dict[str, float]:
    """With a million Ms. Pac-Man transitions."""
    from sb3_dqnplus import DQNPlus
    from sb3_dqnplus.runs.folder import RunFolder

    buffer, fill, _ = filling("ours", partial(random_play, "MsPacman"), 1_000_000)
    fill()
    with tempfile.TemporaryDirectory() as folder:
        model = DQNPlus("CnnPolicy", atari_envs(), checkpoint_dir=folder, learning_starts=0).learn(8)
        buffer.action_space, model.replay_buffer = model.action_space, buffer
        times = [time.perf_counter()]
        model.learn(0, reset_num_timesteps=False)  # One checkpoint at its start, and one at its end.
        times.append(time.perf_counter())
        DQNPlus.load(Path(folder, "checkpoint.zip"))
        RunFolder(folder).read("replay_buffer")
        return {"Write": (times[1] - times[0]) / 2, "Check and read": time.perf_counter() - times[1]}


BENCHMARKS = {
    "checkpoint": Benchmark("checkpoint", "", {"Ours": checkpoint_seconds}, is_timed=False),
    "memory": Benchmark("memory", "", {"SB3": sb3_game, "Ours": our_games}, is_timed=False),
    "wraps": Benchmark("wraps", "", {"Ours": wraps_and_saving}, is_timed=False),
}
