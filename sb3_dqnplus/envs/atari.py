"""The standard Atari preprocessing, right for every kind of ALE id."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_dqnplus.envs import opencv  # noqa: F401  (explains a failure to load, which SB3 reports as "not installed")


class AtariFrames(AtariWrapper):
    """SB3's `AtariWrapper`, except that frames are skipped once and rewards are left to `reward_clip`.

    :param env: An ALE game. Its own frame skip is turned off: the wrapper skips, and pools the last two frames.
    :param kwargs: Arguments of `AtariWrapper`. `frame_skip` defaults to the game's own fixed skip, or else 4.
    """

    def __init__(self, env: gym.Env, **kwargs: Any) -> None:
        game: Any = env.unwrapped
        if not hasattr(game, "ale"):
            raise ValueError(f"AtariFrames needs an ALE game, not {game}.")
        own_skip, game._frameskip = game._frameskip, 1
        frame_skip = own_skip if isinstance(own_skip, int) and own_skip > 1 else 4
        stickiness = game.ale.getFloat("repeat_action_probability")
        if stickiness and not kwargs.get("action_repeat_probability"):
            # The same sticky actions, but in a wrapper: the emulator's saved state omits the action that it repeats.
            kwargs["action_repeat_probability"] = stickiness
            game.ale.setFloat("repeat_action_probability", 0.0)
            game.load_game()
        super().__init__(env, **{"frame_skip": frame_skip, "clip_reward": False, **kwargs})
