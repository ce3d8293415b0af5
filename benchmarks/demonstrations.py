"""MiniGrid's DoorKey-8x8 with ten demonstrations and without: `python -m benchmarks.demonstrations --help`."""

import argparse
import time
from collections import deque
from functools import partial
from itertools import product
from typing import Any

import torch as th

from benchmarks.offline import play
from benchmarks.results import data
from benchmarks.suite.runs import score
from benchmarks.suite.tasks import Task, minigrid
from sb3_dqnplus import DQNPlus

TASK = Task(partial(minigrid, "DoorKey-8x8"))
LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE = 0, 1, 2, 3, 5
MOVES = [(1, 0), (0, 1), (-1, 0), (0, -1)]
CONTENDERS = {"Ten": (10, 100_000), "Zero": (0, 400_000)}


def expert(env: Any, _: Any) -> int:
    """The first action on a shortest way to the key, the door or the goal, whichever is due. It sees the whole grid."""
    is_locked = any(cell and cell.type == "door" and cell.is_locked for cell in env.grid.grid)
    aim, use = (("door", TOGGLE) if env.carrying else ("key", PICK_UP)) if is_locked else ("goal", FORWARD)
    start = *map(int, env.agent_pos), env.agent_dir
    queue, seen = deque([(start, None)]), {start}
    while True:
        (x, y, heading), first = queue.popleft()
        ahead = x + MOVES[heading][0], y + MOVES[heading][1]
        if (cell := env.grid.get(*ahead)) and cell.type == aim:
            return use if first is None else first
        options = {LEFT: (x, y, (heading - 1) % 4), RIGHT: (x, y, (heading + 1) % 4)}
        options = {FORWARD: (*ahead, heading)} | options if not cell or cell.can_overlap() else options
        for action, place in options.items():
            if place not in seen:
                seen.add(place)
                queue.append((place, action if first is None else first))


def train(n_demonstrations: int, n_steps: int, seed: int) -> dict[str, Any]:
    env = TASK.make()
    episodes = [play(env, partial(expert, env.unwrapped), 100 * seed + each) for each in range(n_demonstrations)]
    start, model = time.process_time(), DQNPlus("MlpPolicy", env, seed=seed)
    model.add_episodes(episodes, demonstrations=True).learn(n_steps)
    return {"steps": n_steps, "seconds": round(time.process_time() - start, 1), "score": round(score(TASK, model), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=(2, 3, 4, 5, 6))
    args = parser.parse_args()
    th.set_num_threads(1)
    for seed, contender in product(args.seeds, args.contenders):
        data.record("demonstrations", "DoorKey-8x8", contender, seed, **train(*CONTENDERS[contender], seed))


if __name__ == "__main__":
    main()
