"""What `-optimize` searches. It leaves alone the network's size, and how many updates a run makes."""

from collections.abc import Iterable
from typing import Any

import optuna

from sb3_dqnplus.config import clean
from sb3_dqnplus.defaults import OVERRULED
from sb3_dqnplus.networks.policies import COUNTERPARTS, DQNPlusPolicy
from sb3_dqnplus.replay import adapter

SWITCH = [False, True]


def fixed_names(recipe: dict[str, Any], chosen: Iterable[str], has_images: bool) -> list[str]:
    """The arguments not to search: those that the user has `chosen`, and those that the recipe cannot honour."""
    fixed, policy = set(chosen), recipe["policy"]
    # A recipe's own classes and functions are what its study is about.
    fixed |= {
        name
        for name in recipe.keys() & {"head", "prioritized", "loss"}
        if recipe[name] and callable(clean(name, recipe[name]))
    }
    if callable(clean("loss", recipe.get("loss", "mse"))):
        fixed.add("head")
    if recipe.get("exploration_schedule"):
        fixed |= {"exploration_fraction", "exploration_final_eps"}
    if recipe.get("exploration_steps"):
        fixed.add("exploration_fraction")
    if not has_images:
        fixed.add("random_shift")
    if recipe.get("replay_buffer_class") and not adapter.is_ours(recipe["replay_buffer_class"]):
        fixed |= {"n_steps", "prioritized"}
    if isinstance(policy, type) and not issubclass(COUNTERPARTS.get(policy, policy), DQNPlusPolicy):
        fixed |= {"dueling", "head", "noisy", "layer_norm"}
    if "noisy" in fixed and clean("noisy", recipe.get("noisy", False)):
        fixed |= {"exploration_fraction", "exploration_final_eps"}
    if "head" in fixed and clean("head", recipe.get("head", "scalar")) != "scalar":
        fixed.add("loss")
    fixed |= {name for cause in fixed & {"learning_rate", "n_steps"} for name in OVERRULED[cause]}
    if "target_update_interval" in fixed:
        fixed.add("tau")
    if fixed & {"n_atoms", "support"} or ("gamma" in fixed and float(recipe["gamma"]) == 1):
        fixed.add("head")
    return sorted(fixed)


def sample(trial: optuna.Trial) -> dict[str, Any]:
    """Arguments for DQNPlus. One that a sampled switch makes pointless is not sampled."""
    fixed = trial.user_attrs.get("fixed", ())

    def choose(name: str, choices: list[Any]) -> Any:
        return None if name in fixed else trial.suggest_categorical(name, choices)

    def between(name: str, low: float, high: float, log: bool = True) -> None:
        if name not in fixed:
            trial.suggest_float(name, low, high, log=log)

    between("learning_rate", 3e-5, 5e-3)
    choose("lr_cooldown", [0.0, 1.0])
    between("tau", 2e-4, 5e-2)
    choose("gamma", [0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999])
    choose("batch_size", [32, 64, 128, 256])
    choose("n_steps", [1, 3, 5, 10])
    for name in ("cut_returns", "double_q", "dueling", "layer_norm", "munchausen", "random_shift"):
        choose(name, SWITCH)
    if choose("head", ["scalar", "categorical", "quantile", "implicit"]) in ("scalar", None):
        choose("loss", ["huber", "mse"])
    if choose("prioritized", [False, "proportional", "rank", "greedy"]) in ("proportional", "rank"):
        between("per_alpha", 0.3, 0.9, log=False)
        between("per_beta", 0.2, 1.0, log=False)
    if not choose("noisy", SWITCH):
        between("exploration_fraction", 0.02, 0.5)
        between("exploration_final_eps", 0.005, 0.2)
    return as_arguments(trial.params)


def as_arguments(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters, and what they must override in a recipe to mean what they say."""
    arguments = dict(sampled_params)
    if "tau" in arguments:
        arguments["target_update_interval"] = 1
    return arguments
