"""Which zoo runs make up each table of docs/results.md. Importing this registers their games."""

from collections.abc import Sequence
from typing import NamedTuple

import ale_py
import gymnasium as gym
from minatar.gym import register_envs

from benchmarks.results.data import SEEDS

gym.register_envs(ale_py)
register_envs()


class Run(NamedTuple):
    env_id: str
    contender: str
    options: Sequence[str] = ()
    seeds: Sequence[int] = SEEDS

    @property
    def algo(self) -> str:
        return "dqn" if self.contender == "SB3" else "dqnplus"


CLASSIC = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3")
MS_PACMAN, OTHER_GAMES = "ALE/MsPacman-v5", ("ALE/Qbert-v5", "ALE/SpaceInvaders-v5")
# SB3's wrapper skips frames itself. It is spared the zoo's evaluations, so that all its time goes to training.
SB3_ATARI = ("--env-kwargs", "frameskip:1", "--eval-freq", "-1")
NOT_STICKY = ("--env-kwargs", "repeat_action_probability:0")
BARE = ("-conf", "benchmarks/results/bare.yml", "--eval-freq", "-1", "--gym-packages", __name__)
FP32 = ("-params", "precision:'fp32'")
LEFT_OUT = {
    "double targets": "double_q:False",
    "n-step returns": "n_steps:1",
    "dueling": "dueling:False",
    "priorities": "prioritized:False",
    # A copy every 400 steps lags by 200 on average, as the default Polyak update does.
    "Polyak updates": "target_update_interval:400",
}
SWITCHES = {
    "All five": (),
    **{f"No {name}": ("-params", setting) for name, setting in LEFT_OUT.items()},
    "None of them": ("-params", *LEFT_OUT.values()),
}

STUDIES = {
    "atari": [
        Run(MS_PACMAN, "DQNPlus", seeds=[1, 2, 3, 8191]),
        Run(MS_PACMAN, "DQNPlus, not sticky", NOT_STICKY, [1]),
        Run(MS_PACMAN, "DQNPlus, not sticky, longer", (*NOT_STICKY, "-n", "2400000"), [1]),
        # SB3 gets the steps that fill an hour or more, and about 20 minutes.
        Run(MS_PACMAN, "SB3", (*SB3_ATARI, "-n", "470000"), [1]),
        *(Run(game, "DQNPlus", ("-n", "800000"), [1]) for game in OTHER_GAMES),
        *(Run(game, "SB3", (*SB3_ATARI, "-n", "205000"), [1]) for game in OTHER_GAMES),
        Run("MsPacmanMean-v0", "DQNPlus", seeds=[1]),
    ],
    "tuned": [Run(env_id, contender) for env_id in CLASSIC for contender in ("DQNPlus", "SB3")],
    "defaults": [Run(env_id, contender, BARE) for env_id in CLASSIC for contender in ("DQNPlus", "SB3")],
    "pixels": [
        Run("FrozenLakeCrop-v0", "DQNPlus"),
        Run("FrozenLakeCrop-v0", "DQNPlus on two cores", ("-params", "n_threads:2")),
        Run("FrozenLakeCrop-v0", "DQNPlus in fp32", FP32, [1, 2]),
        Run("FrozenLakeCropNoSlip-v0", "DQNPlus"),
        Run("FrozenLakeCrop8x8-v0", "DQNPlus"),
    ],
    "switches": [
        Run(env_id, contender, (*BARE, "-n", steps, *options))
        for env_id, steps in (("LunarLander-v3", "100000"), ("MinAtar/Breakout-v1", "200000"))
        for contender, options in SWITCHES.items()
    ],
}
