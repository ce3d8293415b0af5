"""The experiments behind docs/results.md. Each writes a file in docs/data."""
