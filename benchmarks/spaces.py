"""The speed of branches and of memory: beside Tianshou's, and as they grow."""

from functools import partial
from typing import Any

from benchmarks import tianshou_peer
from benchmarks.harness import MICRO, Benchmark, peak_bytes, seconds_per_call
from benchmarks.learning import steps_per_second
from benchmarks.suite.tasks import Dials

AS_IN_TIANSHOU = {"double_q": True, "loss": "mse", "predict_rewards": False, "recall_actions": False, "gamma_warmup": 0}
LSTM = {"sequence_length": 32, "burn_in": 0}


def growth(n_dials: int = 6, policy: str = "MlpPolicy", **kwargs: Any) -> dict[str, float]:
    """With the defaults. Memory is what the model adds to its process at its peak, once torch has been used."""
    import psutil

    from sb3_dqnplus import DQNPlus

    DQNPlus(policy, Dials(2), branching=True, n_threads=1, batch_size=32).learn(130)
    before = psutil.Process().memory_info().rss
    model = DQNPlus(policy, Dials(n_dials), branching=True, n_threads=1, seed=0, learning_starts=1000, **kwargs)
    model.learn(1064)
    observation = model.env.reset()
    with model._threads.applied(True, True, must_be_steady=True):
        return {
            "µs an update": MICRO * seconds_per_call(partial(model.train, 1, model.batch_size), 1),
            "µs an action": MICRO * seconds_per_call(partial(model.predict, observation)),
            "MB": (peak_bytes() - before) / 1e6,
        }


def loading(n_episodes: int, is_list: bool) -> dict[str, float]:
    """Of `add_episodes`, for episodes of 100 steps with 32 numbers an observation."""
    import time

    import numpy as np
    import psutil
    from gymnasium import spaces

    from sb3_dqnplus import DQNPlus

    model = DQNPlus.from_spaces("MlpPolicy", spaces.Box(0, 1, (32,)), spaces.Discrete(2))
    episode = dict.fromkeys(("actions", "rewards", "terminations", "truncations"), np.zeros(100))
    episode["observations"] = np.random.default_rng(0).random((101, 32), np.float32)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    model.add_episodes([episode] * n_episodes if is_list else (episode for _ in range(n_episodes)))
    return {
        "µs to load": MICRO * (time.perf_counter() - start),
        "MB": (peak_bytes() - before) / 1e6,
    }


def _named(name: str, measure: Any = growth, **kwargs: Any) -> dict[str, float]:
    return {f"{name}: {row}": value for row, value in measure(**kwargs).items()}


def _beside_tianshou(row: str, theirs: str, workload: str, **kwargs: Any) -> Benchmark:
    ours = partial(steps_per_second, "off", workload, **AS_IN_TIANSHOU | kwargs)
    return Benchmark("spaces_speed", row, tianshou_peer.contender(theirs) | {"Ours": ours})


def _grown(name: str, small: dict[str, Any], large: dict[str, Any]) -> Benchmark:
    return Benchmark(
        "growth", "", {"Once": partial(_named, name, **small), "Ten times": partial(_named, name, **large)}
    )


def _sixteen_sequences(length: int) -> dict[str, Any]:
    return {"policy": "MlpLstmPolicy", "sequence_length": length, "burn_in": length // 4, "batch_size": 16 * length}


BENCHMARKS = {
    "branches": _beside_tianshou("Six branches of ten, batch 128 every 4 steps", "branches", "dials", dueling=True),
    "lstm": _beside_tianshou("LSTM, 16 sequences of 32 every 16 steps", "lstm", "lstm", **LSTM),
    "lstm-transitions": _beside_tianshou("LSTM, 512 transitions every 16 steps", "lstm_transitions", "lstm", **LSTM),
    "more-branches": _grown("20 branches", {"n_dials": 20}, {"n_dials": 200}),
    "longer-sequences": _grown("Sequences of 32", _sixteen_sequences(32), _sixteen_sequences(320)),
    **{
        f"more-logs-{kind}": _grown(
            f"100,000 logged steps from a {kind}",
            *({"measure": loading, "n_episodes": count, "is_list": kind == "list"} for count in (1000, 10_000)),
        )
        for kind in ("list", "generator")
    },
}
