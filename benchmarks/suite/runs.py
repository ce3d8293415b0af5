"""One run of one contender on one task, on one thread."""

import os
import time
import warnings
from functools import partial
from importlib import import_module
from importlib.resources import files
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.suite.tasks import TASKS, Task
from sb3_dqnplus import DQNPlus
from sb3_dqnplus.envs.lake_odds import success_probability

SCORING_SEED = 10_000
CHANGES: dict[str, dict[str, Any]] = {
    "No double targets": {"double_q": False},
    "No dueling": {"dueling": False},
    "No n-step returns": {"n_steps": 1},
    "With priorities": {"prioritized": True},
    # A copy every 200 steps lags by 100 on average, as the default Polyak update does.
    "No Polyak updates": {"target_update_interval": 200},
}
ALGORITHMS: dict[str, Any] = {"DQNPlus": DQNPlus, "SB3 DQN": DQN, "SB3 PPO": PPO, "MaskablePPO": MaskablePPO}
ALGORITHMS |= {name: partial(DQNPlus, **change) for name, change in CHANGES.items()}
# A race is scored whenever it has lasted this much longer, and given up after this long.
LOOK_AGAIN, LONGEST_RACE = 1.2, 60.0


def _episode_return(env: gym.Env, model: Any, number: int) -> float:
    """Of the greedy policy, or with no `model`, of random play."""
    (obs, _), total, is_over, state = env.reset(seed=SCORING_SEED + number), 0.0, False, None
    normalizer, has_masks = model and model.get_vec_normalize_env(), env.has_wrapper_attr("action_masks")
    while not is_over:
        masks = {"action_masks": np.array(env.get_wrapper_attr("action_masks")())} if has_masks else {}
        if model is None:
            action = env.action_space.sample()
        else:
            obs = normalizer.normalize_obs(obs) if normalizer else obs
            action, state = model.predict(obs, state, deterministic=True, **masks)
        obs, reward, terminated, truncated, _ = env.step(action if np.ndim(action) else int(action))
        total, is_over = total + float(reward), terminated or truncated
    return total


def score(task: Task, model: Any) -> float:
    env: Any = task.make()
    env.action_space.seed(0)
    if model and env.spec and env.spec.name.startswith("FrozenLake"):
        return success_probability(model, env)
    return np.mean([_episode_return(env, model, number) for number in range(task.n_episodes if model else 100)])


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
    name = task.peer if contender == "Peer" else contender
    n_steps = round(task.steps * task.our_share) if name == "DQNPlus" else task.steps
    env, start = task.make(), time.process_time()
    if name == "RecurrentPPO":  # Its defaults take several times as long for a step as the zoo's recipe.
        model = _tuned("sb3_contrib", name, "ppo_lstm", task, seed, "CartPoleNoVel-v1")[0]
    else:
        model = ALGORITHMS[name](task.policy, env, seed=seed, device="cpu")
    model.learn(n_steps)
    return {"seconds": round(time.process_time() - start, 1), "score": float(f"{score(task, model):.6g}")}


def _tuned(library: str, algorithm: str, file: str, task: Task, seed: int, env_id: str) -> tuple[Any, int]:
    """A model with rl-zoo3's recipe for `env_id`, and that recipe's steps."""
    recipe = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{file}.yml").read_text())[env_id]
    envs: Any = make_vec_env(task.make, recipe.pop("n_envs", 1), seed)
    is_box = isinstance(envs.observation_space, gym.spaces.Box)
    envs = VecNormalize(envs, norm_obs=is_box, gamma=recipe["gamma"]) if recipe.pop("normalize", False) else envs
    n_steps = int(recipe.pop("n_timesteps"))
    recipe["policy_kwargs"] = eval(recipe.get("policy_kwargs", "{}"), {"nn": th.nn})
    for name, value in recipe.items():
        if str(value).startswith("lin_"):
            recipe[name] = LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    return getattr(import_module(library), algorithm)(env=envs, seed=seed, **recipe), n_steps


def race(task_name: str, contender: str, seed: int) -> dict[str, Any]:
    """The seconds of learning until 10 greedy episodes average gymnasium's mark. The clock stops for those."""
    _prepare_process()
    task, env = TASKS[task_name], TASKS[task_name].make()
    if contender == "DQNPlus":
        model, n_steps = DQNPlus(task.policy, task.make(), seed=seed, device="cpu"), task.steps
    else:
        library, algorithm = contender.split()
        library = {"SB3": "stable_baselines3", "SBX": "sbx"}[library]
        model, n_steps = _tuned(library, algorithm, algorithm.lower(), task, seed, env.spec.id)
    mark = env.spec.reward_threshold
    result, next_look, start = {"seconds": np.inf, "steps": 0}, 0.5, time.process_time()

    def goes_on(*_: Any) -> bool:
        nonlocal next_look, start
        if (seconds := time.process_time() - start) < next_look:
            return True
        returns = [_episode_return(env, model, 0)]
        if returns[0] >= mark - abs(mark) / 2:  # One bad episode saves playing the rest.
            returns += [_episode_return(env, model, number) for number in range(1, 10)]
        if is_solved := np.mean(returns) >= mark:
            result.update(seconds=round(seconds, 1), steps=model.num_timesteps)
        next_look, start = min(LOOK_AGAIN * seconds, LONGEST_RACE), time.process_time() - seconds
        return not is_solved and seconds < LONGEST_RACE

    model.learn(n_steps, goes_on)
    if not result["steps"] and time.process_time() - start < LONGEST_RACE:
        next_look = 0
        goes_on()
    return result
