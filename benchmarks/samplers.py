"""The speed of prioritized sampling alone."""

from typing import Any

import numpy as np

from benchmarks.harness import MICRO, seconds_per_call


def our_sampler(kind: str, n_rows: int) -> Any:
    import sb3_dqnplus

    sampler = getattr(sb3_dqnplus, kind)(n_rows, np.random.default_rng(0), sb3_dqnplus.ReplayConfig())
    sampler.add(n_rows)
    return lambda count: sampler.draw(count, 0.4)[0], sampler.update


def draw_and_update(make_sampler: Any) -> dict[str, float]:
    rng, rows = np.random.default_rng(0), {}
    for n_rows in (10_000, 1_000_000, 10_000_000):
        draw, update = make_sampler(n_rows)
        update(np.arange(n_rows), rng.exponential(size=n_rows))
        for count in (32, 256):

            def cycle(count: int = count, draw: Any = draw, update: Any = update) -> None:
                update(draw(count), rng.exponential(size=count))

            rows[f"{n_rows:,} rows, batch {count}"] = MICRO * seconds_per_call(cycle, 0.5)
    return rows
