"""Which zoo runs make up each table of docs/results.md. Importing this registers their games."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ale_py
import gymnasium as gym
import yaml

from benchmarks.results.atari import ATARI_5
from benchmarks.results.data import SEEDS
from sb3_dqnplus import zoo

gym.register_envs(ale_py)


class Run(NamedTuple):
    env_id: str
    contender: str
    options: Sequence[str] = ()
    seeds: Sequence[int] = SEEDS

    @property
    def algo(self) -> str:
        return "dqn" if self.contender == "SB3 DQN" else "dqnplus"


def recipe(entry: str) -> tuple[str, ...]:
    """Options that give any game the recipe `entry`. They set what differs between the two Atari recipes."""
    settings = {"policy_kwargs": {}} | yaml.safe_load(Path(zoo.CONFIG).read_text("utf-8"))[entry]
    names = ("policy", "policy_kwargs", "gamma", "n_steps", "target_update_interval")
    return "-params", *(f"{name}:{settings[name]!r}" for name in names)


MS_PACMAN, QBERT = "ALE/MsPacman-v5", "ALE/Qbert-v5"
OTHER_GAMES = (QBERT, "ALE/SpaceInvaders-v5")
# With none of the zoo's evaluations, all the time goes to training.
ONLY_TRAINING = ("--eval-freq", "-1", "--eval-episodes", "0")
SB3_ATARI = (*ONLY_TRAINING, "--env-kwargs", "frameskip:1")  # SB3's wrapper skips frames itself.
ATARI_RECIPE = (*ONLY_TRAINING, "-n", "1000000", *recipe("atari"))
# Ms. Pac-Man's recipe with no actor, and about as many updates on fewer steps.
ALONE = ("-n", "1000000", *recipe(MS_PACMAN), "n_actors:0", "train_freq:1", "target_update_interval:2000")
NOT_STICKY = (*ALONE, "--env-kwargs", "repeat_action_probability:0")
FP32 = ("-params", "precision:'fp32'")

STUDIES = {
    "atari": [
        *(Run(game, "Atari recipe", ATARI_RECIPE, [1]) for game in (MS_PACMAN, *ATARI_5) if game != QBERT),
        Run(QBERT, "Atari recipe", (*ATARI_RECIPE, "-n", "600000"), [1]),
        Run(MS_PACMAN, "Pac-Man recipe", ONLY_TRAINING, [1]),
        Run(MS_PACMAN, "Pac-Man recipe alone", ALONE, [1, 2, 3, 8191]),
        Run(MS_PACMAN, "Pac-Man recipe alone, not sticky", NOT_STICKY, [1]),
        *(Run(game, "Pac-Man recipe alone", (*ALONE, "-n", "800000"), [1]) for game in OTHER_GAMES),
        # SB3's DQN gets the steps that fill an hour or more on one core, or about 20 minutes.
        Run(MS_PACMAN, "SB3 DQN", (*SB3_ATARI, "-n", "470000"), [1]),
        *(Run(game, "SB3 DQN", (*SB3_ATARI, "-n", "205000"), [1]) for game in OTHER_GAMES),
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
