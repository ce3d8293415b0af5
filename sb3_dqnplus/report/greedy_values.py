"""What an agent expects of its own greedy play, and what that play brings."""

import time
from typing import Any

import numpy as np
from tqdm import tqdm

from sb3_dqnplus.vec_envs.masks import carrying_masks


def greedy_values(model: Any, env: Any, n_steps: int = 3000, seconds: float = 10.0) -> tuple[float, float]:
    """The mean Q-value of the actions taken, and the mean discounted return after them.

    A return that was cut short, by a time limit, `n_steps` or `seconds`, is completed by the Q-value at the cut.
    """
    envs, steps = carrying_masks(model._wrap_env(env), model.use_masking), []
    deadline = time.monotonic() + seconds
    observations, clip, state, dones = envs.reset(), model.reward_clip or np.inf, None, None
    for _ in tqdm(range(n_steps), "Playing greedily", leave=False, disable=None):
        actions, next_state = model.predict(observations, state, dones, deterministic=True)
        q_value, state = model.q_values(observations, state, dones, actions=actions)[0], next_state
        observations, rewards, dones, infos = envs.step(actions)
        steps.append((q_value, np.clip(rewards[0], -clip, clip), dones[0], infos[0].get("TimeLimit.truncated")))
        if time.monotonic() > deadline:
            break
    returns: list[float] = []
    for q_value, reward, done, timed_out in reversed(steps):
        if timed_out or not (done or returns):
            returns.append(q_value)
        else:
            returns.append(reward if done else reward + model.gamma * returns[-1])
    return float(np.mean([step[0] for step in steps])), float(np.mean(returns))
