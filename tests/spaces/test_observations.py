import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dqnplus import DQNPlus, MasksFromInfo, PlainObservations
from tests.toys import IMAGE, NESTED, VECTOR, Counter, Noise, Panel, Rota, everything, flat, small_model

GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)
CASES = [
    ("MlpPolicy", gym.make("Blackjack-v1").observation_space),
    ("MultiInputPolicy", NESTED),
    ("MlpPolicy", spaces.Discrete(16, start=20)),
    ("MlpPolicy", spaces.Box(-1, 1, ())),
    ("MlpPolicy", spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-1, 0]])),
    ("MultiInputPolicy", spaces.Dict(small=spaces.Box(0, 255, (16, 16, 3), np.uint8), speed=VECTOR)),
    ("MultiInputPolicy", VECTOR),
    ("CnnPolicy", GRID),
]


@pytest.mark.parametrize(("policy", "space"), CASES, ids=str)
def test_any_space_trains_and_a_loaded_model_takes_the_envs_own_observations(policy, space, tmp_path):
    model = small_model(Noise(space), policy).learn(40)
    model.save(tmp_path / "model")
    loaded, (observation, _) = DQNPlus.load(tmp_path / "model"), Noise(space).reset(seed=3)
    model.env.seed(3)
    np.testing.assert_allclose(loaded.q_values(observation), model.q_values(model.env.reset())[0], atol=1e-5)
    assert loaded.predict(observation)[0].shape == ()
    assert DQNPlus.load(tmp_path / "model", Noise(space)).learn(20)._n_updates > model._n_updates


def test_a_small_image_is_flattened_and_scaled_while_a_large_one_keeps_its_cnn():
    space = spaces.Dict(small=spaces.Box(0, 255, (3, 16, 16), np.uint8), large=IMAGE)
    network = small_model(Noise(space), "MultiInputPolicy").learn(40).q_net
    assert network.standardizer.is_raw.tolist() == [True] * 768 + [False] * 256


@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
def test_a_grid_of_symbols_is_learned_as_its_flattened_form_is(policy):
    def symbols(count):
        return np.uint8(np.arange(147).reshape(7, 7, 3) * count % 11)

    grid = gym.wrappers.TransformObservation(Counter(9), symbols, GRID)
    row = gym.wrappers.TransformObservation(
        Counter(9), lambda count: symbols(count).transpose(2, 0, 1).ravel(), spaces.Box(0, 255, (147,))
    )
    models = [small_model(*each, exploration_final_eps=1).learn(60) for each in ((grid, policy), (row,))]
    np.testing.assert_allclose(*(model.q_values(model.env.reset()) for model in models), rtol=1e-3)


def as_tuple(length=5):
    space = spaces.Tuple([spaces.Discrete(9, start=20), spaces.Box(0, 9, ())])
    return gym.wrappers.TransformObservation(Rota(length), lambda count: (int(count[0]) + 20, count[0]), space)


@pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
@pytest.mark.parametrize("is_vector_env", [False, True])
def test_a_tuple_is_stored_with_its_final_observation_and_evaluated_with_masks(is_vector_env):
    model = small_model(make_vec_env(as_tuple) if is_vector_env else as_tuple(), n_steps=1)
    model.learn(20, evaluation := EvalCallback(Monitor(as_tuple()), eval_freq=20, verbose=0))
    assert evaluation.last_mean_reward == 5
    for part in everything(model.replay_buffer).next_observations.values():
        assert flat(part) == [1, 2, 3, 4, 5] * 4


def test_vec_normalize_needs_the_wrapper_first_and_an_observation_must_fit():
    with pytest.raises(ValueError, match="wrap each env in sb3_dqnplus.PlainObservations"):  # noqa: RUF043
        small_model(VecNormalize(make_vec_env(lambda: Noise(spaces.Box(-1, 1, ())))))
    model = small_model(
        VecNormalize(make_vec_env(as_tuple, wrapper_class=PlainObservations), norm_obs_keys=["1/plain"])
    )
    assert model.learn(40)._n_updates
    assert model.q_values([21, 3]).tolist() == model.q_values((np.array([21]), np.array([3])))[0].tolist()
    for misfit in ([21], (21, 3, 3), (19, 3), [(21, 21), (22, 22)], np.full((2, 2), 21)):
        with pytest.raises(ValueError, match="does not fit Tuple"):
            model.predict(misfit)


def test_the_wrapper_takes_a_space_that_is_plain_already():
    assert small_model(PlainObservations(Counter())).learn(20).predict([0.0])[0].shape == ()


def test_an_env_whose_observations_start_elsewhere_is_refused(tmp_path):
    (model := small_model(Noise(spaces.Discrete(5, start=1)))).save(tmp_path / "model")
    for give in (model.set_env, lambda env: DQNPlus.load(tmp_path / "model", env)):
        with pytest.raises(ValueError, match="Observation spaces do not match"):
            give(Noise(spaces.Discrete(5, start=3)))


class Board(gym.Wrapper):
    """As in PettingZoo, the masks are in the observation, and there is no `action_masks` method."""

    action_masks = None

    def __init__(self, shape=(4,)):
        def observe(count):
            return {"observation": count.copy(), "action_mask": np.int8(Rota.masks_at(count[0])).reshape(shape)}

        space = spaces.Dict(observation=VECTOR, action_mask=spaces.Box(0, 1, shape, np.int8))
        super().__init__(gym.wrappers.TransformObservation(Rota(), observe, space))


def masked_part_by_part():
    space = spaces.Dict(action_mask=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]))
    panel = Panel(VECTOR, spaces.MultiDiscrete([2, 3]))
    env = gym.wrappers.TransformObservation(
        panel, lambda _: {"action_mask": tuple(np.split(panel.action_masks(), [2]))}, space
    )
    env.action_masks = None
    return env


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Board((2, 2)),
        lambda: VecFrameStack(make_vec_env(Board, 2), 3),
        lambda: gym.wrappers.FrameStackObservation(Board((2, 2)), 3),
        masked_part_by_part,
    ],
)
def test_masks_in_the_observation_may_be_shaped_stacked_or_split(make_env):
    assert small_model(make_env()).learn(60)._n_updates  # The envs check each action.


def test_masks_that_do_not_fit_the_actions_are_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="not one flag for each of 3 choices"):
        small_model(Noise(spaces.Dict(action_mask=spaces.MultiBinary(4))))


@pytest.mark.parametrize("wrapper", [lambda envs: envs, VecNormalize])
@pytest.mark.parametrize("buffer_class", [None, DictReplayBuffer])
def test_masks_in_the_observation_are_obeyed_in_acting_and_in_targets(buffer_class, wrapper):
    model, batches = small_model(wrapper(make_vec_env(Board, 2)), replay_buffer_class=buffer_class), []
    step = model.learner.step
    model.learner.step = lambda batch: batches.append(batch) or step(batch)
    model.learn(80, EvalCallback(wrapper(make_vec_env(Board)), eval_freq=40, verbose=0))  # Rota checks each action.
    assert all(th.equal(batch.next_masks, batch.next_observations["action_mask"] > 0) for batch in batches)
    assert {int(count) for batch in batches for count in batch.next_masks.sum(dim=1)} == {2}


def test_masks_in_the_info_are_obeyed_on_request():
    def n_illegal(env):
        batch, taxi = everything(small_model(env).learn(80).replay_buffer), env.unwrapped
        return sum(not taxi.action_mask(state)[action] for state, action in zip(*map(flat, batch[:2]), strict=True))

    assert n_illegal(MasksFromInfo(gym.make("Taxi-v4"))) == 0 < n_illegal(gym.make("Taxi-v4"))
    with pytest.raises(ValueError, match="has no 'action_mask'"):
        small_model(MasksFromInfo(Counter())).learn(10)
