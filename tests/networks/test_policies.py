import numpy as np
import pytest
import torch as th
from stable_baselines3.dqn import policies as sb3

from sb3_dqnplus.networks.policies import DQNPlusPolicy
from sb3_dqnplus.networks.q_network import QNetworkPlus, dueling_sum
from tests.toys import IMAGE, VECTOR, Counter, Noise, small_model


def test_dueling_centres_advantages_within_each_row():
    rows = th.tensor([[10.0, 1, 3], [20, 100, 300]])[:, :, None]
    assert dueling_sum(rows)[:, :, 0].tolist() == [[9, 11], [-80, 120]]
    assert [dueling_sum(row[None])[:, :, 0].tolist() for row in rows] == [[[9, 11]], [[-80, 120]]]


@pytest.mark.parametrize(
    ("policy", "env", "dueling", "n_weights", "n_flat"),
    [
        ("FrozenLakePolicy", "FrozenLakeCrop-v0", False, 2_747_044, 5184),
        ("MsPacmanPolicy", "MsPacmanMean-v0", True, 114_086, 7040),
    ],
)
def test_the_recipes_networks_have_their_published_sizes(policy, env, dueling, n_weights, n_flat):
    network = small_model(env, policy, dueling=dueling, layer_norm=False).q_net
    assert sum(weight.numel() for weight in network.parameters()) == n_weights
    assert next(layer for layer in network.modules() if isinstance(layer, th.nn.Linear)).in_features == n_flat


@pytest.mark.parametrize(("space", "message"), [(IMAGE, "too small"), (VECTOR, "needs images")])
def test_an_unfit_observation_is_named(space, message):
    with pytest.raises(ValueError, match=message):
        small_model(Noise(space), "FrozenLakePolicy")


@pytest.mark.parametrize("dueling", [True, False])
def test_a_policy_saved_alone_keeps_its_kind_and_its_actions(dueling, tmp_path):
    model = small_model(Counter(start=5), sb3.MlpPolicy, dueling=dueling)
    model.policy.save(tmp_path / "policy.pt")
    policy = type(model.policy).load(tmp_path / "policy.pt", device="cpu")
    assert isinstance(policy.q_net, sb3.QNetwork)
    assert policy.q_net.design.dueling == dueling
    observations = np.linspace(-50, 50, 20, dtype=np.float32)[:, None]
    assert policy.predict(observations)[0].tolist() == model.predict(observations, deterministic=True)[0].tolist()


class OwnPolicy(sb3.DQNPolicy):
    def _predict(self, obs, deterministic=True):
        return self.q_net(obs).argmin(dim=1)


def test_a_users_own_policy_works_but_cannot_be_made_dueling():
    with pytest.raises(ValueError, match="OwnPolicy cannot give `dueling=True`"):
        small_model(Counter(), OwnPolicy)
    model = small_model(Counter(), OwnPolicy, dueling=False).learn(40)
    assert model.predict([3.0], deterministic=True)[0] == model.q_values([3.0]).argmin()
    with pytest.raises(ValueError, match="OwnPolicy cannot act in Discrete"):
        small_model(Counter(start=1), OwnPolicy, dueling=False)


def test_a_q_networks_own_way_of_choosing_is_used():
    class Contrary(QNetworkPlus):
        def _predict(self, observation, deterministic=True):
            return self(observation).argmin(dim=1)

    class ContraryPolicy(DQNPlusPolicy):
        def make_q_net(self):
            return Contrary(**self._update_features_extractor(self.net_args))

    model = small_model(Counter(), ContraryPolicy)
    assert model.predict([3.0], deterministic=True)[0] == model.q_values([3.0]).argmin()


def test_a_subclass_may_have_an_argument_named_as_one_of_ours():
    class Own(DQNPlusPolicy):
        def __init__(self, *args, layer_norm=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.own_setting = layer_norm

    policy = small_model(Counter(), Own, policy_kwargs={"layer_norm": "mine"}).policy
    assert (policy.own_setting, policy.design.layer_norm) == ("mine", False)
