# Data-efficient Rainbow (van Hasselt et al., 2019): 100,000 steps of an Atari game.
# docs/rainbow.md says where it differs from the paper.

atari:
  env_wrapper:
    - sb3_dqnplus.envs.atari.AtariFrames
  frame_stack: 4
  policy: SmallCnnPolicy
  policy_kwargs: >-
    dict(features_extractor_kwargs=dict(convolutions=[(32, 5, 5, 0), (64, 5, 5, 0)]),
    optimizer_kwargs=dict(eps=1.5e-4))
  auto_scale: false
  layer_norm: false
  n_timesteps: !!float 1e5
  buffer_size: 100000
  learning_starts: 1600
  learning_rate: !!float 1e-4
  train_freq: 1
  batch_size: 32
  target_update_interval: 2000
  reward_clip: 1
  n_steps: 20
  per_alpha: 0.5
  per_beta: 0.4
  head: categorical
  support: [-10, 10]
  noisy: true
  noisy_std: 0.1
