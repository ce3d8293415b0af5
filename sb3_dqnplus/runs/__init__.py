"""A run and its folder: checkpoints, settings, logs, evaluations and the best model, for Python and the zoo alike."""
