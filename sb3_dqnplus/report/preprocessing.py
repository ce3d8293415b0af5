"""One moment of a game after each wrapper that changes its image."""

from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from sb3_dqnplus.report import style

N_STEPS = 60


def as_image(observation: np.ndarray) -> np.ndarray:
    """(height, width) or (height, width, 3), with stacked frames side by side in rows of two."""
    if observation.ndim == 2 or observation.shape[-1] == 3:
        return observation
    frames = observation if observation.shape[0] <= observation.shape[-1] else np.moveaxis(observation, -1, 0)
    if len(frames) == 3 and frames is observation:
        return np.moveaxis(frames, 0, -1)
    n_columns = int(np.ceil(len(frames) ** 0.5))
    frames = np.pad(frames, [(0, -len(frames) % n_columns), (0, 0), (0, 0)])
    return np.vstack([np.hstack(row) for row in frames.reshape(-1, n_columns, *frames.shape[1:])])


def preprocessing_steps(env: gym.Env) -> Figure:
    """Play a few random steps of `env`, and show the last observation of each of its layers, innermost first."""
    layers: list[Any] = [env]
    while isinstance(layers[0], gym.Wrapper):
        layers.insert(0, layers[0].env)
    latest: dict[int, np.ndarray] = {}

    def listen(place: int, step: Any) -> Any:
        def listening_step(action: Any) -> Any:
            result = step(action)
            latest[place] = np.array(result[0])
            return result

        return listening_step

    own_steps = [vars(layer).get("step") for layer in layers]
    env.reset(seed=0)
    for place, layer in enumerate(layers):
        layer.step = listen(place, layer.step)
    try:
        for action in np.random.default_rng(0).integers(env.action_space.n, size=N_STEPS // 6).repeat(6):  # type: ignore[attr-defined]
            if any(env.step(action)[2:4]):
                break
    finally:
        for layer, own_step in zip(layers, own_steps, strict=True):
            del layer.step
            vars(layer).update({"step": own_step} if own_step else {})

    shown = [
        place
        for place, layer in enumerate(layers)
        if place == 0 or isinstance(layer, gym.ObservationWrapper) or latest[place].shape != latest[place - 1].shape
    ]
    figure, panels = style.new_figure(1, len(shown), 0.7 + min(11.5 / len(shown), 4))
    for axes, place in zip(panels, shown, strict=True):
        image = as_image(latest[place])
        axes.imshow(image, "gray", vmin=0, vmax=255, interpolation="nearest")
        axes.set_title(type(layers[place]).__name__ if place else "The game", fontsize="medium")
        axes.set(anchor="N", xticks=[], yticks=[], xlabel=f"{image.shape[0]} x {image.shape[1]} pixels")
    return figure
