"""Saves what a run has changed in its envs, and makes the same changes to envs that were built the same way."""
