import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus import DQNPlus
from tests.toys import NESTED, VECTOR, Counter, Noise, everything, flat, logged_episode, small_model

CLEAN = {
    "observations": np.float32([[0], [1], [2], [3]]),
    "actions": np.array([0, 1, 1]),
    "rewards": np.float32([1, 10, 100]),
    "terminations": np.array([False, False, True]),
    "truncations": np.zeros(3, bool),
}


def model_with(*episodes, **kwargs):
    return small_model(Counter(), gamma=0.5, n_steps=3, **kwargs).add_episodes(episodes)


def stored(model):
    return everything(model.replay_buffer.logged)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {name: column.tolist() for name, column in CLEAN.items()},
        {"observations": [0, 1, 2, 3], "actions": [[0.0], [1.0], [1.0]], "rewards": np.int8([[1], [10], [100]])},
        {"terminations": [0, 0, 1], "truncations": (0.0, 0.0, 1.0), "actions": np.array([False, True, True])},
        {"observations": pd.Series([[0], [1], [2], [3]]), "actions": pd.Series([0, 1, 1], index=[7, 8, 9])},
        {"rewards": th.tensor([1, 10, 100]), "observations": list(np.float64([[0], [1], [2], [3]]))},
    ],
)
def test_data_as_people_hold_it_gives_the_same_transitions(changes):
    batch = stored(model_with(CLEAN | changes))
    expected = [[0, 1, 2], [0, 1, 1], [3, 3, 3], [1, 1, 1], [31, 60, 100]]
    assert [flat(column) for column in batch[:5]] == expected


def test_an_episode_that_is_cut_off_or_just_stops_bootstraps_and_joins_no_other():
    stopped = CLEAN | {"terminations": [0, 0, 0]}
    continuing = stopped | {"observations": [3, 4, 5, 6], "truncations": [0, 0, 1]}
    batch = stored(model_with(stopped, continuing))
    assert (flat(batch.next_observations), flat(batch.dones)) == ([3, 3, 3, 6, 6, 6], [0] * 6)


@pytest.mark.parametrize(
    ("field", "values", "cause"),
    [
        ("observations", [0, 1, 2], "there must be 4 to go with the rewards, not 3"),
        ("observations", np.zeros((4, 2)), r"each must have shape \(1,\), not \(2,\)"),
        ("observations", [0, 1, 1e300, 3], "step 2 does not fit the type float32"),
        ("rewards", [1, None, 3], "step 1 is NaN"),
        ("rewards", [], "there are none"),
        ("actions", [0, 2, 1], "step 1 is not in Discrete"),
        ("actions", [0, 0.5, 1], "step 1 is not in Discrete"),
        ("actions", ["up", "up", "up"], "could not convert"),
        ("terminations", [0, 1, 1], "step 1 is set before the last step"),
        ("truncations", [0, 0, 2], "step 2 is neither 0 nor 1"),
        ("truncations", None, "it is missing"),
        ("action_masks", [[1, 1]] * 2, "there must be 3 or 4, not 2"),
    ],
)
def test_a_faulty_episode_is_named_and_nothing_is_added(field, values, cause):
    model = model_with(CLEAN, prioritized=True)
    with pytest.raises(ValueError, match=f"Episode 5, `{field}`: .*{cause}.*No episode was added"):
        model.add_episodes([CLEAN] * 5 + [CLEAN | {field: values}], demonstrations=True)
    assert flat(stored(model).rewards) == [31, 60, 100]
    assert set(model.add_episodes([CLEAN]).replay_buffer.logged.sample(200).indices) == set(range(6))
    assert not model.replay_buffer.logged.demonstrations.any()


def test_masks_are_kept_and_an_action_that_breaks_them_is_refused():
    batch = stored(model_with(CLEAN, CLEAN | {"action_masks": [[1, 0], [0, 1], [1, 1], [1, 0]]}))
    assert batch.masks.tolist() == [[1, 1]] * 3 + [[1, 0], [0, 1], [1, 1]]
    assert batch.next_masks.tolist() == [[1, 1]] * 3 + [[1, 0]] * 3
    with pytest.raises(ValueError, match="Episode 0, `actions`: the one at step 1 is illegal"):
        model_with(CLEAN | {"action_masks": [[1, 0]] * 3})


@pytest.mark.parametrize(
    "space", [NESTED, spaces.Box(0, 255, (40, 36, 3), np.uint8), spaces.Discrete(3, start=2)], ids=str
)
def test_a_log_is_stored_as_the_same_steps_would_be_online(space):
    online = small_model(Noise(space), n_steps=1, learning_starts=100)
    episode = logged_episode(Noise(space), seed=0)
    expected = everything(online.learn(40).replay_buffer)
    batch = stored(small_model(Noise(space), n_steps=1).add_episodes(episode))
    for key, column in batch.columns().items():
        if "observations" in key[0]:
            assert th.equal(column, expected.columns()[key][: len(column)])


def test_episodes_are_read_one_at_a_time_and_their_frames_are_compressed():
    model = DQNPlus.from_spaces("CnnPolicy", spaces.Box(0, 255, (4, 40, 40), np.uint8), spaces.Discrete(2))
    frames = np.zeros((4, 4, 40, 40), np.uint8)

    def episodes():
        for number in range(40):
            frames[:, :, number] = number  # The next episode reuses the array.
            yield CLEAN | {"observations": frames}

    assert flat(stored(model.add_episodes(episodes())).observations.amax(dim=(1, 2, 3))[::3]) == list(range(40))
    assert model.replay_buffer.logged.bytes_per_observation_pair() < frames[0].nbytes / 10


def test_logs_count_towards_the_statistics_of_vec_normalize():
    model = small_model(VecNormalize(make_vec_env(Counter)))
    with pytest.raises(ValueError, match="Episode 1"):
        model.add_episodes([CLEAN | {"observations": [50] * 4}, {}])
    normalizer = model.add_episodes([CLEAN]).get_vec_normalize_env()
    assert normalizer.obs_rms.mean == pytest.approx(1, abs=1e-3)
    assert normalizer.ret_rms.mean == pytest.approx((1 + 10.99 + 110.88) / 3, abs=0.01)


@pytest.mark.parametrize("kind", [spaces.Dict, spaces.Tuple])
def test_parts_may_come_by_step_by_part_or_in_a_table(kind):
    frame, parts = pd.DataFrame({"a": [0, 1, 2, 3], "b": [4, 3, 2, 1]}), [spaces.Discrete(5)] * 2
    if kind is spaces.Dict:
        space, forms = kind(dict(zip("ab", parts, strict=True))), [frame.to_dict("records"), frame.to_dict("list")]
    else:
        space, forms = kind(parts), [tuple(frame.itertuples(index=False)), tuple(frame.to_numpy().T)]
    model = small_model(Noise(space)).add_episodes(
        pd.DataFrame(CLEAN | {"observations": each} for each in [frame, *forms])
    )
    assert [flat(part) for part in stored(model).observations.values()] == [[0, 1, 2] * 3, [4, 3, 2] * 3]


def test_an_action_that_its_observation_forbids_is_refused():
    model = small_model(Noise(spaces.Dict(action_mask=spaces.MultiBinary(3))))
    with pytest.raises(ValueError, match="`actions`: the one at step 1 is illegal"):
        model.add_episodes(CLEAN | {"observations": {"action_mask": [[1, 0, 1]] * 4}})


def test_another_buffer_is_refused():
    with pytest.raises(ValueError, match="ReplayBuffer cannot keep logged episodes"):
        small_model(Noise(VECTOR), replay_buffer_class=ReplayBuffer).add_episodes([CLEAN])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_from_minaris_collector_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("Blackjack-v1"))
    episodes = [logged_episode(env, seed) for seed in range(8)]
    env.create_dataset("blackjack/random-v0")
    dataset = minari.load_dataset("blackjack/random-v0")
    models = [
        DQNPlus.from_spaces("MlpPolicy", dataset.observation_space, dataset.action_space, seed=0).add_episodes(each)
        for each in (dataset, episodes)
    ]
    th.testing.assert_close(*(stored(model).columns() for model in models))
    assert models[0].learn_offline(3)._n_updates == 3
