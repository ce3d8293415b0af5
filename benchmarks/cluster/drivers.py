"""What runs on the cluster's head. Each prints its figures as JSON, and has an actor on either host."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import ray

from benchmarks.cluster import hosts
from benchmarks.simulators import Ledger, n_false_transitions

ENV_ID, N_ACTORS, SPREAD = "CartPole-v1", 2, {"scheduling_strategy": "SPREAD"}
STEPS_BETWEEN_LOOKS, LONGEST_RACE = 1000, 60.0


class Referee:
    """Times a run until ten greedy episodes average gymnasium's mark. Its clock stops for those."""

    def __init__(self) -> None:
        self._env, self._start = gym.make(ENV_ID), time.monotonic()
        self.result = {"seconds": np.inf, "steps": 0, "best_first_episode": 0.0}

    def _play(self, act: Callable[[np.ndarray], Any], seed: int) -> float:
        (obs, _), total, ends = self._env.reset(seed=10_000 + seed), 0.0, ()
        while not any(ends):
            obs, reward, *ends, _ = self._env.step(int(act(obs)))
            total += reward
        return total

    def goes_on(self, act: Callable[[np.ndarray], Any], n_steps: int) -> bool:
        seconds, mark = time.monotonic() - self._start, self._env.spec.reward_threshold
        first = self._play(act, 0)
        is_solved = first > mark / 2 and np.mean([self._play(act, seed) for seed in range(10)]) >= mark
        best = max(first, self.result["best_first_episode"])
        self.result = {
            "seconds": round(seconds, 1) if is_solved else np.inf,
            "steps": n_steps,
            "best_first_episode": best,
        }
        self._start = time.monotonic() - seconds
        return not is_solved and seconds < LONGEST_RACE


def ours(seed: int) -> dict[str, Any]:
    from sb3_dqnplus import DQNPlus

    def goes_on(*_: Any) -> bool:
        is_due = model.num_timesteps % STEPS_BETWEEN_LOOKS == 0
        return not is_due or referee.goes_on(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps)

    referee = Referee()
    model = DQNPlus("MlpPolicy", ENV_ID, seed=seed, n_actors=N_ACTORS, actor_backend="ray", actor_options=SPREAD)
    model.learn(100_000, goes_on)
    return referee.result


def rllib(seed: int) -> dict[str, Any]:
    """With the settings of RLlib's tuned CartPole example. Its `train` takes a thousand steps."""
    import torch as th
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    def act(obs: np.ndarray) -> Any:
        return network.forward_inference({"obs": th.tensor(obs[None])})["actions"]

    layers = {"fcnet_hiddens": [256], "fcnet_activation": "tanh", "head_fcnet_hiddens": [256]}
    zeros = {"fcnet_bias_initializer": "zeros_", "head_fcnet_bias_initializer": "zeros_"}
    config = DQNConfig().environment(ENV_ID).env_runners(num_env_runners=N_ACTORS).debugging(seed=seed)
    config.training(train_batch_size_per_learner=32, n_step=(2, 5), epsilon=[(0, 1.0), (10_000, 0.02)])
    referee = Referee()
    algorithm = config.rl_module(model_config=DefaultModelConfig(**layers, **zeros)).build_algo()
    network = algorithm.learner_group._learner.module["default_policy"]
    while referee.goes_on(act, int(algorithm.train()["num_env_steps_sampled_lifetime"])):
        pass
    return referee.result


class Located(Ledger):
    def step(self, action: Any) -> Any:
        return *super().step(action)[:4], {"host": ray.util.get_node_ip_address()}


def lose_the_worker(seed: int) -> dict[str, Any]:
    """Until the actor of the lost host has taken a thousand steps on the other."""
    from sb3_dqnplus import DQNPlus

    counts, seen = dict.fromkeys(hosts.ADDRESSES.values(), 0), {}

    def goes_on(local: dict[str, Any], _: Any) -> bool:
        counts[host := local["infos"][0]["host"]] += 1
        if host == hosts.ADDRESSES[hosts.WORKER]:
            if counts[host] == 3000:
                hosts.lose(hosts.WORKER)
                seen.update(actor=local["actor_index"], lost=time.monotonic(), n_steps=0)
        elif local["actor_index"] == seen.get("actor"):
            seen["n_steps"] += 1
            seen.setdefault("seconds", round(time.monotonic() - seen["lost"]))
        return seen.get("n_steps", 0) < 1000

    model = DQNPlus("MlpPolicy", Located, seed=seed, n_actors=N_ACTORS, actor_backend="ray", actor_options=SPREAD)
    model.learn(500_000, goes_on)
    assert not n_false_transitions(model.replay_buffer)
    return {"steps by host": counts, "seconds until the lost actor acted again": seen["seconds"]}


if __name__ == "__main__":
    ray.init("auto", _node_ip_address=hosts.ADDRESSES[hosts.HEAD], log_to_driver=False)
    print(json.dumps(globals()[sys.argv[1]](int(sys.argv[2]))))
