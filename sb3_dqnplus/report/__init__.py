"""Figures of what an agent sees and learns, and a page that holds them. Only `training_log` runs during training."""
