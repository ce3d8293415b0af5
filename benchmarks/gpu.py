"""The benchmarks for a machine with a GPU, which each library is left to find by itself."""

from functools import partial

from benchmarks import tianshou_peer
from benchmarks.harness import MICRO, Benchmark, seconds_per_call
from benchmarks.learning import ATARI, SB3, speeds, steps_per_second, without
from benchmarks.workloads import make_model


def model_calls(library: str, **kwargs: object) -> dict[str, float]:
    """With no env in the way. Each call ends by waiting for the GPU."""
    rows = {}
    for workload, name in (("atari", "Nature CNN, batch 32"), ("impala", "Impala, batch 256")):
        model = make_model(library, workload, buffer_size=2000, learning_starts=490, **kwargs).learn(520)
        observation = model.replay_buffer.sample(1).observations.cpu().numpy()
        calls = {
            "update": partial(model.train, 1, model.batch_size),
            "predict 1": partial(model.predict, observation, deterministic=True),
        }
        for call in calls.values():
            for _ in range(5):  # `torch.compile` captures its graphs over the first few calls.
                call()
        rows |= {f"{name}: {what}": MICRO * seconds_per_call(call, 1) for what, call in calls.items()}
    return rows


ON_CARTPOLE = partial(steps_per_second, "on", "cartpole")
BENCHMARKS = {
    "gpu-atari": Benchmark("gpu", ATARI, speeds("atari", {"SB3": SB3}) | tianshou_peer.contender("atari")),
    "gpu-impala": Benchmark("gpu", "Atari: Impala, batch 256 for 32 envs", speeds("impala", {"SB3": SB3}, n_envs=32)),
    "gpu-cartpole": Benchmark("gpu", "CartPole, batch 128 every 4 steps", speeds("cartpole", {"SB3": SB3})),
    "gpu-device": Benchmark("gpu_tricks", "`device`, on CartPole", without("device", ON_CARTPOLE)),
    "gpu-calls": Benchmark(
        "gpu_calls",
        "",
        {
            "SB3": partial(model_calls, SB3),
            "Off": partial(model_calls, "off"),
            "On": partial(model_calls, "on"),
            "On, `compile=True`": partial(model_calls, "on", compile=True),
        },
    ),
}
