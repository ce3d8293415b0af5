"""Envs and hyperparameters that every library is given alike."""

from importlib import import_module
from typing import Any

# SB3's network, exploration and schedules, so that only the five additions differ.
AS_IN_SB3 = {"auto_scale": False, "layer_norm": False, "hidden_size": 64, "exploration": "epsilon_greedy"}
OFF = AS_IN_SB3 | {"double_q": False, "dueling": False, "n_steps": 1, "prioritized": False, "loss": "huber"}
ON = AS_IN_SB3 | {"n_steps": 5, "prioritized": True}
CARTPOLE = {"policy": "MlpPolicy", "learning_rate": 1e-3, "batch_size": 128, "target_update_interval": 10_000}
ATARI = {"policy": "CnnPolicy", "buffer_size": 100_000, "target_update_interval": 1000, "exploration_final_eps": 0.01}
WORKLOADS: dict[str, dict[str, Any]] = {
    "atari": ATARI,
    "impala": ATARI | {"batch_size": 256, "train_freq": 1, "gradient_steps": 1},
    "lake": {"buffer_size": 50_000, "target_update_interval": 1000, "batch_size": 128, "train_freq": 1},
    "cartpole": CARTPOLE,
    "cartpole-zoo": {
        "policy": "MlpPolicy",
        "policy_kwargs": {"net_arch": [256, 256]},
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_final_eps": 0.04,
    },
    "dials": CARTPOLE,
    "lstm": CARTPOLE
    | {"policy": "MlpLstmPolicy", "policy_kwargs": {"net_arch": []}, "batch_size": 512, "train_freq": 16},
    "dict": CARTPOLE | {"policy": "MultiInputPolicy", "learning_rate": 1e-4, "batch_size": 32, "buffer_size": 50_000},
}
ENV_IDS = {"lake": "FrozenLakeCrop-v0"} | dict.fromkeys(("cartpole", "cartpole-zoo", "lstm"), "CartPole-v1")


def atari_envs(game: str = "MsPacman", n_envs: int = 1, **kwargs: Any) -> Any:
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    envs = make_atari_env(f"ale_py:{game}NoFrameskip-v4", n_envs, seed=0, **kwargs)
    return VecTransposeImage(VecFrameStack(envs, 4))


def make_model(library: str, workload: str, n_envs: int = 1, **kwargs: Any) -> Any:
    """A DQN of "stable_baselines3", "sb3_contrib" or "sbx"; or ours with its additions "off" or "on"."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.envs import SimpleMultiObsEnv

    from benchmarks.suite.tasks import Dials
    from sb3_dqnplus import DQNPlus
    from sb3_dqnplus.networks.extractors import FrozenLakeCNN, ImpalaCNN

    # Epsilon is at its final value from the start, as it is for most of a real run. Updates keep pace with the envs.
    arguments = {"seed": 0, "exploration_fraction": 1e-12, "gradient_steps": n_envs, "exploration_final_eps": 0.05}
    arguments |= {"learning_rate": 1e-4, "batch_size": 32} | WORKLOADS[workload] | kwargs
    if extractor := {"lake": FrozenLakeCNN, "impala": ImpalaCNN}.get(workload):
        arguments |= {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_class": extractor, "net_arch": []}}
    if workload in ("atari", "impala"):
        env = atari_envs(n_envs=n_envs)
    else:
        env = make_vec_env(ENV_IDS.get(workload, Dials if workload == "dials" else SimpleMultiObsEnv), n_envs)
    if library == "off":
        return DQNPlus(env=env, **OFF | arguments)
    if library == "on":
        return DQNPlus(env=env, **ON | arguments | {"target_update_interval": None})
    if library == "sbx":  # Its default network is wider than SB3's.
        arguments.setdefault("policy_kwargs", {"net_arch": [64, 64]})
    if library == "sb3_contrib":  # This default differs from DQN's.
        return import_module(library).QRDQN(env=env, max_grad_norm=10, **arguments)
    return import_module(library).DQN(env=env, **arguments)
