"""Python's fork server imports this once, so that actors start at once and share the memory of their libraries."""

import os

import numpy as np
import torch._dynamo  # noqa: F401  (torch would import it for an actor's first step, which takes a second)

# The user's own processes come from the same server, and must not all draw the same numbers.
os.register_at_fork(after_in_child=np.random.seed)
