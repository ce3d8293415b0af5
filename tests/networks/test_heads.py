import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.utils import quantile_huber_loss

from sb3_dqnplus import DQNPlus, NetworkConfig
from sb3_dqnplus.networks.heads import CategoricalHead, quantile_losses
from tests.toys import HEADS, MIXED, VECTOR, Counter, Noise, small_model


@pytest.mark.parametrize(("scale", "offset"), [(0.01, 0), (1, 0), (30, 0), (1, 1e4)])
@pytest.mark.parametrize(("n_quantiles", "n_targets"), [(1, 1), (7, 3), (200, 200)])
def test_the_quantile_loss_and_its_gradient_are_sb3_contribs(n_quantiles, n_targets, scale, offset):
    quantiles = (offset + scale * th.randn(5, n_quantiles)).requires_grad_()
    targets, fractions = offset + scale * th.randn(5, n_targets), th.rand(5, n_quantiles)
    targets[0, 0] = quantiles.data[0, 0]
    ours = quantile_losses(quantiles, fractions, targets).mean()
    theirs = quantile_huber_loss(quantiles, targets, fractions[:, :, None])
    th.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-8)
    th.testing.assert_close(*(th.autograd.grad(loss, quantiles) for loss in (ours, theirs)), rtol=1e-4, atol=1e-7)


def test_the_projection_is_that_of_a_slow_loop_and_conserves_mass():
    head = CategoricalHead(NetworkConfig(n_atoms=7, support=(-2, 4)), width=1)
    returns = th.cat([4 * th.randn(20, 7), head.atoms[None], th.full((1, 7), 4.0), th.full((1, 7), -2.0)])
    probabilities = th.randn(len(returns), 7).softmax(dim=1)
    expected = th.zeros_like(probabilities)
    for row, column, atom in np.ndindex(len(returns), 7, 7):
        distance = abs(min(max(returns[row, column], -2), 4) - head.atoms[atom])
        expected[row, atom] += probabilities[row, column] * max(1 - distance, 0)
    projected = head.project(returns, probabilities)
    th.testing.assert_close(projected, expected)
    th.testing.assert_close(projected.sum(dim=1), th.ones(len(returns)))


class Coin(gym.Env):
    """One idle step, then a payment of -20 three times in ten, and otherwise of 40."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_due = False
        return 0, {}

    def step(self, action):
        if self.is_due:
            return 1, -20.0 if self.np_random.random() < 0.3 else 40.0, True, False, {}
        self.is_due = True
        return 1, 0.0, False, False, {}


@pytest.mark.parametrize("head", HEADS[1:])
def test_a_two_valued_return_is_recovered_through_the_bootstrap(head):
    settings = {"head": head, "n_atoms": 21, "support": (-50, 50), "gamma": 0.5, "n_steps": 1, "prioritized": False}
    pace = {"learning_rate": lambda remaining: 0.02 * remaining, "tau": 0.05, "batch_size": 64, "buffer_size": 4000}
    model = small_model(Coin(), exploration_final_eps=1, **settings, **pace).learn(4000)
    for returns, probabilities in zip(*model.return_distribution(0), strict=True):
        assert probabilities[abs(returns + 10) < 2.5].sum() == pytest.approx(0.3, abs=0.1)
        assert probabilities[abs(returns - 20) < 2.5].sum() == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize("head", HEADS)
def test_distributions_are_ascending_and_their_means_are_the_q_values(head):
    model = small_model(Noise(MIXED), "MultiInputPolicy", head=head, n_atoms=5).learn(24)
    batch = {key: np.array([part.sample() for _ in range(4)]) for key, part in MIXED.items()}
    returns, probabilities = model.return_distribution(batch)
    assert returns.shape == probabilities.shape == (4, 3, 1 if head == "scalar" else 5)
    assert (np.diff(returns) >= 0).all()
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, rtol=1e-5)
    np.testing.assert_allclose((returns * probabilities).sum(axis=-1), model.q_values(batch), atol=1e-4)
    np.testing.assert_allclose(
        model.q_net(model.policy.obs_to_tensor(batch)[0]).detach(), model.q_values(batch), atol=1e-4
    )
    assert model.return_distribution(MIXED.sample())[0].shape == returns.shape[1:]


@pytest.mark.parametrize(("kwargs", "highest"), [({}, 100), ({"gamma": 0.9, "reward_clip": 3}, 30)])
def test_the_default_support_holds_every_return_of_bounded_rewards(kwargs, highest, recwarn):
    model = small_model(Counter(), head="categorical", auto_scale=False, **kwargs).learn(400)
    assert model.support == (-highest, highest)
    assert model.logger.name_to_value["train/cut_off"] < 1e-3
    assert not recwarn


@pytest.mark.parametrize("n_steps", [1, 3])
def test_rewards_just_too_large_for_the_default_support_are_reported(n_steps):
    fixed = {"auto_scale": False, "dueling": False, "learning_rate": 0}
    model = small_model(Counter(reward=1.3), head="categorical", n_steps=n_steps, **fixed)
    model.q_net_target.q_net[-1].bias.data.view(2, -1)[:, -1] = 100
    model.tau = 0
    with pytest.warns(RuntimeWarning, match="beyond `support"):
        model.learn(400)
    assert model.logger.name_to_value["train/cut_off"] == pytest.approx(30, rel=0.01)


@pytest.mark.parametrize("reward", [5, -5])
def test_returns_beyond_the_support_are_reported_once(reward):
    with pytest.warns(RuntimeWarning, match=r"beyond `support=\(-1, 1\)`") as warnings:
        small_model(Counter(reward=reward), head="categorical", support=(-1, 1)).learn(200)
    assert len(warnings) == 1


@pytest.mark.parametrize("head", HEADS)
def test_a_saved_head_keeps_its_meaning(head, tmp_path):
    model = small_model(Noise(VECTOR), head=head, n_atoms=9, noisy=True, layer_norm=True).learn(40)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    loaded = DQNPlus.load(tmp_path / "model", gamma=0.5, head=head.upper(), support=None, device="cpu")
    assert loaded.q_values([0.3]).tolist() == model.q_values([0.3]).tolist()
    policy = type(model.policy).load(tmp_path / "policy.pt", device="cpu")
    assert policy.q_net(th.tensor([[0.3]]))[0].tolist() == pytest.approx(model.q_values([0.3]), abs=1e-4)
    with pytest.raises(ValueError, match=f"`head` must be '{head}'"):
        DQNPlus.load(tmp_path / "model", head="quantile" if head == "categorical" else "categorical")
