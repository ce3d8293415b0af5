"""Ms. Pac-Man as one small gray image, built from wrappers that each do one step."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_dqnplus.arguments import clean, count
from sb3_dqnplus.envs.opencv import cv2

gym.register_envs(ale_py)

MS_PACMAN_RGB = (210, 164, 74)
WHITE = (255, 255, 255)
NOOP = 0


class FirstActions(gym.Wrapper, RecordConstructorArgs):
    """Offer only the first `n_actions` actions. Ms. Pac-Man's first five are NOOP, UP, RIGHT, LEFT and DOWN."""

    def __init__(self, env: gym.Env, n_actions: int = 5) -> None:
        RecordConstructorArgs.__init__(self, n_actions=n_actions)
        super().__init__(env)
        self.action_space = gym.spaces.Discrete(clean("n_actions", n_actions, count(1)))


class SkipOpening(gym.Wrapper, RecordConstructorArgs):
    """Wait out the first `n_frames` emulator frames of each game, during which the joystick does nothing.

    Counting frames, not steps, keeps a random frame skip from running on into play and dropping its points.
    """

    def __init__(self, env: gym.Env, n_frames: int = 264) -> None:
        RecordConstructorArgs.__init__(self, n_frames=n_frames)
        super().__init__(env)
        self.n_frames = clean("n_frames", n_frames, count(0))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        while info["episode_frame_number"] < self.n_frames:
            observation, _, terminated, truncated, info = self.env.step(NOOP)
            if terminated or truncated:
                raise ValueError(f"The game ended within the {self.n_frames} opening frames: lower `n_frames`.")
        return observation, info


class Recolor(gym.ObservationWrapper, RecordConstructorArgs):
    """Paint every pixel of the RGB colour `original` in `color`. Apply it before `Dilate`, which mixes colours."""

    def __init__(self, env: gym.Env, color: Sequence[int] = WHITE, original: Sequence[int] = MS_PACMAN_RGB) -> None:
        RecordConstructorArgs.__init__(self, color=color, original=original)
        super().__init__(env)
        for name, rgb in (("color", color), ("original", original)):
            if np.shape(rgb) != (3,) or not all(level in range(256) for level in rgb):
                raise ValueError(f"`{name}` must be three whole numbers from 0 to 255, not {rgb!r}.")
        self._original = np.array(original, np.uint8)
        self._paint = np.full(env.observation_space.shape or (), color, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        where = cv2.inRange(observation, self._original, self._original)
        return cv2.copyTo(self._paint, where, observation.copy())


class Dilate(gym.ObservationWrapper, RecordConstructorArgs):
    """Thicken bright shapes with a 3x3 kernel, `iterations` times, so that pellets survive downsampling."""

    def __init__(self, env: gym.Env, iterations: int = 2) -> None:
        RecordConstructorArgs.__init__(self, iterations=iterations)
        super().__init__(env)
        self.iterations = clean("iterations", iterations, count(0))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return cv2.dilate(observation, np.ones((3, 3), np.uint8), iterations=self.iterations)


class GrayMaze(gym.ObservationWrapper, RecordConstructorArgs):
    """Cut off the score below the maze, and halve the rest to a gray image of shape (1, 88, 80)."""

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (1, 88, 80), np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        gray = cv2.cvtColor(observation[:176], cv2.COLOR_RGB2GRAY)
        return cv2.resize(gray, (80, 88), interpolation=cv2.INTER_AREA)[None]


class MeanOfFrames(gym.ObservationWrapper, RecordConstructorArgs):
    """Observe the rounded mean of the last `n_frames` frames of this game: motion leaves a trail."""

    def __init__(self, env: gym.Env, n_frames: int = 4) -> None:
        RecordConstructorArgs.__init__(self, n_frames=n_frames)
        super().__init__(env)
        self._frames: deque[np.ndarray] = deque(maxlen=clean("n_frames", n_frames, count(1)))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        self._frames.clear()
        return super().reset(seed=seed, options=options)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self._frames.append(observation.astype(np.float32))
        return np.asarray(np.rint(sum(self._frames) / len(self._frames)), np.uint8)


def make_ms_pacman(
    dilation: int = 2,
    color: Sequence[int] = WHITE,
    n_frames: int = 4,
    render_mode: str | None = None,
    **ale_kwargs: Any,
) -> gym.Env:
    """Build `MsPacmanMean-v0`. Rewards are the game's own, and an episode is a whole game.

    :param dilation: How many times to dilate each frame.
    :param color: Ms. Pac-Man's new RGB colour.
    :param n_frames: How many frames to average.
    :param ale_kwargs: Further arguments for `MsPacman-v4`.
    """
    game = gym.make("MsPacman-v4", render_mode=render_mode, **ale_kwargs).unwrapped
    game = SkipOpening(FirstActions(game))
    return MeanOfFrames(GrayMaze(Dilate(Recolor(game, color), dilation)), n_frames)
