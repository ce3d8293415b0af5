"""Steps Adam by its fused kernel, and without the bookkeeping that costs a small network five times that kernel."""

from itertools import chain
from types import NoneType
from typing import Any

import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_dqnplus.config import AccelerationConfig


def _identities(optimizer: th.optim.Optimizer) -> list[int]:
    return [*map(id, chain.from_iterable(map(dict.values, optimizer.state.values())))]


def _match_layouts(optimizer: th.optim.Optimizer) -> None:
    """Fused kernels pair a weight with its moments by memory order, and do not check that the orders agree."""
    for weight, state in optimizer.state.items():
        for name in state.keys() & {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}:
            if state[name].shape == weight.shape and state[name].stride() != weight.stride():
                state[name] = th.empty_like(weight).copy_(state[name])


def _may_fuse(group: dict) -> bool:
    """Whether the user has left the implementation to torch."""
    return group["fused"] is None and group["foreach"] is None and not group["differentiable"]


class OptimizerStep:
    """Calls `optimizer.step()`, or for plain Adam the very kernel that a fused one would call, on the same state."""

    _all_steps: Any

    def __init__(self, config: AccelerationConfig) -> None:
        self._fuses, self._calls_kernel = config.uses("fused_adam"), config.uses("adam_kernel")
        self._adopted: list[int] | None = None

    def __call__(self, optimizer: th.optim.Optimizer) -> None:
        group = optimizer.param_groups[0]
        gradients = [weight.grad for weight in group["params"]]
        if _identities(optimizer) != self._adopted or not self._is_plain_adam(optimizer, gradients):
            self._step_in_public(optimizer)
            if self._is_plain_adam(optimizer, gradients):
                self._adopt(optimizer)
            return
        means, variances, steps = self._columns
        self._all_steps += self._ones
        with th._C._AutoDispatchBelowAutograd():  # A cheaper `no_grad`.
            th._fused_adam_(
                group["params"],
                gradients,
                means,
                variances,
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=0,
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )

    def _step_in_public(self, optimizer: th.optim.Optimizer) -> None:
        """Fused for this step alone, so that the optimizer stays as the user built it."""
        is_adam = self._fuses and type(optimizer) in (th.optim.Adam, th.optim.AdamW)
        groups = list(filter(_may_fuse, optimizer.param_groups)) if is_adam else []
        _match_layouts(optimizer)
        for group in groups:
            group["fused"] = True
            for weight in filter(optimizer.state.get, group["params"]):  # Unfused Adam counts its steps on the CPU.
                optimizer.state[weight]["step"] = optimizer.state[weight]["step"].to(weight.device)
        try:
            optimizer.step()
        finally:
            for group in groups:
                group["fused"] = None

    def _adopt(self, optimizer: th.optim.Optimizer) -> None:
        states = [optimizer.state[weight] for weight in optimizer.param_groups[0]["params"]]
        # The step counts become views of one tensor, so that one addition advances them all.
        steps = th.stack([state["step"] for state in states])
        self._all_steps, self._ones = (each.numpy() if each.is_cpu else each for each in (steps, th.ones_like(steps)))
        for state, step in zip(states, steps, strict=True):
            state["step"] = step
        self._columns = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]
        self._adopted = _identities(optimizer)

    def _is_plain_adam(self, optimizer: th.optim.Optimizer, gradients: list) -> bool:
        group = optimizer.param_groups[0]
        return (
            self._calls_kernel
            and type(optimizer) is th.optim.Adam
            and len(optimizer.param_groups) == 1
            and (group["fused"] or (self._fuses and _may_fuse(group)))
            and "step" not in vars(optimizer)  # A scheduler wraps it.
            and not (group["weight_decay"] or group["amsgrad"] or group["maximize"])
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
            and len(optimizer.state) == len(gradients)
            and NoneType not in map(type, gradients)
        )
