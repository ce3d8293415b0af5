"""Rebuilds an optimizer that was put in by hand. SB3 saves only its state, which fits no other."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch as th


def layout(policy: Any) -> tuple[str, list[list[str | None]]]:
    """The optimizer's kind, and the names of the weights in each of its groups."""
    names = {weight: name for name, weight in policy.named_parameters()}
    groups = [[names.get(weight) for weight in group["params"]] for group in policy.optimizer.param_groups]
    return type(policy.optimizer).__qualname__, groups


def layout_to_save(policy: Any) -> SimpleNamespace | None:
    """None for the optimizer that the policy builds by itself."""
    optimizer, own_weights = policy.optimizer, list(map(id, policy.q_net.parameters()))
    groups = [list(map(id, group["params"])) for group in optimizer.param_groups]
    if type(optimizer) is policy.optimizer_class and groups == [own_weights]:
        return None
    return SimpleNamespace(kind=type(optimizer), layout=layout(policy), defaults=optimizer.defaults)


def rebuild(policy: Any, saved: SimpleNamespace | None) -> None:
    if saved is None or saved.layout == layout(policy):
        return
    weights, takes = dict(policy.named_parameters()), inspect.signature(saved.kind).parameters
    # A weight from outside the policy was not saved, and only its place is kept.
    groups = [{"params": [weights.get(name, th.zeros(0)) for name in group]} for group in saved.layout[1]]
    policy.optimizer = saved.kind(groups, **{name: value for name, value in saved.defaults.items() if name in takes})
