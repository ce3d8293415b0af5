"""The standard Atari preprocessing, right for every kind of ALE id, and a way out of stalled games."""

import math
from collections import deque
from typing import Any, override

import gymnasium as gym
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.atari_wrappers import AtariWrapper
from xxhash import xxh3_64_intdigest

from sb3_dqnplus.arguments import NONE, clean, count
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


class BreakStalls(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Acts at random in the agent's place while the screen shows nothing new, or while no reward has come for long.

    An agent that is losing learns to put that off for ever, such as by never serving, or by hiding in a corner.

    :param patience: Steps with no new screen. The default outlasts the pauses that games make after a point.
    :param n_remembered: A screen is new unless it is among this many latest ones.
    :param reward_patience: Steps of an episode with no reward, or None for no limit. The default is over a minute.
    """

    # For a wrapper from a checkpoint of 0.7.1, which has neither.
    _reward_patience, _n_unrewarded = math.inf, 0

    def __init__(
        self, env: gym.Env, patience: int = 40, n_remembered: int = 200, reward_patience: int | None = 1000
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, patience=patience, n_remembered=n_remembered, reward_patience=reward_patience
        )
        super().__init__(env)
        if not (isinstance(env.action_space, Discrete) and isinstance(env.observation_space, Box)):
            raise ValueError(f"BreakStalls needs Discrete actions and Box observations, unlike {env}.")
        if env.has_wrapper_attr("action_masks"):
            raise ValueError(f"BreakStalls would take illegal actions in {env}, which has masks.")
        patience, n_remembered = clean("patience", patience, count(1)), clean("n_remembered", n_remembered, count(1))
        self._reward_patience = clean("reward_patience", reward_patience, count(1) | NONE) or math.inf
        self._actions = range(env.action_space.start, env.action_space.start + env.action_space.n)
        self._patience, self._screens, self._n_repeats = patience, deque[int](maxlen=n_remembered), 0

    @override
    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._screens.clear()
        self._n_repeats = self._n_unrewarded = 0
        return self.env.reset(**kwargs)

    @override
    def step(self, action: Any) -> tuple:
        is_stalled = self._n_repeats >= self._patience or self._n_unrewarded >= self._reward_patience
        result = self.env.step(self.np_random.choice(self._actions) if is_stalled else action)
        self._n_unrewarded = 0 if result[1] else self._n_unrewarded + 1
        screen = xxh3_64_intdigest(result[0].tobytes())
        self._n_repeats = self._n_repeats + 1 if screen in self._screens else 0
        self._screens.append(screen)
        return result
