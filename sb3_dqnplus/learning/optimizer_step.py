"""Steps an optimizer, without the bookkeeping that costs a small network five times its Adam kernel."""

from typing import Any

import torch as th


class OptimizerStep:
    """Calls `optimizer.step()`, or for plain fused Adam the very kernel that it would call, on the same state."""

    def __init__(self) -> None:
        self._state: Any = None

    def __call__(self, optimizer: th.optim.Optimizer) -> None:
        group = optimizer.param_groups[0]
        gradients = [weight.grad for weight in group["params"]]
        # `load_state_dict` replaces the whole state.
        if optimizer.state is not self._state or not self._is_plain_adam(optimizer, gradients):
            optimizer.step()
            if self._is_plain_adam(optimizer, gradients):
                self._adopt(optimizer)
            return
        means, variances, steps = self._columns
        self._all_steps.add_(self._one)
        with th.no_grad():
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

    def _adopt(self, optimizer: th.optim.Optimizer) -> None:
        self._state = optimizer.state
        states = [optimizer.state[weight] for weight in optimizer.param_groups[0]["params"]]
        # The step counts become views of one tensor, so that one addition advances them all.
        self._all_steps = th.stack([state["step"] for state in states])
        self._one = th.ones_like(self._all_steps)
        for state, step in zip(states, self._all_steps, strict=True):
            state["step"] = step
        self._columns = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]

    @staticmethod
    def _is_plain_adam(optimizer: th.optim.Optimizer, gradients: list) -> bool:
        group = optimizer.param_groups[0]
        return (
            type(optimizer) is th.optim.Adam
            and len(optimizer.param_groups) == 1
            and group["fused"]
            and not (group["weight_decay"] or group["amsgrad"] or group["maximize"])
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and len(optimizer.state) == len(gradients)
            and all(gradient is not None for gradient in gradients)
        )
