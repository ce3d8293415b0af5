"""DQN for Stable-Baselines3 with double targets, n-step returns, dueling, prioritized replay and Polyak updates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_dqnplus import envs

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus
    from sb3_dqnplus.replay.buffer import ReplayBufferPlus

__all__ = ["DQNPlus", "ReplayBufferPlus", "envs"]

# Loaded on first use: a process that only steps our envs has no need of torch.
_MODULE_OF = {"DQNPlus": "sb3_dqnplus.dqn_plus", "ReplayBufferPlus": "sb3_dqnplus.replay.buffer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_OF]
