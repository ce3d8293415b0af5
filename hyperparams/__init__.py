"""The rl-zoo3 recipes, installed as `sb3_dqnplus.hyperparams`."""
