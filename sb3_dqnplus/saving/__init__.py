"""Saving, loading and resuming a model and its run."""
