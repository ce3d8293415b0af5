"""ale-py's threaded vector env as an SB3 VecEnv."""

from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn


class NativeAtariVecEnv(VecEnv):
    """Games that step, shrink and stack their frames in C++ threads. An episode is a whole game with real rewards.

    :param game: A ROM name, such as "ms_pacman".
    :param kwargs: Arguments of `ale_py.AtariVectorEnv`. By default, observations are uint8 (4, 84, 84).
    """

    def __init__(self, game: str, n_envs: int, **kwargs: Any) -> None:
        # ale-py's `episodic_life` restarts the game at the first death, and its clipping would falsify the scores.
        fixed: dict[str, Any] = {"autoreset_mode": "SameStep", "reward_clipping": False, "episodic_life": False}
        if refused := kwargs.keys() & {*fixed, "life_loss_info", "batch_size"}:
            raise ValueError(f"NativeAtariVecEnv does not take {sorted(refused)}. To clip rewards, use `reward_clip`.")
        self.games = AtariVectorEnv(game, n_envs, **fixed, **kwargs)
        self.render_mode = "rgb_array"
        super().__init__(n_envs, self.games.single_observation_space, self.games.single_action_space)

    def reset(self) -> np.ndarray:
        seeds = np.array([-1 if seed is None else seed % 2**31 for seed in self._seeds])  # ALE takes signed 32 bits.
        self._observations, _ = self.games.reset(seed=seeds)
        self._reset_seeds()
        return self._observations

    def step_async(self, actions: np.ndarray) -> None:
        self.games.send(np.asarray(actions, np.int64))

    def step_wait(self) -> VecEnvStepReturn:
        self._observations, rewards, terminated, truncated, info = self.games.recv()
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [
            {"lives": lives, "TimeLimit.truncated": timed_out}
            for lives, timed_out in zip(info["lives"].tolist(), (truncated & ~terminated).tolist(), strict=True)
        ]
        for env in np.flatnonzero(dones):
            infos[env]["terminal_observation"] = info["final_obs"][env]
        return self._observations, rewards.astype(np.float32), dones, infos

    def get_images(self) -> list[np.ndarray]:
        """Each game's newest frame as the agent sees it: the native env does not expose its screens."""
        frames = self._observations[:, -1]
        return list(frames if frames.ndim == 4 else frames[..., None].repeat(3, axis=-1))

    def close(self) -> None:
        self.games.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("Native games are not Python objects, so they have no attributes to set.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("Native games are not Python objects, so they have no methods to call.")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def use_native_atari(envs: VecEnv, **kwargs: Any) -> VecMonitor:
    """Replace plain ALE envs by native ones with the same game, seeds and log: a `vec_env_wrapper` for the zoo."""
    if not isinstance(envs, DummyVecEnv):
        raise ValueError("Native Atari envs have threads of their own: leave `--vec-env` at 'dummy'.")
    first = envs.envs[0]
    spec = first.unwrapped.spec
    if (
        not isinstance(spec, EnvSpec)
        or "game" not in spec.kwargs
        or first.observation_space != first.unwrapped.observation_space
    ):
        raise ValueError(
            f"use_native_atari needs ALE games without preprocessing, not {first}: set `env_wrapper` to null."
        )
    shared = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
    native = NativeAtariVecEnv(
        spec.kwargs["game"],
        envs.num_envs,
        **{name: spec.kwargs[name] for name in shared if name in spec.kwargs} | kwargs,
    )
    native._seeds = envs._seeds
    monitored = VecMonitor(native)
    # Opening the log again would empty it.
    monitored.results_writer = vars(first).pop("results_writer", None)
    vars(first)["results_writer"] = None
    envs.close()
    return monitored
