from types import SimpleNamespace

import pytest
import torch as th

from sb3_dqnplus import AccelerationConfig, DQNPlus
from sb3_dqnplus.acceleration import threads
from tests.toys import IMAGE, Counter, Noise, small_model, stop_at


@pytest.fixture(autouse=True)
def four_idle_cores(monkeypatch):
    """A machine whose clock and load the test moves by hand."""
    machine = SimpleNamespace(now=0.0, idle=0.0, n_cores=4, n_free=4)

    def sleep(seconds):
        machine.now += seconds
        machine.idle += seconds * machine.n_free

    machine.sleep = sleep
    monkeypatch.setattr(
        threads, "time", SimpleNamespace(monotonic=lambda: machine.now, process_time=lambda: 0, sleep=sleep)
    )
    monkeypatch.setattr(threads.machine, "idle_seconds", lambda: machine.idle)
    monkeypatch.setattr(threads.machine, "usable_cores", lambda: machine.n_cores)
    monkeypatch.setattr(threads, "THREADS_AT_IMPORT", 4)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    original = th.get_num_threads()
    th.set_num_threads(4)
    yield machine
    th.set_num_threads(original)


def threads_while_learning(model):
    seen = set()
    model.learn(8, lambda *_: seen.add(th.get_num_threads()) or True)
    return seen.pop()


def test_small_networks_get_one_thread_and_the_setting_is_restored():
    assert threads_while_learning(small_model(Counter())) == 1
    assert th.get_num_threads() == 4
    assert threads_while_learning(small_model(Noise(IMAGE), "CnnPolicy", batch_size=32)) == 4
    with pytest.raises(ZeroDivisionError):
        small_model(Counter()).learn(8, lambda *_: 1 / 0)
    assert th.get_num_threads() == 4


def test_a_users_choice_is_respected(monkeypatch):
    assert threads_while_learning(small_model(Counter(), n_threads=2)) == 2
    assert threads_while_learning(small_model(Counter(), accelerate=False)) == 4
    th.set_num_threads(3)
    assert threads_while_learning(small_model(Counter())) == 3
    th.set_num_threads(4)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert threads_while_learning(small_model(Counter())) == 4


def test_a_containers_quota_is_the_most(four_idle_cores):
    four_idle_cores.n_cores = 2
    assert threads_while_learning(small_model(Noise(IMAGE), "CnnPolicy")) == 2


def test_threads_follow_the_free_cores(four_idle_cores):
    budget = threads.ThreadBudget(AccelerationConfig())
    with budget.applied(is_small=False, uses_numpy=False, must_be_steady=False):
        for four_idle_cores.n_free, expected in [(2.1, 2), (0.2, 1), (7, 4)]:
            four_idle_cores.sleep(2)
            budget.adjust()
            assert th.get_num_threads() == expected


def test_a_core_that_actors_partly_use_is_left_to_them(four_idle_cores):
    budget = threads.ThreadBudget(AccelerationConfig())
    with budget.applied(is_small=False, uses_numpy=False, must_be_steady=True, has_actors=True):
        for four_idle_cores.n_free, expected in [(1.7, 1), (2.95, 3)]:
            four_idle_cores.sleep(2)
            budget.adjust()
            assert th.get_num_threads() == expected


def test_a_run_with_checkpoints_keeps_one_number_of_threads(four_idle_cores, tmp_path):
    four_idle_cores.n_free = 3
    small_model(Noise(IMAGE), "SmallCnnPolicy", checkpoint_dir=tmp_path).learn(8, stop_at(4))
    four_idle_cores.n_free, seen = 1, set()
    DQNPlus.resume(tmp_path, Noise(IMAGE), lambda *_: seen.add(th.get_num_threads()) or True)
    assert seen == {3}
