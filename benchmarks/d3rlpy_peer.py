"""d3rlpy's side of benchmarks/offline.py, with its defaults. Each line that it reads or prints is JSON."""

import json
import sys
import time


def main(algorithm: str, n_updates: str, seed: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # d3rlpy prints its logs.
    import d3rlpy
    import numpy as np
    import torch as th

    th.set_num_threads(1)
    d3rlpy.seed(int(seed))
    logs, start = json.loads(input()), time.process_time()
    episodes = [
        d3rlpy.dataset.Episode(
            np.float32(each["observations"][:-1]),
            np.array(each["actions"])[:, None],
            np.float32(each["rewards"])[:, None],
            terminated=each["terminations"][-1],
        )
        for each in logs
    ]
    config = {"CQL": d3rlpy.algos.DiscreteCQLConfig, "BC": d3rlpy.algos.DiscreteBCConfig}[algorithm]
    agent, quiet = config().create(), {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    agent.fit(d3rlpy.dataset.create_infinite_replay_buffer(episodes), int(n_updates), int(n_updates), **quiet)
    print(time.process_time() - start, file=answers, flush=True)
    for line in sys.stdin:
        print(agent.predict(np.float32([json.loads(line)]))[0], file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
