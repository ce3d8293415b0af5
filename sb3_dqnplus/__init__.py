"""DQN for Stable-Baselines3 with double targets, n-step returns, dueling, prioritized replay and Polyak updates."""

import lazy_loader

from sb3_dqnplus import envs  # noqa: F401  (registers our env ids)

__version__ = "0.8.0"

# The public names are in __init__.pyi. Each loads on first use, as a process that only steps our envs needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
