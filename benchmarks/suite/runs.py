"""One run of one contender on one task, on one thread."""

import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.resources import files
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.suite.tasks import TASKS, Task
from sb3_dqnplus import DQNPlus

SCORING_SEED = 10_000
CHANGES: dict[str, dict[str, Any]] = {
    "No double targets": {"double_q": False},
    "No dueling": {"dueling": False},
    "No n-step returns": {"n_steps": 1},
    "With priorities": {"prioritized": True},
    # A copy every 200 steps lags by 100 on average, as the default Polyak update does.
    "No Polyak updates": {"target_update_interval": 200},
}
ALGORITHMS: dict[str, Any] = {"DQNPlus": DQNPlus, "SB3 DQN": DQN, "SB3 PPO": PPO}
ALGORITHMS |= {name: partial(DQNPlus, **change) for name, change in CHANGES.items()}
# A race is scored whenever it has lasted this much longer, and given up after this long.
LOOK_AGAIN, LONGEST_RACE = 1.2, 60.0

type Policy = Callable[[Any], Any]


def _episode_return(env: gym.Env, policy: Policy, number: int) -> float:
    (obs, _), total, is_over = env.reset(seed=SCORING_SEED + number), 0.0, False
    while not is_over:
        obs, reward, terminated, truncated, _ = env.step(int(policy(obs)))
        total, is_over = total + float(reward), terminated or truncated
    return total


def _lake_odds(env: Any, policy: Policy) -> float:
    """The exact probability of reaching the goal within the time limit."""
    lake = env.unwrapped
    outcomes, odds = [lake.P[cell][int(policy(cell))] for cell in lake.P], np.zeros(len(lake.P))
    for _ in range(env.spec.max_episode_steps):
        odds = np.array([sum(p * (r + odds[to] * (not ends)) for p, to, r, ends in each) for each in outcomes])
    return odds[0]


def score(task: Task, model: Any) -> float:
    """Of the greedy policy, or with no `model`, of random play."""
    env: Any = task.make()
    if model is None:
        env.action_space.seed(0)
        return np.mean([_episode_return(env, lambda _: env.action_space.sample(), each) for each in range(100)])
    if task.policy == "CnnPolicy":
        from sb3_dqnplus.envs.lake_odds import success_probability

        return success_probability(model, env)
    policy = partial(_greedy_action, model)
    if env.spec and env.spec.name.startswith("FrozenLake"):
        return _lake_odds(env, policy)
    return np.mean([_episode_return(env, policy, number) for number in range(task.n_episodes)])


def _greedy_action(model: Any, obs: Any) -> Any:
    normalizer = model.get_vec_normalize_env()
    return model.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)[0]


def _prepare_process() -> None:
    th.set_num_threads(1)
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"  # For SBX.
    warnings.simplefilter("ignore")  # Other people's envs have much to say.


def train(task_name: str, contender: str, seed: int) -> dict[str, Any]:
    """Give the constructor no argument but the policy, and score what it has learned."""
    _prepare_process()
    task = TASKS[task_name]
    if contender == "Random":
        return {"seconds": 0, "score": float(f"{score(task, None):.6g}")}
    env, start = task.make(), time.process_time()
    model = ALGORITHMS[contender](task.policy, env, seed=seed, device="cpu").learn(task.steps)
    return {"seconds": round(time.process_time() - start, 1), "score": float(f"{score(task, model):.6g}")}


def _tuned(contender: str, task: Task, seed: int) -> tuple[Any, int]:
    """A model of SB3 or SBX with rl-zoo3's recipe, and that recipe's steps."""
    library, algorithm = contender.split()
    recipes = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algorithm.lower()}.yml").read_text())
    recipe = recipes[task.make().spec.id]  # type: ignore[union-attr]
    envs: Any = make_vec_env(task.make, recipe.pop("n_envs", 1), seed)
    envs = VecNormalize(envs, gamma=recipe["gamma"]) if recipe.pop("normalize", False) else envs
    n_steps, recipe["policy_kwargs"] = int(recipe.pop("n_timesteps")), eval(recipe.get("policy_kwargs", "{}"))
    for name, value in recipe.items():
        if str(value).startswith("lin_"):
            recipe[name] = LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    module = import_module({"SB3": "stable_baselines3", "SBX": "sbx"}[library])
    return getattr(module, algorithm)(env=envs, seed=seed, **recipe), n_steps


def race(task_name: str, contender: str, seed: int) -> dict[str, Any]:
    """The seconds of learning until 10 greedy episodes average gymnasium's mark. The clock stops for those."""
    _prepare_process()
    task, env = TASKS[task_name], TASKS[task_name].make()
    if contender == "DQNPlus":
        model, n_steps = DQNPlus(task.policy, task.make(), seed=seed, device="cpu"), task.steps
    else:
        model, n_steps = _tuned(contender, task, seed)
    mark, policy = env.spec.reward_threshold, partial(_greedy_action, model)  # type: ignore[union-attr]
    result, next_look, start = {"seconds": np.inf, "steps": 0}, 0.5, time.process_time()

    def goes_on(*_: Any) -> bool:
        nonlocal next_look, start
        if (seconds := time.process_time() - start) < next_look:
            return True
        returns = [_episode_return(env, policy, 0)]
        if returns[0] >= mark - abs(mark) / 2:  # One bad episode saves playing the rest.
            returns += [_episode_return(env, policy, number) for number in range(1, 10)]
        if is_solved := np.mean(returns) >= mark:
            result.update(seconds=round(seconds, 1), steps=model.num_timesteps)
        next_look, start = min(LOOK_AGAIN * seconds, LONGEST_RACE), time.process_time() - seconds
        return not is_solved and seconds < LONGEST_RACE

    model.learn(n_steps, goes_on)
    if not result["steps"] and time.process_time() - start < LONGEST_RACE:
        next_look = 0
        goes_on()
    return result
