"""Notices when returns pile up on the edge of the categorical head's support."""

import warnings

MOST_CUT_OFF = 0.03  # Of the support's width.
SMOOTHING = 0.01


class SupportWatch:
    def __init__(self, low: float, high: float) -> None:
        self._support = low, high
        self._cut_off, self._has_warned = 0.0, False

    def note(self, cut_off: float) -> None:
        self._cut_off += SMOOTHING * (cut_off - self._cut_off)
        low, high = self._support
        if self._cut_off > MOST_CUT_OFF * (high - low) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Returns reach beyond `support=({low:g}, {high:g})`, so the categorical head learns wrong values. "
                "Widen `support`, set `reward_clip`, or use `head='quantile'`, which has no edges.",
                RuntimeWarning,
                stacklevel=2,
            )
