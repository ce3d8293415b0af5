# The `atari` recipe scaled up for a GPU: the usual image, a deep network and ten million steps.
# Unmeasured: these values are reasoned from the CPU recipe, and have not been run to the end.

atari:
  env_wrapper:
    - sb3_dqnplus.envs.atari.AtariFrames
    - sb3_dqnplus.envs.atari.BreakStalls
  frame_stack: 4
  normalize: dict(norm_obs=False)
  policy: ImpalaPolicy
  auto_scale: false
  layer_norm: true
  n_timesteps: !!float 1e7
  n_envs: 32
  train_freq: 1
  batch_size: 256
  buffer_size: 1000000
  learning_starts: 20000
  learning_rate: lin_5e-4
  gamma: 0.99
  n_steps: 5
  head: categorical
  support: [-4, 16]
  prioritized: false
  target_update_interval: 8000
  exploration: epsilon_greedy
  exploration_fraction: 0.02
  exploration_final_eps: 0.01
