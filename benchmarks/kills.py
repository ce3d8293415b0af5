"""Kill a script at random moments and run it again. It must leave what it would have left unbroken."""

import argparse
import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dqnplus import DQNPlus

POLICIES = {"CartPole-v1": "MlpPolicy", "FrozenLakeCrop-v0": "SmallCnnPolicy", "MsPacmanMean-v0": "MsPacmanPolicy"}
N_ENVS = 2
STEPS_BETWEEN_EVALUATIONS = 200


def script(env_id: str, folder: Path, n_steps: int, interval: int | None, steps_taken: object = None) -> None:
    """As a user would write it, with a Monitor, an EvalCallback and TensorBoard."""

    def announce(*_: object) -> bool:
        if steps_taken:
            steps_taken.release()
        return True

    envs, eval_envs = make_vec_env(env_id, N_ENVS, monitor_dir=str(folder)), make_vec_env(env_id, seed=1)
    evaluation = EvalCallback(eval_envs, eval_freq=STEPS_BETWEEN_EVALUATIONS // N_ENVS, n_eval_episodes=2, verbose=0)
    kept = {"checkpoint_dir": folder, "checkpoint_interval": interval, "tensorboard_log": str(folder)}
    model = DQNPlus(
        POLICIES[env_id], envs, buffer_size=2000, seed=0, device="cpu", n_threads=1, auto_resume=True, **kept
    )
    model.learn(n_steps, [ConvertCallback(announce), evaluation])


def scalars(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """Every point in a TensorBoard folder, with none dropped as a repeat."""
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: sorted((each.step, each.value) for each in events.Scalars(tag)) for tag in events.Tags()["scalars"]}


def outcome(folder: Path) -> dict[str, object]:
    """All that a run leaves, but for the clock's readings."""
    found: dict[str, object] = {}
    for name in ("checkpoint.zip", "best_model.zip"):
        found[name] = DQNPlus.load(folder / name).policy.parameters_to_vector().tobytes()
    for path in folder.glob("*.csv"):
        table = pd.read_csv(path, comment="#")
        found[path.name] = table.drop(columns=["t", "seconds"], errors="ignore").to_csv()
    found["evaluations.npz"] = {key: rows.tolist() for key, rows in np.load(folder / "evaluations.npz").items()}
    for board in folder.glob("DQNPlus_*"):
        found[board.name] = {tag: points for tag, points in scalars(board).items() if tag != "time/fps"}
    return found


def kill_and_resume(env_id: str, n_steps: int, n_kills: int, longest_life: float) -> tuple[int, list[str]]:
    """Return how many kills cut a write short, and the files that differ from an unbroken run's."""
    context, rng, n_mid_write = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with tempfile.TemporaryDirectory() as name:
        broken, unbroken = Path(name, "broken"), Path(name, "unbroken")
        for _ in range(n_kills):
            steps_taken = context.Semaphore(0)  # Unlike an Event, it has no lock that a killed run could keep.
            # So short an interval puts many of the kills in the middle of a write.
            (run := context.Process(target=script, args=(env_id, broken, n_steps, 90, steps_taken))).start()
            has_started = steps_taken.acquire(timeout=120)
            time.sleep(rng.uniform(0, longest_life))
            run.kill()
            run.join()
            if run.exitcode != -signal.SIGKILL or not has_started:
                raise RuntimeError("The run failed to resume, or ran out of steps before it could be killed.")
            n_mid_write += any(partials := list(broken.glob("*.partial")))
            for partial in partials:
                partial.unlink()
        for folder in (broken, unbroken):
            script(env_id, folder, n_steps, None)
        first, second = outcome(broken), outcome(unbroken)
    return n_mid_write, sorted(name for name in first | second if first.get(name) != second.get(name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id", choices=POLICIES)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--life", type=float, default=0.4, help="the most seconds from a start to its kill")
    args = parser.parse_args()
    n_mid_write, differing = kill_and_resume(args.env_id, args.steps, args.kills, args.life)
    print(f"{args.env_id}: {args.kills} kills, {n_mid_write} during a write; files that differ: {differing or 'none'}")
    raise SystemExit(bool(differing))
