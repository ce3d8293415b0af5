import signal

import numpy as np
import pytest
import torch as th


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)
    th.manual_seed(0)


@pytest.fixture
def _with_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
