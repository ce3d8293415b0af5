"""Kill runs at random moments and resume them. Each must end with the weights of a run that was left alone."""

import argparse
import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env

from sb3_dqnplus import DQNPlus

POLICIES = {"CartPole-v1": "MlpPolicy", "FrozenLakeCrop-v0": "SmallCnnPolicy", "MsPacmanMean-v0": "MsPacmanPolicy"}
N_ENVS = 2


def new_model(env_id: str, **kwargs: object) -> DQNPlus:
    envs = make_vec_env(env_id, N_ENVS)
    return DQNPlus(POLICIES[env_id], envs, buffer_size=2000, seed=0, device="cpu", n_threads=1, **kwargs)


def _train(env_id: str, folder: Path, n_steps: int, steps_taken: object) -> None:
    def callback(*_: object) -> bool:
        steps_taken.release()
        return True

    if (folder / "checkpoint.zip").exists():
        DQNPlus.resume(folder, make_vec_env(env_id, N_ENVS), callback, device="cpu")
    else:
        # So short an interval puts many of the kills in the middle of a write.
        new_model(env_id, checkpoint_dir=folder, checkpoint_interval=40).learn(n_steps, callback)


def kill_and_resume(env_id: str, n_steps: int, n_kills: int, longest_life: float) -> tuple[int, bool]:
    """Return how many kills cut a write short, and whether the final weights are those of an unbroken run."""
    context, rng, n_mid_write = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for _ in range(n_kills):
            steps_taken = context.Semaphore(0)  # Unlike an Event, it has no lock that a killed run could keep.
            (run := context.Process(target=_train, args=(env_id, folder, n_steps, steps_taken))).start()
            has_started = steps_taken.acquire(timeout=120)
            time.sleep(rng.uniform(0, longest_life))
            run.kill()
            run.join()
            if run.exitcode != -signal.SIGKILL or not has_started:
                raise RuntimeError("The run failed to resume, or ran out of steps before it could be killed.")
            n_mid_write += (folder / "checkpoint.partial").exists()
            (folder / "checkpoint.partial").unlink(missing_ok=True)
        resumed = DQNPlus.resume(folder, make_vec_env(env_id, N_ENVS), device="cpu")
    unbroken = new_model(env_id).learn(n_steps)
    return n_mid_write, bool((resumed.policy.parameters_to_vector() == unbroken.policy.parameters_to_vector()).all())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id", choices=POLICIES)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    n_mid_write, is_equal = kill_and_resume(args.env_id, args.steps, args.kills, longest_life=0.2)
    print(f"{args.env_id}: {args.kills} kills, {n_mid_write} during a write; weights equal: {is_equal}")
    raise SystemExit(not is_equal)
