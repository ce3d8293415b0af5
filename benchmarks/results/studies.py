"""Which zoo runs make up each table of docs/results.md. Importing this registers their games."""

from collections.abc import Sequence
from typing import NamedTuple

import ale_py
import gymnasium as gym

from benchmarks.results.atari import ATARI_5
from benchmarks.results.data import SEEDS

gym.register_envs(ale_py)


class Run(NamedTuple):
    env_id: str
    contender: str
    options: Sequence[str] = ()
    seeds: Sequence[int] = SEEDS

    @property
    def algo(self) -> str:
        return {"SB3 DQN": "dqn", "SB3 PPO": "ppo"}.get(self.contender, "dqnplus")


MS_PACMAN, SPACE_INVADERS = "ALE/MsPacman-v5", "ALE/SpaceInvaders-v5"
# With none of the zoo's evaluations, all the time goes to training.
ONLY_TRAINING = ("--eval-freq", "-1", "--eval-episodes", "0")
SB3_ATARI = (*ONLY_TRAINING, "--env-kwargs", "frameskip:1")  # SB3's wrapper skips frames itself.
FP32 = ("-params", "precision:'fp32'")

STUDIES = {
    "atari": [
        *(Run(game, "DQNPlus", (*ONLY_TRAINING, "-n", "700000"), [1]) for game in (*ATARI_5, MS_PACMAN)),
        # SB3's DQN gets the steps that fill an hour or more on one core, or about 20 minutes.
        Run(MS_PACMAN, "SB3 DQN", (*SB3_ATARI, "-n", "470000"), [1]),
        *(Run(game, "SB3 DQN", (*SB3_ATARI, "-n", "205000"), [1]) for game in ("ALE/Qbert-v5", SPACE_INVADERS)),
        Run("MsPacmanMean-v0", "DQNPlus", seeds=[1]),
    ],
    "pixels": [
        Run("FrozenLakeCrop-v0", "DQNPlus"),
        Run("FrozenLakeCrop-v0", "DQNPlus on two cores", ("-params", "n_threads:2")),
        Run("FrozenLakeCrop-v0", "DQNPlus in fp32", FP32, [1, 2]),
        Run("FrozenLakeCropNoSlip-v0", "DQNPlus"),
        Run("FrozenLakeCrop8x8-v0", "DQNPlus"),
    ],
}
