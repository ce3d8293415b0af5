import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dqnplus import DQNPlus, Head
from sb3_dqnplus.networks.prediction import predict
from sb3_dqnplus.spaces.actions import ActionCodec
from tests.learning.test_learner import batch_of
from tests.toys import HEADS, Game, everything, small_model

SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([4]),
    spaces.MultiDiscrete([[2, 3], [3, 2]], start=[[0, -5], [126, 1]]),
    spaces.MultiDiscrete([2, 3], np.uint8, start=[253, 0]),
    spaces.MultiBinary([2, 2]),
]


@pytest.mark.parametrize("branching", [False, True])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_actions_survive_the_codec_and_the_buffer(space, branching):
    space.seed(0)
    codec, actions = ActionCodec(space, branching), np.array([space.sample() for _ in range(50)])
    choices = codec.to_choices(actions)
    assert codec.are_legal(choices, None).all()
    np.testing.assert_array_equal(codec.to_actions(choices), actions, strict=True)
    assert codec.on(th.device("cpu")).to_actions(th.tensor(choices)).tolist() == actions.tolist()
    model = small_model(env := Game(space, lambda _: 0), branching=branching).learn(40)
    assert everything(model.replay_buffer).actions.tolist() == np.reshape(env.played, (40, -1)).tolist()
    assert space.contains(model.predict([0.0])[0])
    assert np.array_equal(model.policy.predict([0.0])[0], model.predict([0.0], deterministic=True)[0])


@pytest.mark.parametrize(
    "masks", [[1, 0, 0, 1, 1], [[True, False], [False, True, True]], (np.int8([1, 0]), np.int8([0, 1, 1]))]
)
def test_masks_are_maskable_ppos_or_come_part_by_part(masks):
    codec = ActionCodec(spaces.MultiDiscrete([2, 3]))
    joint = codec.to_choice_masks(codec.checked_masks(masks, (), "env")[None])
    assert codec.to_actions(np.flatnonzero(joint)).tolist() == [[0, 1], [0, 2]]
    with pytest.raises(ValueError, match="No action is legal for env 1, in part 0 of its action"):
        codec.checked_masks([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], (2,), "env")
    with pytest.raises(ValueError, match=r"must have parts of \[2 3\], not \[3, 2\]"):
        codec.checked_masks([[1, 1, 1], [1, 1]], (), "env")


def test_a_small_joint_space_is_learned_whole_and_a_large_one_by_branches():
    def n_outputs(sizes, **kwargs):
        return len(small_model(Game(spaces.MultiDiscrete(sizes), sum), **kwargs).q_values([0.0]))

    assert [n_outputs([8, 16]), n_outputs([8, 17]), n_outputs([10] * 30)] == [128, 25, 300]
    assert [n_outputs([8, 16], branching=True), n_outputs([8, 17], branching=False)] == [24, 136]
    with pytest.raises(ValueError, match="more than 65,536 joint actions: pass `branching=True`"):
        n_outputs([10] * 30, branching=False)


def branched_model(online, target, **kwargs):
    """With branches of two and three choices, whose values are constant."""
    kwargs |= {"branching": True, "dueling": False, "auto_scale": False, "learning_rate": 0}
    model = small_model(Game(spaces.MultiDiscrete([2, 3]), sum), **kwargs)
    for network, values in ((model.q_net, online), (model.q_net_target, target)):
        network.q_net[-1].weight.data.zero_()
        network.q_net[-1].bias.data.copy_(th.tensor(values))
    return model


def value_and_target(model, next_masks=None):
    batch = batch_of([1], [0], [1])._replace(actions=th.tensor([[1, 0]]), next_masks=next_masks)
    metrics = model.learner.step(batch).metrics
    return metrics["mean_q"], metrics["mean_q"] + metrics["td_error"]


def test_each_branch_selects_for_itself_and_their_values_are_averaged():
    online, target = [-2, -4, -10, -6, -8], [2, 100, 100, 6, 10]
    assert value_and_target(branched_model(online, target)) == (-7, 1 + 0.5 * (2 + 6) / 2)
    assert value_and_target(branched_model(online, target, double_q=False)) == (-7, 1 + 0.5 * 100)
    assert value_and_target(branched_model(online, target), th.tensor([[1, 1, 1, 0, 1]]) > 0) == (-7, 4)


def test_munchausen_over_branches_is_munchausen_over_the_joint_actions():
    online, target = np.array([-2, -4, -5, -3, -4]), np.array([2, 1, 3, 0, 1])
    model = branched_model(online, target, munchausen=True, munchausen_temperature=2, munchausen_clip=-100)
    joint_online, joint_target = (np.add.outer(values[:2], values[2:]) / 2 for values in (online, target))
    log_policy = joint_online / 2 - np.log(np.exp(joint_online / 2).sum())
    expected = 1 + 0.9 * 2 * log_policy[1, 0] + 0.5 * np.sum(np.exp(log_policy) * (joint_target - 2 * log_policy))
    assert value_and_target(model)[1] == pytest.approx(expected, abs=1e-5)


def learned_values(payoffs, **kwargs):
    env = Game(spaces.MultiDiscrete(payoffs.shape), lambda action: payoffs[tuple(action)], length=2)
    kwargs |= {"gamma": 0.5, "hidden_size": 16, "batch_size": 32, "replay_ratio": 1, "exploration_final_eps": 1}
    model = DQNPlus("MlpPolicy", env, seed=0, learning_rate=0.02, lr_cooldown=1, n_steps=1, **kwargs).learn(500)
    actions = np.array([*np.ndindex(payoffs.shape)])
    values = model.q_values(np.zeros((len(actions), 1)), actions=actions)
    return values.reshape(payoffs.shape), model.predict([0.0], deterministic=True)[0].tolist()


def test_joint_values_are_right_where_one_parts_best_choice_depends_on_anothers():
    climbing_game = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])
    values, best = learned_values(climbing_game)
    np.testing.assert_allclose(values, climbing_game + 0.5 * 11, atol=0.2)
    assert best == [0, 0]


@pytest.mark.parametrize("head", HEADS)
def test_branches_give_the_right_values_where_the_parts_add_up(head):
    payoffs = np.add.outer([0, 4], [1, 2, -1])
    values, best = learned_values(payoffs, branching=True, head=head, n_atoms=None if head == "scalar" else 21)
    np.testing.assert_allclose(values, payoffs + 0.5 * 6, atol=0.2)
    assert best == [1, 1]


@pytest.mark.parametrize("exploration", ["ez_greedy", "epsilon_greedy"])
def test_each_branch_explores_on_its_own_at_the_exploration_rate(exploration):
    env = Game(spaces.MultiDiscrete([50] * 20), sum, length=1000)
    rate = {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3, "learning_starts": 0, "gradient_steps": 0}
    model = small_model(env, exploration=exploration, **rate)
    model.q_net.q_net[-1].weight.data.zero_()
    departs = model.predict([0.0], deterministic=True)[0] != np.array(model.learn(600) and env.played)
    assert departs.mean() == pytest.approx(0.3, abs=0.03)
    assert not departs.all(axis=1).any()


def test_an_action_outside_the_space_has_no_value():
    model = small_model(Game(spaces.MultiDiscrete([2, 3]), sum))
    assert model.q_values([0.0], actions=[1.0, 2.0]) == pytest.approx(model.q_values([0.0])[5], abs=1e-6)
    with pytest.raises(ValueError, match=r"holds \[0 3\], which is not in MultiDiscrete"):
        model.q_values([0.0], actions=[0, 3])


@pytest.mark.parametrize("head", ["scalar", "implicit"])
def test_with_branches_the_network_also_predicts_rewards_in_units_of_their_size(head):
    env = Game(spaces.MultiBinary(8), lambda action: 1000 * (2 * int(action[0]) - 1))
    settings = {"batch_size": 64, "hidden_size": 16, "exploration_final_eps": 1, "n_atoms": 1 + (head != "scalar")}
    model = small_model(env, head=head, learning_rate=0.03, lr_cooldown=1, **settings).learn(1000)
    rewards = predict(model.q_net, th.zeros(1, 1)).of(model.actor.codec.on("cpu").to_choices(th.eye(8).long()[:1]))
    assert (model.n_steps, rewards.rewards.item()) == pytest.approx((1, 1), abs=0.05)
    assert "train/reward_loss" not in small_model(env, branching=False).learn(40).logger.name_to_value


class Doubling(Head):
    def outputs(self, layers, features, fractions):
        return super().outputs(layers, features * 2, fractions)


@pytest.mark.parametrize("change", ["head", "hook", "layers"])
def test_predicting_rewards_gives_way_to_a_users_own_layers(change):
    model = small_model(Game(spaces.MultiBinary(8), np.sum), head=Doubling if change == "head" else "scalar")
    if change == "hook":
        model.q_net.q_net.register_forward_hook(lambda _, __, outputs: outputs + 5)
    for network in (model.q_net, model.q_net_target) * (change == "layers"):
        network.q_net = th.nn.Sequential(th.nn.Linear(1, 7), th.nn.Linear(7, 17))
    learned = predict(model.learn(40).q_net, th.ones(1, 1)).q_values()
    np.testing.assert_allclose(learned.detach()[0], model.q_values([1.0]), rtol=1e-4, atol=1e-5)


def test_parameters_without_the_reward_layer_are_refused_by_name():
    env = Game(spaces.MultiBinary(8), np.sum)
    with pytest.raises(ValueError, match="of a network with `predict_rewards=False`"):
        small_model(env).set_parameters(small_model(env, predict_rewards=False).get_parameters())
