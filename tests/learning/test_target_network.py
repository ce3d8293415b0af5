import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_dqnplus import Learner, LearnerConfig
from tests.toys import Counter, small_model


def fill(network, value):
    for tensor in network.state_dict().values():
        tensor.fill_(value)
    return network


def learner_of(online, target, tau):
    policy = small_model(Counter()).policy
    policy.q_net.q_net, policy.q_net_target.q_net = online, target
    return Learner(policy, LearnerConfig(tau=tau))


def values(tensors):
    return {round(value, 5) for tensor in tensors for value in tensor.flatten().tolist()}


def test_every_layer_follows_and_statistics_are_copied_whole():
    online, target = (fill(nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(2, 2)), v) for v in (1, 0))
    for expected in (0.25, 0.4375):
        learner_of(online, target, tau=0.25).update_target(1)
        assert values(target.parameters()) == {expected}
        assert values(target.buffers()) == {1}


@pytest.mark.parametrize("n_envs", [1, 2, 14])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 1 - 0.995**56),
        ({"tau": 0}, 0),
        ({"tau": 0.01}, 1 - 0.99**56),
        ({"target_update_interval": 56}, 1),
        ({"target_update_interval": 57}, 0),
        ({"tau": 0.1, "target_update_interval": 7}, 1 - 0.9**8),
    ],
)
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_the_targets_pace_is_counted_in_environment_steps(arguments, expected, n_envs):
    model = small_model(make_vec_env(Counter, n_envs), learning_starts=100, train_freq=4, **arguments)
    fill(model.q_net, 1), fill(model.q_net_target, 0)
    model.learn(56)
    assert values(model.q_net_target.parameters()) == {round(expected, 5)}


def test_a_hard_copy_is_exact():
    online, target = nn.Linear(8, 8), fill(nn.Linear(8, 8), 1e6)
    learner_of(online, target, tau=1).update_target(1)
    assert th.equal(online.weight, target.weight)
