"""Train for five million steps, printing the speed and memory of each tenth. Both should stay flat."""

import argparse
import time

from stable_baselines3.common.env_util import make_vec_env

from benchmarks.memory import resident
from sb3_dqnplus import DQNPlus

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5_000_000)
    n_steps = parser.parse_args().steps
    # The processor's time is counted, not the clock's, so that other programs do not show as a slowdown.
    marks = [time.process_time()]

    def report(*_: object) -> bool:
        if model.num_timesteps >= len(marks) * n_steps / 10:
            marks.append(time.process_time())
            speed = n_steps / 10 / (marks[-1] - marks[-2])
            print(f"{model.num_timesteps:>9,} steps: {speed:,.0f} a second, {resident() / 1e6:.1f} MB", flush=True)
        return True

    model = DQNPlus(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 4),
        buffer_size=100_000,
        batch_size=32,
        gradient_steps=4,
        n_steps=3,
        loss="huber",
        seed=0,
    )
    model.learn(n_steps, report)
