"""A film of one episode: the game, what the network is given, and what it makes of each action."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_dqnplus.report import style
from sb3_dqnplus.report.preprocessing import as_image
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import split
from sb3_dqnplus.vec_envs import visits
from sb3_dqnplus.vec_envs.masks import carrying_masks

MOST_STEPS, MOST_SECONDS = 5000, 20.0
MOST_FRAMES = 300
MOST_LINES = 18
SIDE, MARGIN, TOP = 260, 14, 34
LAKE_ACTIONS = ["left", "down", "right", "up"]


class Moment(NamedTuple):
    step: int
    score: float
    screen: Image.Image | None
    observation: Any
    q_values: np.ndarray  # NaN where an action is illegal.


def _fitted(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (255 * ((pixels := pixels.astype(float)) - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
    image = Image.fromarray(pixels).convert("RGB")
    scale = SIDE / max(image.size)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)


def _play(model: Any, envs: VecEnv) -> tuple[list[Moment], bool]:
    """Play greedily, and say whether the episode ended. A long one keeps every second step, then every fourth..."""
    moments: list[Moment] = []
    observations, score, stride, state, dones = envs.reset(), 0.0, 1, None, None
    deadline = time.monotonic() + MOST_SECONDS
    for step in tqdm(range(MOST_STEPS), "Playing an episode", leave=False, disable=None, total=math.inf):
        if step % stride == 0:
            q_values = model.q_values(observations, state, dones)[0]
            masks = getattr(observations, "action_masks", model._masks_in(observations))
            screen = envs.get_images()[0] if envs.render_mode == "rgb_array" else None
            parts = {key: np.array(part[0]) for key, part in split(observations).items()}
            if masks is not None:
                q_values = np.where(model.actor.codec.to_choice_masks(masks)[0], q_values, np.nan)
            moments.append(Moment(step, score, None if screen is None else _fitted(screen), parts, q_values))
        if len(moments) > MOST_FRAMES:
            moments, stride = moments[::2], 2 * stride
        actions, state = model.predict(observations, state, dones, deterministic=True)
        observations, rewards, dones, infos = envs.step(actions)
        score += float(rewards[0])
        # Atari's wrappers also end an episode at each lost life.
        if dones[0] and ("episode" in infos[0] or not infos[0].get("lives")):
            return moments, True
        if time.monotonic() > deadline:
            break
    return moments, False


def _choice_names(envs: VecEnv, codec: ActionCodec) -> list[str]:
    if codec.n_branches > 1:
        parts = enumerate(zip(codec.starts, codec.parts.sizes, strict=True))
        return [f"part {part}: {value}" for part, (start, size) in parts for value in range(start, start + size)]
    own = visits.visit(envs, 0, _own_action_names) if visits.can_visit(envs) and not codec.shape else None
    if own and len(own) >= codec.n_choices:
        return own[: codec.n_choices]
    return [" ".join(map(str, np.ravel(action))) for action in codec.to_actions(np.arange(codec.n_choices))]


def _own_action_names(env: Any) -> list[str] | None:
    if env.has_wrapper_attr("get_action_meanings"):
        return [name.lower() for name in env.get_wrapper_attr("get_action_meanings")()]
    if isinstance(named := getattr(getattr(env.unwrapped, "action_type", None), "actions", None), dict):  # highway-env
        return [str(name).lower() for name in named.values()]
    return LAKE_ACTIONS if type(env.unwrapped).__name__.startswith("FrozenLake") else None


def _numbers(parts: dict[Any, np.ndarray]) -> Iterator[str]:
    for key, part in parts.items():
        for place, value in enumerate(part.ravel()[:MOST_LINES]):
            yield f"{'' if key is None else key}[{place}] = {value:.3g}"


class _Painter:
    def __init__(self, moments: list[Moment], names: list[str], codec: ActionCodec) -> None:
        self._names, self._codec, self._font = names, codec, ImageFont.load_default(14)
        self._has_screen = moments[0].screen is not None
        q_values = np.array([moment.q_values for moment in moments])
        # Actions differ by far less than states do, so each bar is measured from the best action's value.
        self._widest_gap = np.quantile(np.nanmax(q_values, axis=1) - np.nanmin(q_values, axis=1), 0.9) or 1.0

    def paint(self, moment: Moment) -> Image.Image:
        lefts = [MARGIN + panel * (SIDE + MARGIN) for panel in range(3 + self._has_screen)]
        frame = Image.new("RGB", (lefts[-1], TOP + SIDE + 30), "white")
        draw = ImageDraw.Draw(frame)
        draw.font, draw.fontmode = self._font, "L"
        titles = ["The game", "What the network sees", "Q-values (bars: relative to the best)"][not self._has_screen :]
        for left, title in zip(lefts, titles, strict=False):
            draw.text((left, 10), title, "black")
        if moment.screen is not None:
            frame.paste(moment.screen, (MARGIN, TOP))
        images = [part for part in moment.observation.values() if part.ndim in (2, 3) and part.size > MOST_LINES]
        if images:
            frame.paste(ImageOps.expand(_fitted(as_image(images[0])), 1, "gray"), (lefts[-3] - 1, TOP - 1))
        else:
            draw.text((lefts[-3], TOP), "\n".join([*_numbers(moment.observation)][:14]), "black")
        self._paint_bars(draw, moment.q_values, lefts[-2])
        draw.text((MARGIN, TOP + SIDE + 6), f"Step {moment.step}    Score {moment.score:g}", "black")
        return frame

    def _paint_bars(self, draw: ImageDraw.ImageDraw, q_values: np.ndarray, left: int) -> None:
        chosen = self._codec.best(np.nan_to_num(q_values, nan=-np.inf)[None])[0]
        best = chosen.repeat(self._codec.branches.sizes)  # For each choice, the best in its branch.
        shown = np.sort(np.argsort(q_values[best] - q_values, stable=True)[:MOST_LINES])
        pitch, start, longest = min(SIDE / len(shown), 36), left + 96, SIDE - 96 - 56
        for line, action in enumerate(shown):
            middle = TOP + (line + 0.5) * pitch
            draw.text((left, middle), self._names[action], "black", anchor="lm")
            if np.isnan(value := q_values[action]):
                draw.text((start, middle), "illegal", "gray", anchor="lm")
                continue
            length = longest * max(1 - (q_values[best[action]] - value) / (1.1 * self._widest_gap), 0.03)
            box = (start, middle - 0.35 * pitch, start + length, middle + 0.35 * pitch)
            draw.rectangle(box, style.ORANGE if action == best[action] else style.BLUE)
            draw.text((left + SIDE, middle), f"{value:#.4g}", "black", anchor="rm")


class Film:
    """One greedy episode of `env`, which shows its game if it was made with `render_mode="rgb_array"`."""

    def __init__(self, model: Any, env: Any) -> None:
        envs = carrying_masks(model._wrap_env(env), model.use_masking)
        moments, self.is_whole = _play(model, envs)
        painter = _Painter(moments, _choice_names(envs, model.actor.codec), model.actor.codec)
        self._frames = [painter.paint(moment) for moment in tqdm(moments, "Drawing it", leave=False, disable=None)]
        self._milliseconds = 250 if len(moments) < 80 else 80

    def save_gif(self, path: str | os.PathLike) -> None:
        # With one palette, a frame need store only the pixels that changed.
        samples = np.vstack([np.asarray(frame) for frame in self._frames[:: max(len(self._frames) // 12, 1)]])
        palette = Image.fromarray(samples).quantize(128, Image.Quantize.MAXCOVERAGE)
        # Keeps the page white.
        palette.putpalette([255 if level > 244 else level for level in palette.getpalette() or ()])
        first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in self._frames)
        first.save(path, "GIF", save_all=True, append_images=rest, duration=self._milliseconds, loop=0)

    def save_mp4(self, path: str | os.PathLike) -> None:
        options = {
            "fps": 1000 / self._milliseconds,
            "macro_block_size": 2,
            "output_params": ["-movflags", "+faststart"],
        }
        with closing(imageio_ffmpeg.write_frames(os.path.abspath(path), self._frames[0].size, **options)) as writer:
            writer.send(None)
            for frame in self._frames:
                writer.send(frame.tobytes())


def episode_gif(model: Any, env: Any, path: str | os.PathLike) -> None:
    Film(model, env).save_gif(path)
