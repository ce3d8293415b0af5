"""Frozen Lake seen through a gray image of the agent's surroundings."""

import os
from functools import lru_cache
from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

from sb3_dqnplus.arguments import clean, count

LUMA = np.array([0.299, 0.587, 0.114])
WHITE = 255


@lru_cache(maxsize=16)
def _view_cache(*appearance: Any) -> dict[tuple[int, int | None], np.ndarray]:
    """One cache for all the lakes that look alike, so that many envs draw no more than one does."""
    return {}


class CropAroundAgent(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Observe the agent's cell and its surroundings as a uint8 image of shape (1, height, width).

    :param env: A Frozen Lake with any map, made with `render_mode="rgb_array"`.
    :param padding: Pixels to show on each side of the cell. Beyond the shore they are white.
    """

    def __init__(self, env: gym.Env, padding: int = 20) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, padding=padding)
        super().__init__(env)
        if not isinstance(env.unwrapped, FrozenLakeEnv) or env.render_mode != "rgb_array":
            raise ValueError(
                f"CropAroundAgent needs a Frozen Lake made with render_mode='rgb_array', "
                f"not {env.unwrapped} with render_mode={env.render_mode!r}."
            )
        self.lake = cast(Any, env.unwrapped)
        self.padding = clean("padding", padding, count(0))
        width, height = (side + 2 * self.padding for side in self.lake.cell_size)
        self._shape = (1, height, width)
        self.observation_space = gym.spaces.Box(0, 255, self._shape, np.uint8)
        self._appearance = type(self.lake).__name__, self.lake.desc.tobytes(), self.lake.ncol, self.padding

        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # Else a window makes the process ignore SIGTERM.
        import pygame

        # A lake that already has a canvas never starts SDL's display.
        self.lake.window_surface = pygame.Surface(self.lake.window_size)

    def view(self, cell: int, last_action: int | None = None) -> np.ndarray:
        """What the agent sees on `cell`. In some gymnasium versions its sprite faces `last_action`."""
        views = _view_cache(*self._appearance)
        if (cell, last_action) not in views:
            views[cell, last_action] = self._draw(cell, last_action)
        return views[cell, last_action].copy()

    def _draw(self, cell: int, last_action: int | None) -> np.ndarray:
        lake = self.lake
        actual = getattr(lake, "s", None), getattr(lake, "lastaction", None)
        lake.s, lake.lastaction = cell, last_action
        image = lake.render()
        lake.s, lake.lastaction = actual

        padded = np.pad(image, [(self.padding,) * 2, (self.padding,) * 2, (0, 0)], constant_values=WHITE)
        row, column = divmod(cell, lake.ncol)
        left, top = column * lake.cell_size[0], row * lake.cell_size[1]
        _, height, width = self._shape
        return (padded[None, top : top + height, left : left + width] @ LUMA).round().astype(np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        _, info = self.env.reset(seed=seed, options=options)
        return self.view(int(self.lake.s)), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        action = int(action)  # The lake looks actions up in a dict, and `predict` returns an unhashable 0-d array.
        _, reward, terminated, truncated, info = self.env.step(action)
        cell = int(self.lake.s)
        info["is_success"] = bool(self.lake.desc.flat[cell] == b"G")
        return self.view(cell, action), reward, terminated, truncated, info


class FrozenLakeCropEnv(gym.Env):
    """A cropped lake as an env of its own, so that it works in any render mode while its lake draws off screen.

    :param padding: As for `CropAroundAgent`.
    :param lake_kwargs: Arguments of gymnasium's Frozen Lake, such as `desc`, `map_name` and `is_slippery`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, padding: int = 20, render_mode: str | None = None, **lake_kwargs: Any) -> None:
        self.render_mode = render_mode
        self.crop = CropAroundAgent(FrozenLakeEnv(render_mode="rgb_array", **lake_kwargs), padding)
        self.lake, self.view = self.crop.lake, self.crop.view
        self.observation_space, self.action_space = self.crop.observation_space, self.crop.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.lake.np_random = self.np_random
        return self.crop.reset(options=options)

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        return self.crop.step(action)

    def render(self) -> Any:
        return self.lake.render() if self.render_mode else None
