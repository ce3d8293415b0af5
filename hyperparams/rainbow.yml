# Rainbow (Hessel et al., 2018) for Atari games. docs/rainbow.md says where it differs from the paper.

atari:
  env_wrapper:
    - sb3_dqnplus.envs.atari.AtariFrames
  frame_stack: 4
  policy: CnnPolicy
  policy_kwargs: dict(optimizer_kwargs=dict(eps=1.5e-4))
  auto_scale: false
  layer_norm: false
  n_timesteps: !!float 5e7
  buffer_size: 1000000
  learning_starts: 20000
  train_freq: 4
  batch_size: 32
  learning_rate: !!float 6.25e-5
  target_update_interval: 8000
  reward_clip: 1
  n_steps: 3
  per_alpha: 0.5
  per_beta: 0.4
  head: categorical
  support: [-10, 10]
  noisy: true
