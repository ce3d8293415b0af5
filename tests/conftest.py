import numpy as np
import pytest
import torch as th


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)
    th.manual_seed(0)
