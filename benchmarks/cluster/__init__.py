"""Runs on a Ray cluster of two hosts: `python -m benchmarks.cluster --help`."""
