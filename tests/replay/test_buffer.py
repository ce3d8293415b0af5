import inspect
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_dqnplus import ReplayBufferPlus
from tests.toys import VECTOR, add_steps, everything, flat, frequencies, small_buffer

IMAGES = spaces.Dict(number=VECTOR, image=spaces.Box(0, 255, (2, 16, 16), np.uint8))


def test_keeps_sb3s_interface():
    assert issubclass(ReplayBufferPlus, ReplayBuffer)
    assert list(inspect.signature(ReplayBufferPlus.add).parameters) == list(
        inspect.signature(ReplayBuffer.add).parameters
    )
    batch = add_steps(small_buffer(), [1, 2]).sample(5)
    assert batch._fields == (*ReplayBufferSamples._fields, "weights", "indices")
    assert [tuple(field.shape) for field in batch] == [(5, 1)] * 7 + [(5,)]


def test_reset_forgets_priorities():
    buffer = add_steps(small_buffer(), [1, 2, 3])
    buffer.update_priorities([0, 2], [100, 100])
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    assert frequencies(add_steps(buffer, [1, 2])) == pytest.approx([0.5, 0.5], abs=0.005)


@pytest.mark.parametrize(("observation", "reward", "source"), [(np.nan, 1, "observation"), (1, np.inf, "reward")])
def test_a_step_that_is_not_finite_is_refused_and_overwrites_nothing(observation, reward, source):
    buffer = add_steps(small_buffer(2, n_steps=1), [1, 2])
    with pytest.raises(ValueError, match=f"{source} from env 0 is not finite"):
        buffer.add(np.float32([[9]]), np.float32([[observation]]), [0], [reward], [False], [{}])
    assert (flat(everything(buffer).observations), flat(everything(buffer).rewards)) == ([0, 1], [1, 2])


def test_a_saved_buffer_holds_only_its_filled_rows():
    assert len(pickle.dumps(add_steps(small_buffer(1_000_000), range(10)))) < 5000


def test_a_newer_format_is_refused():
    state = small_buffer().__getstate__() | {"format_version": 99}
    with pytest.raises(ValueError, match="format 99"):
        ReplayBufferPlus.__new__(ReplayBufferPlus).__setstate__(state)


def observe(numbers):
    images = np.stack([np.random.default_rng(int(number) % 7).integers(0, 3, (2, 16, 16)) for number in numbers])
    return {"number": np.float32(numbers)[:, None], "image": images.astype(np.uint8)}


def naive_transition(history, start, n_steps, gamma):
    total, discount = 0, 1
    for number, step in enumerate(history[start : start + n_steps], start + 1):
        total, discount = total + discount * step.reward, discount * gamma
        if step.ending or number == len(history) or history[number].before != step.after:
            break
    return total, discount, step.after, step.ending == "terminated"


@pytest.mark.parametrize("seed", range(16))
def test_random_operations_agree_with_plain_lists(seed):
    rng = np.random.default_rng(seed)
    n_envs, n_rows, n_steps = rng.choice([1, 3]), rng.choice([1, 2, 9, 70]), rng.choice([1, 3, 5])
    kind = [False, "proportional", "rank", "greedy"][seed % 4]
    buffer = small_buffer(
        n_rows * n_envs, IMAGES, n_envs=n_envs, n_steps=n_steps, prioritized=kind, per_alpha=1, per_beta=1
    )
    histories, highest = [[] for _ in range(n_envs)], 1.0

    def step_at(slot):
        row, env = divmod(slot, n_envs)
        return histories[env], range(row, len(histories[env]), n_rows)[-1]

    for operation in rng.choice(["add", "cut", "sample", "reload", "reset"], 400, p=[0.7, 0.05, 0.2, 0.045, 0.005]):
        if operation == "add":
            before, after = rng.integers(10_000, size=(2, n_envs))
            if histories[0]:  # Most steps start where the last one ended.
                before = np.where(rng.random(n_envs) < 0.9, [history[-1].after for history in histories], before)
            rewards, endings = rng.normal(size=n_envs), rng.choice(["", "", "", "", "terminated", "truncated"], n_envs)
            infos = [{"TimeLimit.truncated": ending == "truncated"} for ending in endings]
            buffer.add(observe(before), observe(after), before % 2, rewards, endings != "", infos)
            for history, *values in zip(histories, before, after, rewards, endings, strict=True):
                fields = dict(zip(("before", "after", "reward", "ending"), values, strict=True))
                history.append(SimpleNamespace(**fields, priority=highest))
        elif operation == "cut":
            buffer.truncate_episodes()
            for history in filter(None, histories):
                history[-1].ending = history[-1].ending or "truncated"
        elif operation == "reload":
            buffer = pickle.loads(pickle.dumps(buffer))
        elif operation == "reset":
            buffer.reset()
            histories, highest = [[] for _ in range(n_envs)], 1.0
        elif histories[0]:
            batch = buffer.sample(6)
            places = [step_at(slot) for slot in batch.indices]
            steps = [history[start] for history, start in places]
            totals, discounts, afters, dones = zip(
                *(naive_transition(*place, n_steps, 0.5) for place in places), strict=True
            )
            assert flat(batch.rewards) == pytest.approx(totals, abs=1e-5)
            assert (flat(batch.discounts), flat(batch.dones)) == (list(discounts), list(dones))
            assert flat(batch.actions) == [step.before % 2 for step in steps]
            for key in IMAGES:
                np.testing.assert_array_equal(batch.observations[key], observe([step.before for step in steps])[key])
                np.testing.assert_array_equal(batch.next_observations[key], observe(afters)[key])
            if kind == "proportional":
                priorities = np.array([step.priority for step in steps])
                assert flat(batch.weights) == pytest.approx(priorities.min() / priorities, rel=1e-5)
            new_priorities = rng.uniform(0.1, 3, 6)
            buffer.update_priorities(batch.indices, new_priorities)
            highest = max(highest, *new_priorities)
            for step, priority in zip(steps, new_priorities, strict=True):
                step.priority = priority


def test_a_return_stops_short_of_an_action_that_is_off_policy_until_that_is_overwritten():
    buffer = add_steps(small_buffer(4, cut_returns=True), [1, 2, 4, 8])
    buffer.mark_off_policy(np.array([0, 2]), np.array([True, True]))
    batch = everything(buffer)
    assert (flat(batch.rewards), flat(batch.next_observations)) == ([2, 2, 8, 8], [2, 2, 4, 4])
    assert flat(batch.discounts) == [0.25, 0.5, 0.25, 0.5]
    assert flat(everything(add_steps(buffer, [16])).rewards) == [16, 2, 12, 16]
    buffer.cut_returns = False
    assert flat(everything(buffer).rewards) == [16, 6, 12, 16]
