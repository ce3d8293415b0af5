import numpy as np
import pytest
import torch as th


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    np.random.seed(0)
    th.manual_seed(0)
    th.set_num_threads(1)
