default:
  n_timesteps: !!float 1e6
  policy: MlpPolicy

FrozenLakeCrop-v0: &lake
  policy: FrozenLakePolicy
  n_timesteps: !!float 1.2e5
  n_envs: 16
  train_freq: 4
  batch_size: 256
  buffer_size: 200000
  learning_starts: 2000
  learning_rate: lin_5e-4
  gamma: 0.99
  n_steps: 1
  prioritized: false
  loss: huber
  tau: 0.005
  exploration_fraction: 0.3
  exploration_final_eps: 0.2

MsPacmanMean-v0:
  policy: MsPacmanPolicy
  n_timesteps: !!float 6e5
  n_envs: 16
  train_freq: 1
  batch_size: 64
  buffer_size: 100000
  learning_starts: 10000
  learning_rate: lin_5e-4
  gamma: 0.99
  double_q: true
  dueling: true
  n_steps: 5
  prioritized: greedy
  greedy_fraction: 0.6
  target_update_interval: 1000
  reward_clip: 1
  exploration_fraction: 0.15
  exploration_final_eps: 0.02
