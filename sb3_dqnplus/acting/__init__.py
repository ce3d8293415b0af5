"""The actor: from observations to actions. It knows nothing of replay or of the optimizer."""
