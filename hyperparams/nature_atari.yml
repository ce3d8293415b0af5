# Adapted from the zoo's DQN recipe, with all five additions on. Unmeasured: it has not been run to the end.

atari:
  env_wrapper:
    - sb3_dqnplus.envs.atari.AtariFrames
  frame_stack: 4
  policy: CnnPolicy
  auto_scale: false
  layer_norm: false
  n_timesteps: !!float 1e7
  buffer_size: 1000000
  learning_starts: 20000
  train_freq: 4
  batch_size: 32
  learning_rate: !!float 1e-4
  tau: 0.0005
  n_steps: 3
  prioritized: true
  loss: huber
  reward_clip: 1
  exploration: epsilon_greedy
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
