"""Writes the greedy Q-network as ONNX."""

import copy
import logging
import os
import pickle
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any, override

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_dqnplus.dqn_plus import DQNPlus
from sb3_dqnplus.formats import files
from sb3_dqnplus.networks.memory import recalling
from sb3_dqnplus.networks.policies import chooses_by_argmax
from sb3_dqnplus.saving import normalization
from sb3_dqnplus.spaces.observations import join, split, split_space

OUTPUTS = ["q_values", "actions"]
MASKS, STATE, NEXT_STATE = "action_masks", "state", "next_state"


def _inputs(model: DQNPlus) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and type of each input, less its batch axis. The parts of an observation come first."""
    actor, inputs = model.actor, {}
    taken = {*OUTPUTS, MASKS, *([STATE, NEXT_STATE] if actor.core else [])}
    for key, part in split_space(model.observation_space).items():
        if (leaf := model._layout and model._layout.leaves[key]) and leaf.plain_space is not leaf.space:
            key, part = leaf.name or None, leaf.space
        inputs["observations" if key is None else f"observed_{key}" if key in taken else str(key)] = (
            part.shape,
            part.dtype,
        )
    if model._learns_with_masks and model.use_masking:
        inputs[MASKS] = (actor.codec.n_flags,), np.dtype(bool)
    if actor.core:
        inputs[STATE] = (actor.core.state_size,), np.dtype(np.float32)
    return inputs


def _observation_scaling(model: DQNPlus, normalizer: VecNormalize | None) -> normalization.Scaling | None:
    scaling = normalization.latest(model) if normalizer is None else normalization.scaling_of(normalizer)
    return scaling if scaling and scaling["norm_obs"] else None


class GreedyNetwork(nn.Module):
    """From observations, one input for each part, and any masks and state, to Q-values, actions and the next state."""

    def __init__(self, model: DQNPlus, scaling: dict[str, Any] | None) -> None:
        super().__init__()
        self.policy = copy.deepcopy(model.actor).policy.cpu()
        self._keys, self._codec = list(split_space(model.observation_space)), model.actor.codec.on(th.device("cpu"))
        self._names, self._masks_in = list(_inputs(model)), model._masks_in
        self._leaves = model._layout.leaves if model._layout else {}
        self._has_own_rule = not chooses_by_argmax(self.policy)
        self._scaling = {}
        if scaling:
            self._clip = float(scaling["clip_obs"])
            for key, moments in split(scaling["obs_rms"]).items():
                self._scaling[key] = th.tensor(moments.mean), th.tensor(np.sqrt(moments.var + scaling["epsilon"]))

    @override
    def forward(self, inputs: list[th.Tensor]) -> tuple[th.Tensor, ...]:
        parts = dict(zip(self._keys, inputs, strict=False))
        others = dict(zip(self._names[len(parts) :], inputs[len(parts) :], strict=True))
        parts |= {key: leaf.to_plain(parts[key]) for key, leaf in self._leaves.items()}
        masks = self._codec.to_choice_masks(others[MASKS] if MASKS in others else self._masks_in(parts))
        for key, (mean, deviation) in self._scaling.items():
            parts[key] = ((parts[key].double() - mean) / deviation).float().clamp(-self._clip, self._clip)
        if STATE not in others:
            return self._decide(parts, masks)
        with recalling(others[STATE]) as memory:
            q_values, actions = self._decide(parts, masks)
        core: Any = self.policy.q_net.core
        return q_values, actions, core.packed_after(memory.next_states, self._codec.to_choices(actions))

    def _decide(self, parts: dict[Any, th.Tensor], masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        q_values = self.policy.q_net(join({key: part.clone() for key, part in parts.items()}))
        choices = self._codec.best(q_values if masks is None else q_values.where(masks, -th.inf))
        if self._has_own_rule:
            own = self._codec.to_choices(self.policy._predict(join(parts), deterministic=True))
            choices = own if masks is None else own.where(masks.gather(1, own), choices)
        return q_values, self._codec.to_actions(choices)


def export(model: DQNPlus, path: str | os.PathLike, normalizer: VecNormalize | None = None) -> None:
    """Write one file, with a free batch size and the outputs "q_values", "actions", and with memory "next_state".

    :param normalizer: Its statistics are built in. By default, those that the model learned with are.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ImportError("Exporting needs the `export` extra: pip install onnx onnxscript")
    if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != model.observation_space:
        raise ValueError(f"The VecNormalize statistics are not those of {model.observation_space}.")
    scaling, inputs = _observation_scaling(model, normalizer), _inputs(model)
    # A batch of one would be taken for a fixed size.
    examples = [th.from_numpy(np.zeros((2, *shape), dtype)) for shape, dtype in inputs.values()]

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exporter_log = logging.getLogger("torch.onnx")
    level, batch = exporter_log.level, th.export.Dim("batch")
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They speak of torch's own internals.
            th.onnx.export(
                GreedyNetwork(model, scaling).eval(),
                (examples,),
                path,
                input_names=list(inputs),
                output_names=OUTPUTS + [NEXT_STATE] * bool(model.actor.core),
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
    model, normalizer = DQNPlus.load_to_play(source), None
    if not normalizer_path and not _observation_scaling(model, None):
        # A model of SB3's DQN holds no statistics, but the zoo keeps them with its run's settings.
        beside = [args.with_name("vecnormalize.pkl") for args in source.parent.glob("*/args.yml")]
        normalizer_path = next(filter(Path.exists, beside), None)
    if normalizer_path:
        with files.reading(normalizer_path, "VecNormalize"), open(normalizer_path, "rb") as file:
            if not isinstance(normalizer := pickle.load(file), VecNormalize):
                raise TypeError(f"it holds a {type(normalizer).__name__}")
    export(model, path, normalizer)
    inputs = [
        f"  {name}: {dtype} ({', '.join(map(str, ('batch', *shape)))})"
        for name, (shape, dtype) in _inputs(model).items()
    ]
    is_scaled = _observation_scaling(model, normalizer)
    return "\n".join([f"Wrote {path}{', with VecNormalize built in' * bool(is_scaled)}. Its inputs:", *inputs])
