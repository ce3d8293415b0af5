"""How well the bare defaults learn: `python -m benchmarks.suite --help`."""
