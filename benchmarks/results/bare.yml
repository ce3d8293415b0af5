# Constructor defaults, for either algorithm.
default:
  policy: MlpPolicy
  n_timesteps: 100000
