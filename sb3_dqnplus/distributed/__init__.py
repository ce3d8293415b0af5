"""Actors that run in other processes, here or on a Ray cluster. They know nothing of replay or of the learner."""
