"""Registers our env ids with gymnasium. The wrappers are in `frozen_lake`, `ms_pacman` and `atari`."""

import gymnasium as gym

_LAKE = "sb3_dqnplus.envs.frozen_lake:FrozenLakeCropEnv"

gym.register("FrozenLakeCrop-v0", _LAKE, max_episode_steps=100)
gym.register("FrozenLakeCropNoSlip-v0", _LAKE, max_episode_steps=100, kwargs={"is_slippery": False})
gym.register("FrozenLakeCrop8x8-v0", _LAKE, max_episode_steps=200, kwargs={"map_name": "8x8", "padding": 84})
gym.register("MsPacmanMean-v0", "sb3_dqnplus.envs.ms_pacman:make_ms_pacman")
