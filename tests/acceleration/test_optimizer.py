import copy

import pytest
import torch as th
from torch.optim.optimizer import register_optimizer_step_post_hook

from sb3_dqnplus import AccelerationConfig
from sb3_dqnplus.acceleration.optimizer import OptimizerStep
from tests.toys import Counter, small_model


@pytest.mark.parametrize("options", [{}, {"betas": (0.5, 0.9), "eps": 0.1}, {"weight_decay": 0.1}, {"amsgrad": True}])
def test_is_bit_for_bit_the_optimizers_own_step(options):
    def train(step):
        th.manual_seed(0)
        network = th.nn.Linear(3, 2)
        optimizer = th.optim.Adam(network.parameters(), fused=True, **options)
        for number in range(12):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            network.bias.requires_grad_(number != 8)
            optimizer.zero_grad()
            network(th.randn(4, 3)).square().sum().backward()
            step(optimizer)
            if number == 2:
                earlier = copy.deepcopy(optimizer.state_dict())
            if number == 10:
                optimizer.state[network.weight]["exp_avg"] = th.zeros(2, 3)
            if number == 5:
                optimizer.load_state_dict(earlier)
        return network.state_dict(), optimizer.state_dict()["state"]

    th.testing.assert_close(
        train(OptimizerStep(AccelerationConfig())), train(lambda optimizer: optimizer.step()), rtol=0, atol=0
    )


def test_a_weight_whose_layout_changes_keeps_its_own_moments():
    def train(change_layout):
        th.manual_seed(0)
        network = th.nn.Conv2d(3, 2, 2)
        optimizer = th.optim.Adam(network.parameters(), 0.1, fused=True)
        for number in range(4):
            if number == 2 and change_layout:
                network.to(memory_format=th.channels_last)
            optimizer.zero_grad()
            network(th.randn(4, 3, 2, 2)).square().sum().backward()
            OptimizerStep(AccelerationConfig())(optimizer)
        return network.weight

    th.testing.assert_close(train(True), train(False))


@pytest.mark.parametrize(
    ("arguments", "n_fused"),
    [
        ({}, 6),
        ({"accelerate": False}, 0),
        ({"policy_kwargs": {"optimizer_kwargs": {"foreach": True}}}, 0),
        ({"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}, 0),
    ],
)
def test_adam_is_fused_unless_the_user_chose_otherwise(arguments, n_fused, monkeypatch):
    calls, kernel = [], th._fused_adam_
    monkeypatch.setattr(th, "_fused_adam_", lambda *args, **kwargs: calls.append(kernel(*args, **kwargs)))
    model = small_model(Counter(), **arguments).learn(40)
    assert len(calls) == n_fused
    assert model.policy.optimizer.param_groups[0].get("fused") is None


def test_a_global_hook_runs_at_every_step():
    model, calls = small_model(Counter()).learn(40), []
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        model.train(5, 8)
    assert len(calls) == 5
