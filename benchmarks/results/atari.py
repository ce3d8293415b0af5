"""How Atari games are scored: against random and human play, and five of them together as Atari-5."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

MOST_GAMES, ENOUGH_STEPS, FIRST_SEED = 100, 40_000, 10_000


class Game(NamedTuple):
    """Scores as in DeepMind's dqn_zoo, and the `weight` in Atari-5 (Aitchison et al., 2022)."""

    random: float
    human: float
    weight: float = 0.0


GAMES = {
    "ALE/BattleZone-v5": Game(2360, 37188, 0.3820),
    "ALE/DoubleDunk-v5": Game(-18.6, -16.4, 0.0679),
    "ALE/NameThisGame-v5": Game(2292, 8049, 0.3108),
    "ALE/Phoenix-v5": Game(761, 7243, 0.1241),
    "ALE/Qbert-v5": Game(164, 13455, 0.0805),
    "ALE/MsPacman-v5": Game(307, 6952),
    "ALE/SpaceInvaders-v5": Game(148, 1669),
}
GAMES["MsPacmanMean-v0"] = GAMES["ALE/MsPacman-v5"]
ATARI_5 = [env_id for env_id, game in GAMES.items() if game.weight]


def human_normalized(env_id: str, score: float) -> float:
    """Random play is 0, and a human's is 100."""
    random, human, _ = GAMES[env_id]
    return 100 * (score - random) / (human - random)


def atari_5(scores: Mapping[str, float]) -> float:
    """An estimate of the median human-normalized score over all 57 games."""
    return math.prod((1 + max(human_normalized(each, scores[each]), 0)) ** GAMES[each].weight for each in ATARI_5) - 1


def play(model: Any, envs: VecEnv, env_id: str) -> tuple[list[float], float]:
    """The score of each greedy game, and the share that stalled until the frame limit, which score as random play.

    Every env plays one game a round, so short games are not favoured.
    """
    scores, n_stalled, n_steps = list[float](), 0, 0

    def note(step: dict[str, Any], _: Any) -> None:
        nonlocal n_stalled, n_steps
        n_steps += 1
        if game := step["info"].get("episode"):
            n_stalled += (is_stalled := step["info"]["TimeLimit.truncated"])
            scores.append(GAMES[env_id].random if is_stalled else game["r"])

    while len(scores) < MOST_GAMES and n_steps < ENOUGH_STEPS:
        envs.seed(FIRST_SEED + len(scores))
        _start_new_games(envs)
        evaluate_policy(model, envs, envs.num_envs, callback=note)
    return scores, n_stalled / len(scores)


def _start_new_games(envs: VecEnv) -> None:
    """SB3's wrapper would go on with the game in hand at a reset, as it does after a lost life."""
    if envs.has_attr("was_real_done"):
        envs.env_method("set_wrapper_attr", "was_real_done", True)
