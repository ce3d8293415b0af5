"""Action masks that are part of the observation, as in PettingZoo."""

import math
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dqnplus.spaces.actions import EnvActions
from sb3_dqnplus.spaces.branches import joined
from sb3_dqnplus.spaces.observations import split, split_space

MASK_KEY = "action_mask"


class ObservedMasks:
    """Reads them from plain observations. They may have any shape, come part by part, or be stacked with the frames."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        parts = split_space(observation_space)
        shapes = {key: part.shape for key, part in parts.items() if str(key).split("/")[0] == MASK_KEY}
        n_flags = EnvActions(action_space).n_flags
        self._n_frames, n_spare = divmod(sum(map(math.prod, shapes.values())), n_flags)
        # Either way of stacking then leaves the newest frame's flags last.
        are_in_order = self._n_frames == 1 or all(
            len(each) == 1 or each[0] == self._n_frames for each in shapes.values()
        )
        self._shapes = shapes if self._n_frames and not n_spare and are_in_order else {}
        if shapes and not self._shapes:
            warnings.warn(
                f"The observation's {MASK_KEY!r} is not obeyed, as it is not one flag for each of {n_flags} choices.",
                stacklevel=2,
            )

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def read(self, observations: Any) -> Any:
        """(B, M) for arrays or tensors, with B = 1 for one observation. None if they do not fit the space."""
        if not self._shapes or not self._shapes.keys() <= split(observations).keys():
            return None
        newest = []
        for key, shape in self._shapes.items():
            flags = observations[key] if hasattr(observations[key], "reshape") else np.asarray(observations[key])
            newest.append(flags.reshape(-1, self._n_frames, math.prod(shape) // self._n_frames)[:, -1])
        return joined(newest) > 0  # VecNormalize keeps a 1 above 0, and a 0 not.

    def added_to(self, batch: Any) -> Any:
        """`batch` with only those actions legal that both its own masks, if any, and its observations allow."""
        masks, next_masks = self.read(batch.observations), self.read(batch.next_observations)
        if batch.masks is None:
            return batch._replace(masks=masks, next_masks=next_masks)
        return batch._replace(masks=masks & batch.masks, next_masks=next_masks & batch.next_masks)
