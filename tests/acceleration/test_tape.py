import copy
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from sb3_dqnplus import PLAIN_DQN
from sb3_dqnplus.acceleration.tape import Tape
from tests.toys import IMAGE, VECTOR, Noise, small_model

FLAT_DICT = spaces.Dict(
    box=spaces.Box(-1, 1, (2, 3), np.float64),
    cell=spaces.Discrete(5),
    cells=spaces.MultiDiscrete([2, 3]),
    bits=spaces.MultiBinary(3),
)


def noisy_update(model, batch):
    model.set_random_seed(int(batch.indices.sum()))
    return model.learner.step(batch)


@pytest.mark.parametrize(
    ("space", "kwargs"),
    [
        (VECTOR, {}),
        (VECTOR, PLAIN_DQN),
        (VECTOR, {"loss": "huber", "max_grad_norm": 0.1}),
        (VECTOR, {"batch_size": 1}),
        (VECTOR, {"batch_size": 64, "policy_kwargs": {"net_arch": [300, 256]}}),
        (VECTOR, {"batch_size": 1, "policy_kwargs": {"net_arch": [301, 300]}}),
        (spaces.Discrete(7), {}),
        (VECTOR, {"layer_norm": True, "munchausen": True}),
        (VECTOR, {"head": "categorical", "munchausen": True, "double_q": False, "support": (-2, 2)}),
        (VECTOR, {"head": "categorical"}),
        (VECTOR, {"head": "quantile", "n_atoms": 9}),
        (VECTOR, {"head": "quantile", "n_atoms": 1, "dueling": False}),
        (VECTOR, {"head": "implicit", "noisy": True, "munchausen": True}),
        (VECTOR, {"noisy": True}),
        (IMAGE, {}),
        (IMAGE, {"random_shift": True}),
        (FLAT_DICT, {}),
        *(
            (VECTOR, {"policy_kwargs": {"activation_fn": kind}})
            for kind in (nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Returns reach beyond")
def test_played_back_gradients_and_q_values_are_torchs(space, kwargs):
    policy = "MultiInputPolicy" if space is FLAT_DICT else "MlpPolicy"
    played, plain = (
        small_model(Noise(space), policy, accelerate=on, **kwargs | {"learning_rate": 0}) for on in (True, False)
    )
    played.learn(60)
    for _ in range(3):
        for weight in played.policy.parameters():
            weight.data += 0.02 * th.randn_like(weight)
        plain.policy.load_state_dict(played.policy.state_dict())
        batch, observation = played.replay_buffer.sample(played.batch_size), space.sample()
        actual, expected = (noisy_update(model, batch) for model in (played, plain))
        th.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        th.testing.assert_close(*([weight.grad for weight in model.q_net.parameters()] for model in (played, plain)))
        th.testing.assert_close(played.q_values(observation), plain.q_values(observation))
    assert played.learner.fast_update()._tapes._tapes
    assert not plain.learner.fast_update()._tapes._tapes


def test_operations_without_a_kernel_and_writes_in_place_are_played_too():
    def function(values):
        scaled = th.zeros(3).add_(values.sin(), alpha=2)
        largest, _ = scaled.view(1, 3).max(dim=1)
        return th.add(scaled, largest, alpha=3)

    tape = Tape(lambda inputs: function(inputs["values"]), {"values": np.float32([1, 2, 3])})
    for values in np.random.randn(3, 3).astype(np.float32):
        th.testing.assert_close(tape.play({"values": values}), function(th.from_numpy(values)))


def replace_weights(model):
    model.policy.load_from_vector(model.policy.parameters_to_vector() + 1)


def replace_layer(model):
    model.q_net.q_net[1] = nn.Tanh()


def replace_network(model):
    model.policy.q_net = model.policy.make_q_net()


def replace_policy(model):
    model.policy = small_model(Noise(VECTOR), seed=1).policy


def add_hook(model):
    model.q_net.q_net[0].register_forward_hook(lambda _, __, output: -output)


def replace_forward(model):
    model.q_net.q_net[1].forward = th.tanh


@pytest.mark.parametrize(
    "change", [replace_weights, replace_layer, replace_network, replace_policy, add_hook, replace_forward]
)
@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy, lambda model: cloudpickle.loads(cloudpickle.dumps(model))]
)
def test_q_values_follow_changes_to_the_network(change, duplicate):
    model = small_model(Noise(VECTOR)).learn(40)
    before = model.q_values([2.0])
    model = duplicate(model)
    change(model)
    assert model.q_values([2.0]) == pytest.approx(
        model.policy.q_net(th.tensor([[2.0]]))[0].tolist(), rel=1e-4, abs=1e-6
    )
    assert model.q_values([2.0]) != pytest.approx(before)


def test_a_layer_frozen_during_training_stays_still():
    model = small_model(Noise(VECTOR)).learn(40)
    frozen, free = model.q_net.q_net[0].weight.requires_grad_(False), model.q_net.q_net[3].weight
    frozen_before, free_before = frozen.clone(), free.clone()
    model.train(3, 8)
    assert th.equal(frozen, frozen_before)
    assert not th.equal(free, free_before)


def test_a_gradient_hook_runs_at_every_update():
    model, gradients = small_model(Noise(VECTOR)).learn(40), []
    model.q_net.q_net[0].weight.register_hook(gradients.append)
    model.train(5, 8)
    assert len(gradients) == 5


def test_a_layer_replaced_by_a_callback_is_trained_and_followed():
    def replace(local, _):
        policy = local["self"].policy
        if local["self"].num_timesteps == 30:
            policy.q_net.q_net[0] = nn.Linear(1, 128)
            policy.optimizer = th.optim.Adam(policy.q_net.parameters())
        return True

    model = small_model(Noise(VECTOR), target_update_interval=1, learning_rate=1e-5).learn(60, replace)
    assert 0 < (model.q_net.q_net[0].weight - model.q_net_target.q_net[0].weight).abs().max() < 1e-4


def test_predict_works_under_the_users_own_torch_modes():
    model = small_model(Noise(VECTOR))
    with th.autocast("cpu"), th.inference_mode():
        inside = model.q_values([1.0])
    np.testing.assert_array_equal(inside, model.q_values([1.0]))


def test_a_copied_model_trains_its_own_weights():
    model = small_model(Noise(VECTOR)).learn(40)
    twin = copy.deepcopy(model)
    twin.train(3, 8), model.train(3, 8)
    th.testing.assert_close(twin.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


def test_many_threads_may_predict_at_once():
    model = small_model(Noise(VECTOR), hidden_size=64)  # In wider layers, BLAS's rounding can depend on the thread.
    observations = np.random.randn(400, 50, 1).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(model.q_values, observations)), list(map(model.q_values, observations))
        )


def test_a_replaced_buffer_or_layer_attribute_takes_effect():
    model = small_model(Noise(VECTOR), head="categorical", support=(0, 10)).learn(40)
    before = model.q_values([2.0])
    model.q_net.head.atoms = 10 * model.q_net.head.atoms
    assert model.q_values([2.0]) == pytest.approx(10 * before, rel=1e-5)

    model = small_model(Noise(VECTOR), policy_kwargs={"activation_fn": nn.LeakyReLU}).learn(40)
    before = model.q_values([2.0])
    model.q_net.q_net[2].negative_slope = 5.0
    assert model.q_values([2.0]) == pytest.approx(model.q_net(th.tensor([[2.0]]))[0].tolist(), abs=1e-5)
    assert model.q_values([2.0]) != pytest.approx(before)


def test_batches_of_every_size_share_a_few_tapes():
    model, observations = small_model(Noise(VECTOR)), np.random.randn(100, 1).astype(np.float32)
    expected = model.q_net(th.tensor(observations)).detach()
    for size in np.random.permutation(100) + 1:
        np.testing.assert_allclose(model.q_values(observations[-size:]), expected[-size:], atol=1e-5)
    assert len(model.actor._q_function._fast._tapes._tapes) == 8


def test_numpy_may_be_told_to_raise_on_underflow():
    with np.errstate(all="raise"):
        assert small_model(Noise(VECTOR), munchausen=True, munchausen_temperature=1e-3).learn(100)._n_updates == 21


def test_gradients_reach_whatever_made_the_batch():
    model, scale = small_model(Noise(VECTOR)).learn(40), th.ones((), requires_grad=True)
    batch = model.replay_buffer.sample(8)
    model.learner.step(batch._replace(observations=scale * batch.observations))
    assert scale.grad != 0


def test_large_products_get_one_blas_thread_outside_learn_too():
    def n_threads():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    seen, matrix = [], th.ones(64, 64)
    with threadpool_limits(2, user_api="blas"):
        before = n_threads()
        for n_rows in (8, 128):
            tape = Tape(lambda inputs: inputs["rows"] @ matrix, arrays := {"rows": np.ones((n_rows, 64), np.float32)})
            tape._calls.append(lambda: seen.append(n_threads()))
            tape.play(arrays)
        assert 2 in before
        assert [*seen, n_threads()] == [before, {1}, before]
