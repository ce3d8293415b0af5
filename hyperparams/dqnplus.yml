# rl-zoo3 recipes for `--algo dqnplus`. Arguments that an entry leaves out take DQNPlus's defaults.

default:
  n_timesteps: !!float 1e6

# For a CPU: a small image, a small network, and large batches from many envs.
atari: &atari
  env_wrapper:
    - sb3_dqnplus.envs.atari.AtariFrames:
        screen_size: 46
    - sb3_dqnplus.envs.atari.BreakStalls
  frame_stack: 4
  # Clipped rewards would make a ghost worth no more than a pellet.
  normalize: dict(norm_obs=False)
  policy: StripCnnPolicy
  auto_scale: false
  layer_norm: true
  # On two cores, 20 minutes with bf16 and up to twice that without.
  n_timesteps: !!float 1e6
  # The games run on a second core. For a run that repeats bit for bit, pass `-params n_actors:0`.
  n_actors: 1
  n_envs: 32
  # The actor takes about as long for these 64 steps as the learner does for one update.
  train_freq: 2
  batch_size: 128
  buffer_size: 500000
  learning_starts: 10000
  learning_rate: lin_2e-3
  gamma: 0.99
  n_steps: 8
  head: categorical
  support: [-4, 16]
  double_q: false
  prioritized: false
  target_update_interval: 2000
  exploration: epsilon_greedy
  exploration_fraction: 0.04
  exploration_final_eps: 0.01

# Tuned on this game alone. On NameThisGame it stays near random play.
ALE/MsPacman-v5:
  <<: *atari
  policy: SmallCnnPolicy
  policy_kwargs: dict(features_extractor_kwargs=dict(convolutions=[(16, 4, 2, 0), (32, 4, 2, 0)]))
  n_timesteps: !!float 1.8e6
  gamma: 0.98
  n_steps: 10
  target_update_interval: 4000

# The lake has few distinct images and each is computed once, so many envs and large batches cost little.
FrozenLakeCrop-v0: &lake
  policy: FrozenLakePolicy
  auto_scale: false
  layer_norm: false
  monitor_kwargs: dict(info_keywords=("is_success",))
  n_timesteps: !!float 8e4
  # More would be faster, but each env holds a log file open, and with `--vec-env subproc` is a process.
  n_envs: 32
  train_freq: 4
  batch_size: 512
  learning_starts: 2000
  learning_rate: lin_5e-4
  loss: huber
  tau: 0.006
  # The best actions lead by about 0.01, so the values must be unbiased: no exploratory rewards, no skewed draws.
  n_steps: 1
  prioritized: false
  exploration: epsilon_greedy
  exploration_fraction: 0.3
  exploration_final_eps: 0.2

FrozenLakeCropNoSlip-v0:
  <<: *lake
  n_timesteps: !!float 5e4
  gamma: 0.9

FrozenLakeCrop8x8-v0:
  <<: *lake
  n_timesteps: !!float 4e5
  train_freq: 8
  tau: 0.003
  # The image is 232x232, and 512 features would take 20 million weights.
  policy_kwargs: dict(features_extractor_kwargs=dict(features_dim=128))
  exploration_fraction: 0.6
  exploration_final_eps: 0.1

MsPacmanMean-v0:
  policy: MsPacmanPolicy
  auto_scale: false
  layer_norm: false
  n_timesteps: !!float 6e5
  n_envs: 16
  train_freq: 1
  batch_size: 32
  buffer_size: 100000
  learning_starts: 10000
  learning_rate: lin_5e-4
  # Clipped rewards and a short horizon are what a run this brief can learn.
  gamma: 0.96
  loss: mse
  double_q: true
  dueling: true
  n_steps: 5
  prioritized: greedy
  greedy_fraction: 0.6
  target_update_interval: 1000
  reward_clip: 1
  exploration: epsilon_greedy
  exploration_fraction: 0.15
  exploration_final_eps: 0.02

# The defaults solve these, and sooner than the million steps of `default`.
Acrobot-v1: &classic
  n_timesteps: !!float 1e5
CartPole-v1: *classic
MountainCar-v0: *classic
LunarLander-v3: *classic
