"""Notices when returns pile up on the edge of the categorical head's support."""

import warnings

from sb3_dqnplus.networks.heads import CategoricalHead, Head

MOST_CUT_OFF = 0.03  # Of the support's width.
SMOOTHING = 0.01


class SupportWatch:
    def __init__(self) -> None:
        self._cut_off, self._has_warned = 0.0, False

    def note(self, cut_off: float, head: Head) -> None:
        self._cut_off += SMOOTHING * (cut_off - self._cut_off)
        if self._has_warned or head.fits_support or not isinstance(head, CategoricalHead):
            return
        if self._cut_off > MOST_CUT_OFF * (head.high - head.low):
            self._has_warned = True
            warnings.warn(
                f"Returns reach beyond `support=({head.low:g}, {head.high:g})`, so the categorical head learns wrong "
                "values. Widen `support`, set `reward_clip`, or use `head='quantile'`, which has no edges.",
                RuntimeWarning,
                stacklevel=2,
            )
