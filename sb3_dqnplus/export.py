"""Writes the greedy Q-network as ONNX."""

import copy
import logging
import os
import pickle
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_dqnplus import DQNPlus, files
from sb3_dqnplus.parts import join, split, split_space


class GreedyNetwork(nn.Module):
    """From observations as the env gives them, one input for each key, to Q-values and the best actions."""

    def __init__(self, model: DQNPlus, normalizer: VecNormalize | None) -> None:
        super().__init__()
        self.q_net = copy.deepcopy(model.q_net).cpu()
        self._keys, self._first_action = list(split_space(model.observation_space)), int(model.action_space.start)
        self._scaling = {}
        if normalizer is not None and normalizer.norm_obs:
            self._clip = float(normalizer.clip_obs)
            for key, statistics in split(normalizer.obs_rms).items():
                self._scaling[key] = th.tensor(statistics.mean), th.tensor(np.sqrt(statistics.var + normalizer.epsilon))

    def forward(self, inputs: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor]:
        parts = dict(zip(self._keys, inputs, strict=True))
        for key, (mean, deviation) in self._scaling.items():
            parts[key] = ((parts[key].double() - mean) / deviation).float().clamp(-self._clip, self._clip)
        q_values = self.q_net(join(parts))
        return q_values, q_values.argmax(dim=1) + self._first_action


def export(model: DQNPlus, path: str | os.PathLike, normalizer: VecNormalize | None = None) -> None:
    """Write one file, with a free batch size and the outputs "q_values" and "actions".

    :param normalizer: Its statistics are built in. By default, it is that of the model's env, if there is one.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ImportError('Exporting needs the `export` extra: pip install "sb3_dqnplus[export]"')
    if normalizer is None:
        normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != model.observation_space:
        raise ValueError(f"The VecNormalize statistics are not those of {model.observation_space}.")
    spaces: Any = split_space(model.observation_space)
    # A batch of one would be taken for a fixed size.
    examples = [th.from_numpy(np.zeros((2, *part.shape), part.dtype)) for part in spaces.values()]

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exporter_log = logging.getLogger("torch.onnx")
    level, batch = exporter_log.level, th.export.Dim("batch")
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They speak of torch's own internals.
            th.onnx.export(
                GreedyNetwork(model, normalizer).eval(),
                (examples,),
                path,
                input_names=["observations" if key is None else str(key) for key in spaces],
                output_names=["q_values", "actions"],
                dynamic_shapes=([{0: batch}] * len(examples),),
                dynamo=True,
                external_data=False,
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)


def export_file(model_path: str, path: str, normalizer_path: str | Path | None = None) -> str:
    """Export a saved model, and say what was written."""
    source = files.located(model_path, "zip")
    if Path(path).suffix.lower() == ".zip" or Path(path).resolve() == source.resolve():
        raise ValueError(f"The output must not be a model's name, like {path}: give MODEL.zip, then OUT.onnx.")
    model, normalizer = DQNPlus.load(source, device="cpu"), None
    # The zoo keeps them with the run's settings.
    beside = [path.with_name("vecnormalize.pkl") for path in source.parent.glob("*/args.yml")]
    if normalizer_path := normalizer_path or next(filter(Path.exists, beside), None):
        with files.reading(normalizer_path, "VecNormalize"), open(normalizer_path, "rb") as file:
            if not isinstance(normalizer := pickle.load(file), VecNormalize):
                raise TypeError(f"it holds a {type(normalizer).__name__}")
    export(model, path, normalizer)
    return f"Wrote {path}" + (f", with the statistics of {normalizer_path} built in" if normalizer_path else "")
