"""What a run needs around the update: its loop, its envs' masks and state, its threads and its checkpoints."""
