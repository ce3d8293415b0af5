"""What a trained agent scores without exploring, within a bounded time."""

import math
import statistics
import time
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_dqnplus.vec_envs.evaluation import EvaluationEnv

MOST_EPISODES = 100
LEAST_PATIENCE = 3.0  # Seconds for the last episode to end.


def greedy_score(model: Any, env: VecEnv, seconds: float) -> str:
    """Play whole episodes of one monitored `env` for about `seconds`, and say what they scored."""
    if model.get_vec_normalize_env() is not None:
        sync_envs_normalization(model.env, env)
    played, scores, start = EvaluationEnv(env, model), list[float](), time.monotonic()
    observations, most_seconds = played.reset(), max(4 * seconds, LEAST_PATIENCE)
    state = dones = None
    while len(scores) < MOST_EPISODES and time.monotonic() - start < most_seconds:
        actions, state = model.predict(observations, state, dones, deterministic=True)
        observations, _, dones, infos = played.step(actions)
        if "episode" in infos[0]:
            scores.append(float(infos[0]["episode"]["r"]))
            if time.monotonic() - start > seconds:
                break
    if not scores:
        return f"No greedy episode ended within {most_seconds:.0f} seconds."
    if len(scores) == 1:
        return f"Greedy score: {scores[0]:,.2f} in one episode"
    mean, error = statistics.mean(scores), statistics.stdev(scores) / math.sqrt(len(scores))
    return f"Greedy score: {mean:,.2f} +/- {error:,.2f} (mean and standard error of {len(scores)} episodes)"
