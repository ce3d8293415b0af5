from types import SimpleNamespace

import pytest
import torch as th

from sb3_dqnplus.running import threads
from tests.toys import IMAGE, Counter, Noise, small_model


@pytest.fixture
def four_idle_cores(monkeypatch):
    """A machine whose clock and load the test moves by hand."""
    machine = SimpleNamespace(now=0.0, idle=0.0)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: machine.now, process_time=lambda: 0))
    monkeypatch.setattr(threads.psutil, "cpu_times", lambda: machine)
    monkeypatch.setattr(th, "get_num_interop_threads", lambda: 4)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    th.set_num_threads(4)
    return machine


def threads_while_learning(model):
    seen = set()
    model.learn(8, lambda *_: seen.add(th.get_num_threads()) or True)
    return seen.pop()


@pytest.mark.usefixtures("four_idle_cores")
def test_small_networks_get_one_thread_and_the_setting_is_restored():
    assert threads_while_learning(small_model(Counter())) == 1
    assert th.get_num_threads() == 4
    assert threads_while_learning(small_model(Noise(IMAGE), "CnnPolicy", batch_size=32)) == 4
    with pytest.raises(ZeroDivisionError):
        small_model(Counter()).learn(8, lambda *_: 1 / 0)
    assert th.get_num_threads() == 4


@pytest.mark.usefixtures("four_idle_cores")
def test_a_users_choice_is_respected(monkeypatch):
    assert threads_while_learning(small_model(Counter(), n_threads=2)) == 2
    th.set_num_threads(3)
    assert threads_while_learning(small_model(Counter())) == 3
    th.set_num_threads(4)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert threads_while_learning(small_model(Counter())) == 4


def test_threads_follow_the_free_cores(four_idle_cores):
    budget = threads.ThreadBudget()
    with budget.applied(None, work=10**9):
        for free_cores, expected in [(2.1, 2), (0.2, 1), (7, 4)]:
            four_idle_cores.now += 2
            four_idle_cores.idle += 2 * free_cores
            budget.adjust()
            assert th.get_num_threads() == expected
