"""Loading a model: decoding its attributes safely, bringing them up to date, and laying the user's over them."""

import base64
import inspect
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_zip_file, recursive_setattr
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import defaults, generators
from sb3_dqnplus.config import RULES, NetworkConfig, clean
from sb3_dqnplus.formats import files, migrations, pickles
from sb3_dqnplus.saving import normalization, optimizers

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus

# Giving one of these asks for its schedule to start again.
FIRST_VALUES = {"exploration_initial_eps": "epsilon", "exploration_schedule": "epsilon", "per_beta": "beta"}
# Setting up a model makes these anew.
REBUILT = ("lr_schedule", "batch_norm_stats", "batch_norm_stats_target")
# Attributes that follow from a model's arguments and its env, under other names.
OF_THE_SCRIPT = ("policy_class", "observation_space", "action_space", "n_envs", "_zoo_run_id")
WERE_LEFT_OUT = ("_tau_is_default", "_buffer_size_is_default")


def attributes_of_parts(model: DQNPlus) -> dict[str, Any]:
    """What SB3's `save` must find among the model's attributes, beside the policy and its optimizer."""
    exploration = model.actor.exploration
    # SB3 would write a dict as JSON, which turns its keys into text.
    exploration_state = SimpleNamespace(kind=type(exploration).__qualname__, state=exploration.state_dict())
    states = {
        "progress": model._progress.state_dict(),
        "steps_since_target_update": model.learner.steps_since_target_update,
    }
    return model._settings.by_name() | {
        "format_version": migrations.MODEL_VERSION,
        "_part_states": states,
        "_exploration_state": exploration_state if exploration_state.state else None,
        "_saved_scaling": normalization.latest(model),
        "_optimizer_layout": optimizers.layout_to_save(model.learner.policy),
    }


def load[T: DQNPlus](
    cls: type[T], sb3_load: Callable[..., T], path: Any, custom_objects: Any, overrides: dict[str, Any]
) -> T:
    """SB3's own `load` builds the model, and is handed every attribute ready decoded."""
    blank = vars(cls(policy=DQNPolicy, env=None, _init_setup_model=False))  # type: ignore[arg-type]
    if unknown := overrides.keys() - blank.keys() - _argument_names(cls):
        raise ValueError(f"{cls.__name__} has no arguments named {sorted(unknown)}.")
    if not isinstance(custom_objects or {}, dict):
        raise ValueError(f"`custom_objects` must be a dict, not {custom_objects!r}.")
    if "stats_window_size" in overrides:
        overrides["_stats_window_size"] = overrides.pop("stats_window_size")
    path = files.located(path, "zip")
    saved = files.checked_attributes(path)
    with files.reading(path, "model"):
        unused = {*REBUILT, *["exploration_schedule"] * (migrations.model_version(saved) < 3)}
        # Scripts for SB3 pass dummies for what it cannot decode and then rebuilds.
        unused |= {name for name in ["exploration_schedule"] if saved.get(name) is None}
        replaced = {name: value for name, value in (custom_objects or {}).items() if name in saved.keys() - unused}
        skipped = unused | replaced.keys() | overrides.keys() - {"policy_kwargs", *vars(NetworkConfig())}
        attributes = migrations.upgraded_model(_decoded(saved, skipped, files.saving_python(path), blank) | replaced)
    _require_dqn(attributes["policy_class"], path)
    _require_same_network(attributes, overrides, path)
    if "replay_buffer_class" in overrides and "format_version" not in saved:
        attributes["prioritized"] = None

    attributes |= defaults.outdated_by(replaced | overrides, attributes)
    attributes["_loaded_optimizer"] = attributes.get("_optimizer_layout")
    added = {name: attributes[name] for name in attributes.keys() - saved}
    with generators.left_as_they_were():
        model = sb3_load(path, custom_objects=attributes, **added | overrides)
    _restore_parts(model, overrides, replaced)
    normalization.hand_over(model)
    return model


def read_attributes(model: DQNPlus, path: files.Source) -> dict[str, Any]:
    """Those saved at `path`, by a model like `model`."""
    saved = files.checked_attributes(path)
    with files.reading(path, "model"):
        return migrations.upgraded_model(_decoded(saved, {*REBUILT}, files.saving_python(path), vars(model)))


def load_into(
    model: DQNPlus, path: files.Source, attributes: dict[str, Any], kept: Collection[str], with_optimizer: bool = True
) -> None:
    """Give `model` all that was learned and counted. Its settings stay its own, as do the attributes in `kept`."""
    own = {*RULES, *_argument_names(type(model)), *REBUILT, *OF_THE_SCRIPT, *WERE_LEFT_OUT, *kept}
    vars(model).update({name: value for name, value in attributes.items() if name not in own})
    _, parameters, variables = load_from_zip_file(path, load_data=False, device=model.device)
    if with_optimizer:
        optimizers.rebuild(model.learner.policy, attributes.get("_optimizer_layout"))
    else:
        del parameters["policy.optimizer"]
    model.set_parameters(parameters, exact_match=with_optimizer, device=model.device)
    for name, variable in (variables or {}).items():
        if variable is not None:
            recursive_setattr(model, f"{name}.data", variable.data)
    _restore_parts(model, {}, dict.fromkeys(kept))


@cache
def _argument_names(cls: type) -> set[str]:
    return {name for each in cls.__mro__[: cls.__mro__.index(DQN)] for name in inspect.signature(each).parameters}


def _decoded(saved: dict[str, Any], skipped: set[str], python: str | None, defaults: dict[str, Any]) -> dict[str, Any]:
    attributes = {}
    for name, value in saved.items():
        if not (isinstance(value, dict) and ":serialized:" in value):
            attributes[name] = value
            continue
        attributes[name] = defaults.get(name)
        if name not in skipped:
            try:
                attributes[name] = pickles.loads(base64.b64decode(value[":serialized:"]), python, name)
            except ImportError as error:
                raise files.CannotLoadError(
                    f"its `{name}` needs code that cannot be imported ({error}). Run from a folder where it can be, "
                    f"or pass `custom_objects={{{name!r}: ...}}`."
                ) from error
            except (RuntimeError, TypeError, AttributeError) as error:  # SB3 carries on after these.
                message = f"Could not deserialize object {name}. Pass `custom_objects` to replace it. Cause: {error}"
                warnings.warn(message, stacklevel=4)
    return attributes


def _require_dqn(policy_class: Any, path: files.Source) -> None:
    if not (isinstance(policy_class, type) and issubclass(policy_class, DQNPolicy)):
        name = getattr(policy_class, "__module__", "") + "." + getattr(policy_class, "__name__", "")
        advice = "Load it with the algorithm that saved it."
        if ".qrdqn." in name:
            advice = "Load it with sb3-contrib's `QRDQN.load`, or train a DQNPlus with `head='quantile'`."
        raise ValueError(f"{path} is not a model of DQN or DQNPlus: its policy is {name}. {advice}")


def _require_same_network(saved: dict[str, Any], overrides: dict[str, Any], path: files.Source) -> None:
    """Weights of the right shape would load into another kind of head, and mean nothing there."""
    for name in overrides.keys() & vars(NetworkConfig()).keys() - {"noisy_std"}:
        built, wanted = clean(name, saved.get(name, getattr(NetworkConfig, name))), overrides.pop(name)
        if wanted is not None and _described(clean(name, wanted)) != _described(built):
            raise ValueError(f"`{name}` must be {built!r}, not {wanted!r}: the network in {path} was built so.")


def _described(value: Any) -> Any:
    """A class from a script comes back from a file as a copy."""
    value = getattr(value, "func", value)
    return True if value == "torch_activations" else getattr(value, "__qualname__", value)


def _restore_parts(model: DQNPlus, overrides: dict[str, Any], replaced: dict[str, Any]) -> None:
    attributes, given = vars(model), replaced | overrides
    for name in migrations.RETIRED_ATTRIBUTES:
        attributes.pop(name, None)
    if states := attributes.pop("_part_states", None):
        model._progress.load_state_dict(states["progress"])
        model.learner.steps_since_target_update = states["steps_since_target_update"]
    # Naming the same class again, as a zoo recipe does, keeps its state. An instance brings its own.
    exploration = attributes.pop("_exploration_state", None)
    if exploration and (
        "exploration" not in given or getattr(model.exploration, "__qualname__", 0) == exploration.kind
    ):
        model.actor.exploration.load_state_dict(exploration.state)
    model._owes_seeding, model._evaluated_as = True, None

    # Overrides mean what they would mean to the constructor.
    if "tau" in overrides:
        model._tau_is_default = overrides["tau"] is None
    elif overrides.get("target_update_interval") and model._tau_is_default:
        model._settings.learner.tau = 1.0
    for name in overrides.keys() & FIRST_VALUES:
        getattr(model._progress, FIRST_VALUES[name]).restart(model.num_timesteps)
    if "exploration_initial_eps" in replaced:
        model._progress.epsilon.restart(model.num_timesteps)
    if any(name.startswith("exploration_") for name in given) and "exploration_rate" not in given:
        with suppress(pickles.MissingCodeError):
            model._update_exploration_rate()


def require_same_shapes(policy: Any, weights: dict[str, Any]) -> None:
    """torch would copy all the weights that fit before it refused the others."""
    own = policy.state_dict()
    is_whole = "q_net_target" in {name.partition(".")[0] for name in weights}
    if is_whole and ("q_net.reward_layer.bias" in own) != (theirs := "q_net.reward_layer.bias" in weights):
        raise ValueError(f"These parameters are of a network with `predict_rewards={theirs}`. Build this model so too.")
    for name in sorted(own.keys() & weights):
        if own[name].shape != weights[name].shape:
            raise ValueError(
                f"These parameters are of another network: their {name} has shape {tuple(weights[name].shape)}, not "
                f"{tuple(own[name].shape)}. Build this model with the same network settings, which for SB3's DQN are "
                "in `PLAIN_DQN`, or use `DQNPlus.load`, which sets them by itself."
            )
