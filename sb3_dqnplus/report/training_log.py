"""The public path of the callback that writes the logs from which a report is drawn."""

from sb3_dqnplus.runs.training_log import TrainingLog

__all__ = ["TrainingLog"]
