import numpy as np
import pytest
import torch as th

from tests.learning.test_learner import batch_of, constant_model
from tests.toys import HEADS, VECTOR, Noise, small_model


def masked(batch, masks, next_masks):
    return batch._replace(masks=th.tensor(masks, dtype=th.bool), next_masks=th.tensor(next_masks, dtype=th.bool))


def target_of(model, batch):
    means = model.learner.step(batch).metrics
    return means["mean_q"] + means["td_error"]


@pytest.mark.parametrize("double_q", [False, True])
def test_an_illegal_action_is_not_bootstrapped(double_q):
    model = constant_model([-5, -9, -20], [100, 2, 1], double_q=double_q)
    assert target_of(model, masked(batch_of([1], [0], [1]), [[1, 1, 1]], [[0, 1, 1]])) == 2


@pytest.mark.parametrize("munchausen", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_a_final_state_needs_no_legal_action(head, munchausen):
    model = small_model(Noise(VECTOR), head=head, munchausen=munchausen)
    batch = masked(batch_of([7], [1], [1]), [[1, 0, 0]], [[0, 0, 0]])
    assert target_of(model, batch) == pytest.approx(7, abs=1e-4)


@pytest.mark.parametrize("clip", [-1, -0.1])
@pytest.mark.parametrize("double_q", [False, True])
def test_munchausen_by_hand(double_q, clip):
    online, target = np.array([-4, -3.5, -6]), np.array([0.2, 0.4, -1])
    constants = {"munchausen_alpha": 0.8, "munchausen_temperature": 0.5, "munchausen_clip": clip}
    model = constant_model(online.tolist(), target.tolist(), munchausen=True, double_q=double_q, **constants)
    policy = np.exp((online if double_q else target) / 0.5)
    policy /= policy.sum()
    expected = 1 + 0.8 * max(0.5 * np.log(policy[0]), clip) + 0.5 * policy @ (target - 0.5 * np.log(policy))
    assert target_of(model, batch_of([1], [0], [1])) == pytest.approx(expected, abs=1e-5)


def gradients(model, batch):
    model.max_grad_norm = 1e9
    model.set_random_seed(0)
    result = model.learner.step(batch)
    return result.priorities.tolist(), [weight.grad.clone() for weight in model.q_net.parameters()]


@pytest.mark.parametrize("munchausen", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_a_sample_of_zero_weight_gives_no_gradient_but_has_a_priority(head, munchausen):
    model = small_model(Noise(VECTOR), head=head, munchausen=munchausen, auto_scale=False, learning_rate=0)
    (low, first), (high, second) = (gradients(model, batch_of([1, reward], [0, 1], [1, 0])) for reward in (3, 60))
    th.testing.assert_close(first, second, rtol=0, atol=0)
    assert any(gradient.any() for gradient in first)
    assert low[0] == high[0] > 0
    assert low[1] != high[1]
    assert not any(gradient.any() for gradient in gradients(model, batch_of([1, 3], [0, 1], [0, 0]))[1])


@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize("munchausen", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_an_illegal_actions_value_cannot_change_the_target(head, munchausen, double_q):
    switches = {"head": head, "munchausen": munchausen, "double_q": double_q, "dueling": False}
    model = small_model(Noise(VECTOR), learning_rate=0, **switches)
    plain = batch_of([1, 2], [0, 0], [1, 1])
    batch = masked(plain, [[1, 1, 0]] * 2, [[1, 1, 0]] * 2)
    before, unmasked_before = gradients(model, batch), gradients(model, plain)
    for network in (model.q_net, model.q_net_target):
        last_action = network.q_net[-1].bias.data.view(3, -1)[2]
        last_action += th.linspace(30, 60, len(last_action))
    th.testing.assert_close(gradients(model, batch), before, rtol=0, atol=0)
    assert gradients(model, plain)[0] != unmasked_before[0]
