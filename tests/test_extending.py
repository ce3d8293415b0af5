"""A user's own head, sampler, exploration, loss and schedule are what runs, wherever the model goes."""

import sys

import numpy as np
import pytest
import torch as th
from sb3_contrib.common.wrappers import ActionMasker

from sb3_dqnplus import (
    Boltzmann,
    Distribution,
    DQNPlus,
    Exploration,
    GreedySampler,
    Head,
    LossOutput,
    ProportionalSampler,
    RankSampler,
    Sampler,
)
from tests.toys import VECTOR, Counter, Noise, assert_same_weights, everything, flat, small_model, stop_at


class Ensemble(Head):
    """Each of its numbers estimates the Q-value."""

    default_n_atoms = 3

    def __init__(self, config, width):
        super().__init__(config, width)
        self.n_outputs, self.scale = config.n_atoms, th.nn.Parameter(th.ones(()))

    def distribution(self, outputs):
        return Distribution(self.scale * outputs)

    def loss(self, outputs, target, fractions, elementwise):
        return LossOutput(elementwise(self.scale * outputs, target.mean()[:, None].expand_as(outputs)).mean(dim=1))


class InTurn(Sampler):
    n_drawn = 0

    def draw(self, count, beta):
        self.n_drawn += count
        return np.arange(self.n_drawn - count, self.n_drawn) % self.size, np.ones(count)


class Alternate(Exploration):
    def __init__(self):
        self.counts = {0: 0}  # JSON would turn this key into text.

    def choose(self, decision, rng):
        self.counts[0] += 1
        return np.full(decision.size, self.counts[0] % 2)


def absolute_error(q_values, targets):
    return (q_values - targets).abs()


def squared_values(q_net, batch, q_values):
    return 0.1 * q_values.square()


def third_of(progress_remaining):
    return progress_remaining / 3


OWN = {
    "head": Ensemble,
    "prioritized": InTurn,
    "exploration": Alternate,
    "loss": absolute_error,
    "extra_loss": squared_values,
    "exploration_schedule": third_of,
}


def assert_all_were_used(model, n_steps, n_updates):
    assert model.q_net.head.scale != 1
    assert model.replay_buffer.sampler.n_drawn == n_updates * model.batch_size
    assert model.actor.exploration.counts == {0: n_steps}
    assert (model.loss, model.extra_loss, model.exploration_schedule) == (absolute_error, squared_values, third_of)


def test_all_survive_saving_and_loading(tmp_path):
    model = small_model(Counter(), **OWN).learn(40)
    assert flat(everything(model.replay_buffer).actions)[16:] == [1, 0] * 12
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQNPlus.load(tmp_path / "model", Counter(), device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(loaded.return_distribution([1.0]), model.return_distribution([1.0]))
    assert_all_were_used(loaded.learn(20), n_steps=44, n_updates=11)


def test_an_exploration_given_to_load_brings_its_own_settings(tmp_path):
    small_model(Counter(), exploration=Boltzmann(0.5)).save(tmp_path / "model")
    assert DQNPlus.load(tmp_path / "model").actor.exploration.temperature == 0.5
    assert DQNPlus.load(tmp_path / "model", exploration=Boltzmann(2)).actor.exploration.temperature == 2
    assert vars(DQNPlus.load(tmp_path / "model", exploration=Alternate).actor.exploration) == {"counts": {0: 0}}


def test_all_resume_bit_for_bit(tmp_path):
    small_model(Counter(7), checkpoint_dir=tmp_path, **OWN).learn(100, stop_at(51))
    resumed = DQNPlus.resume(tmp_path, Counter(7), device="cpu")
    assert_same_weights(resumed, small_model(Counter(7), **OWN).learn(100))
    assert_all_were_used(resumed, n_steps=84, n_updates=21)


def test_classes_made_in_a_function_resume_too(tmp_path):
    own = {name: type("Local", (OWN[name],), {}) for name in ("head", "prioritized", "exploration")}
    own["loss"] = lambda q_values, targets: (q_values - targets) ** 4
    small_model(Counter(7), checkpoint_dir=tmp_path, **own).learn(60, stop_at(31))
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(7), device="cpu"), small_model(Counter(7), **own).learn(60))


@pytest.mark.parametrize("base", [ProportionalSampler, RankSampler, GreedySampler])
def test_a_subclass_of_a_priority_sampler_resumes_with_a_tree_of_several_levels(base, tmp_path):
    own = {"prioritized": type("Own", (base,), {}), "buffer_size": 2000}
    small_model(Counter(7), checkpoint_dir=tmp_path, **own).learn(100, stop_at(31))
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(7), device="cpu"), small_model(Counter(7), **own).learn(100))


def test_a_new_alpha_leaves_an_own_sampler_its_state():
    model = small_model(Counter(), prioritized=InTurn).learn(40)
    model.per_alpha = 0.1
    assert model.replay_buffer.sampler.n_drawn == 48


def test_code_that_can_no_longer_be_imported_is_named_with_the_way_out(tmp_path, monkeypatch):
    small_model(Counter(), loss=absolute_error).save(tmp_path / "model")
    monkeypatch.setitem(sys.modules, __name__, None)
    with pytest.raises(ValueError, match=r"custom_objects=\{'loss'"):
        DQNPlus.load(tmp_path / "model")
    assert DQNPlus.load(tmp_path / "model", custom_objects={"loss": "mse"}).loss == "mse"


def test_an_extra_loss_may_be_a_plain_zero():
    model = small_model(Counter(), extra_loss=lambda *_: 0).learn(20)
    assert model.logger.name_to_value["train/extra_loss"] == 0


def test_an_own_head_learns_the_values():
    model = small_model(Counter(length=3, reward=2), head=Ensemble, gamma=0, learning_rate=0.01).learn(600)
    returns, _ = model.return_distribution([1.0])
    np.testing.assert_allclose(returns[model.predict([1.0], deterministic=True)[0]], [2, 2, 2], atol=0.1)


def test_a_python_number_in_a_loss_is_read_at_every_update():
    coefficient, losses = 1, []
    model = small_model(Counter(), learning_rate=0, loss=lambda *pair: coefficient * absolute_error(*pair)).learn(40)
    batch = model.replay_buffer.transitions(np.arange(8))
    for coefficient in (1, 10):  # noqa: B007
        losses.append(model.learner.step(batch).metrics)
    assert [each["loss"] / each["td_error"] for each in losses] == pytest.approx([1, 10])


def test_an_extra_loss_moves_the_optimum_and_is_logged():
    """(q - 1)² + q² is least at a half."""

    def pull_to_zero(q_net, batch, q_values):
        return q_values.gather(1, batch.actions).square()

    pace = {"gamma": 0, "prioritized": False, "learning_rate": 0.01, "exploration_final_eps": 1}
    model = small_model(Counter(length=1), extra_loss=pull_to_zero, **pace).learn(600)
    model.train(1, 8)
    assert model.q_values([0.0]) == pytest.approx([0.5, 0.5], abs=0.02)
    assert model.logger.name_to_value["train/extra_loss"] == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("kwargs", "rate"),
    [
        ({"exploration_steps": 200, "exploration_final_eps": 0}, 0.75),
        ({"exploration_schedule": third_of}, 0.95 / 3),
        ({"exploration_schedule": third_of, "exploration_steps": 100}, 0.5 / 3),
    ],
)
def test_epsilon_follows_absolute_steps_or_an_own_schedule(kwargs, rate):
    assert small_model(Counter(), **kwargs).learn(1000, stop_at(50)).exploration_rate == pytest.approx(rate)


def test_absolute_steps_count_over_several_calls():
    model = small_model(Counter(), exploration_steps=200, exploration_final_eps=0)
    assert [model.learn(40).exploration_rate for _ in range(3)] == pytest.approx([0.8, 0.6, 0.4])


@pytest.mark.parametrize(("exploration", "temperature"), [("boltzmann", 0.2), (Boltzmann(0.05), 0.05)])
def test_boltzmann_draws_legal_actions_by_the_softmax(exploration, temperature):
    model = small_model(ActionMasker(Noise(VECTOR), lambda _: [1, 0, 1]), exploration=exploration)
    model.exploration_rate = 0.2
    actions, _ = model.predict(np.ones((20_000, 1)), action_masks=np.tile([1, 0, 1], (20_000, 1)))
    weights = np.exp(model.q_values([1.0]) / temperature) * [1, 0, 1]
    assert np.bincount(actions) / len(actions) == pytest.approx(weights / weights.sum(), abs=0.01)


class Illegal(Exploration):
    def choose(self, decision, rng):
        return np.full(decision.size, 2)


def subclass(base, **methods):
    return type("Own", (base,), methods)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"exploration": Illegal}, "Illegal.choose must return 1 legal choices"),
        *(
            (
                {"prioritized": subclass(Sampler, draw=lambda *_, drawn=drawn: drawn)},
                "Own.draw must return .* from 0 to 19",
            )
            for drawn in [([20], [1]), ([0.5], [1]), ([0], [np.nan]), ([0], None), np.arange(8), np.arange(2)]
        ),
        ({"prioritized": subclass(ProportionalSampler, masses=lambda _, priorities: -priorities)}, "Own.masses must"),
        ({"head": subclass(Head, loss=lambda _, outputs, *__: outputs)}, "Own.loss must return a LossOutput"),
        ({"exploration_schedule": lambda _: np.nan}, "`exploration_schedule` must return"),
        ({"loss": th.nn.functional.mse_loss}, "one loss for each of 8 transitions"),
        ({"loss": absolute_error, "head": "quantile"}, "QuantileHead has a loss of its own"),
        ({"exploration": dict}, "must derive from sb3_dqnplus.Exploration"),
        ({"head": "no_such_module.Head"}, "cannot be imported"),
    ],
)
def test_a_part_that_breaks_its_contract_is_named(kwargs, message):
    with pytest.raises(ValueError, match=message):
        small_model(Counter(), **kwargs).learn(40)


def test_a_sampler_and_settings_given_to_the_buffer_stay(tmp_path):
    model = small_model(Counter(), checkpoint_dir=tmp_path)
    buffer = model.replay_buffer
    buffer.sampler = InTurn(buffer.capacity, buffer.rng, buffer.config)
    buffer.configure(n_steps=1)
    buffer.reset()
    model.learn(60, stop_at(30))
    resumed = DQNPlus.resume(tmp_path, Counter(), device="cpu")
    assert (resumed.replay_buffer.sampler.n_drawn, resumed.n_steps) == (11 * 8, 1)
    assert flat(resumed.replay_buffer.sample(4).discounts) == pytest.approx([0.99] * 4)
