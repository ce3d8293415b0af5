"""Tells whether a user has put code around a module."""

from torch import nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def hooks_of(module: nn.Module) -> list[dict]:
    return [getattr(module, name) for name in HOOKS]  # `torch.compile` cannot follow an `attrgetter`.


def is_untouched(module: nn.Module) -> bool:
    """Whether a call runs the code of the module's class and nothing else."""
    kind = type(module)
    overrides = (name for name, value in vars(module).items() if callable(value) and hasattr(kind, name))
    return not (any(hooks_of(module)) or any(GLOBAL_HOOKS) or any(overrides))
