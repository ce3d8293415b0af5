"""Kill a run's actors at random moments, and then audit every transition in its buffer."""

import argparse
import os
import random
import threading
import time
from contextlib import suppress

import psutil

from benchmarks.simulators import Ledger, n_false_transitions
from sb3_dqnplus import DQNPlus

N_ACTORS, LONGEST_PAUSE = 4, 1.0


def actor_processes() -> list[psutil.Process]:
    """They lead sessions of their own."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE and os.getsid(process.pid) == process.pid)
    return found


def main(n_kills: int) -> None:
    def kill() -> None:
        rng = random.Random(0)
        while not model.num_timesteps:
            time.sleep(0.1)
        for _ in range(n_kills):
            time.sleep(rng.uniform(0, LONGEST_PAUSE))
            rng.choice(actor_processes()).kill()
        time.sleep(LONGEST_PAUSE)

    model = DQNPlus("MlpPolicy", Ledger, n_actors=N_ACTORS, seed=0)
    (killer := threading.Thread(target=kill, daemon=True)).start()
    model.learn(10**6, lambda *_: killer.is_alive())
    n_false, n_restarts = n_false_transitions(model.replay_buffer), model.logger.name_to_value["actors/restarts"]
    print(f"{n_kills} kills, {n_restarts} restarts, {model.num_timesteps:,} transitions, {n_false} of them false")
    print(f"{model._n_updates / model.num_timesteps:.4f} updates a transition, {len(actor_processes())} actors left")
    raise SystemExit(bool(n_false or killer.is_alive()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    main(parser.parse_args().kills)
