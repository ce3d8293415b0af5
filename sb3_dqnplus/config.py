"""Typed settings, grouped by the part that owns them. Each check stands here, once.

A part and its model hold the same config object, so a change through either is seen by both. The docstring of
`DQNPlus` says what each setting means. These defaults are a part's own, and `defaults.py` has those that a model
works out from its env and its other arguments.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self, get_type_hints, override

from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_dqnplus import arguments
from sb3_dqnplus.arguments import (
    FINITE_POSITIVE,
    FOLDER,
    FRACTION,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    RANGE,
    SWITCH,
    Rule,
    choice,
    code,
    count,
    number,
    switch,
)

TRICKS = (
    "tape",
    "channels_last",
    "bf16",
    "distinct_images",
    "fused_adam",
    "adam_kernel",
    "heap",
    "threads",
    "device",
)


def _setting(default: Any, rule: Rule) -> Any:
    return field(default=default, metadata={"rule": rule})


def _read_train_freq(value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) else (value, "step")
    unit = choice("step", "episode").read(getattr(unit, "value", unit))
    return TrainFreq(count(1).read(frequency), TrainFrequencyUnit(unit))


def _read_tricks(value: Any) -> tuple[str, ...]:
    return tuple(map(choice(*TRICKS).read, value.split(",") if isinstance(value, str) else value))


def clean(name: str, value: Any) -> Any:
    """`value` as the setting `name` holds it, or a ValueError that says what the setting allows."""
    return arguments.clean(name, value, RULES[name])


@dataclass
class Config:
    """Checks each value as it is set."""

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        self.update(**{name: value})

    def update(self, **settings: Any) -> None:
        """Set all of `settings`, or none if one is refused."""
        if unknown := settings.keys() - self.__dataclass_fields__.keys():
            raise ValueError(f"Unknown settings {sorted(unknown)}: choose from {list(self.__dataclass_fields__)}.")
        vars(self).update({name: clean(name, value) for name, value in settings.items()})

    @classmethod
    def of_clean(cls, settings: dict[str, Any]) -> Self:
        """Take this group's share of `settings` that have been checked already."""
        config = object.__new__(cls)
        vars(config).update({name: settings[name] for name in cls.__dataclass_fields__})
        return config


@dataclass
class NetworkConfig(Config):
    """The shape of the Q-network. It cannot change, as the weights would lose their meaning."""

    dueling: bool = _setting(True, SWITCH)
    head: str | Callable[..., Any] = _setting(
        "scalar", choice("scalar", "categorical", "quantile", "implicit") | code("a Head class")
    )
    n_atoms: int = _setting(1, count(1))
    support: tuple[float, float] | None = _setting(None, RANGE | NONE)
    noisy: bool = _setting(False, SWITCH)
    noisy_std: float = _setting(0.5, FINITE_POSITIVE)
    layer_norm: bool | str = _setting(False, SWITCH | choice("torch_activations"))
    auto_scale: bool = _setting(False, SWITCH)
    hidden_size: int = _setting(64, count(1))
    branching: bool = _setting(False, SWITCH)
    recall_actions: bool = _setting(False, SWITCH)
    predict_rewards: bool = _setting(False, SWITCH)

    @override
    def update(self, **settings: Any) -> None:
        for name in settings.keys() & vars(self):
            if clean(name, settings[name]) != (built := getattr(self, name)):
                raise ValueError(
                    f"`{name}` must stay {built!r}, as the network was built so. "
                    f"For `{name}={settings[name]!r}`, make a new model."
                )
        super().update(**settings)


@dataclass
class ActorConfig(Config):
    """How actions depart from the greedy ones."""

    exploration: Any = _setting(
        "ez_greedy",
        choice("ez_greedy", "epsilon_greedy", "boltzmann")
        | code("an Exploration, its class", lambda value: callable(value) or hasattr(value, "choose")),
    )


@dataclass
class ReplayConfig(Config):
    """How transitions are sampled. No stored transition depends on these, so they can change at any time."""

    n_steps: int = _setting(5, count(1))
    cut_returns: bool = _setting(False, SWITCH)
    gamma: float = _setting(0.99, FRACTION)
    reward_clip: float | None = _setting(None, POSITIVE | switch("True or False", 1.0, None) | NONE)
    prioritized: bool | str | Callable[..., Any] = _setting(
        True, SWITCH | choice("proportional", "rank", "greedy") | code("a Sampler class")
    )
    per_alpha: float = _setting(0.6, NON_NEGATIVE)
    per_beta: float = _setting(0.4, FRACTION)
    per_eps: float = _setting(1e-6, NON_NEGATIVE)
    greedy_fraction: float = _setting(0.6, FRACTION)
    sequence_length: int | None = _setting(None, count(1) | NONE)
    burn_in: int = _setting(8, count(0))


@dataclass
class LossConfig(Config):
    """What the loss of a batch is."""

    double_q: bool = _setting(True, SWITCH)
    loss: str | Callable[..., Any] = _setting("mse", choice("huber", "mse") | code("a function"))
    extra_loss: Callable[..., Any] | None = _setting(None, NONE | code("a function"))
    munchausen: bool = _setting(False, SWITCH)
    munchausen_alpha: float = _setting(0.9, FRACTION)
    munchausen_temperature: float | None = _setting(None, FINITE_POSITIVE | NONE)
    munchausen_clip: float | None = _setting(
        None, number("a finite number of at most 0", lambda clip: -math.inf < clip <= 0) | NONE
    )
    random_shift: int = _setting(0, count(0) | switch("True or False", 4, 0))


@dataclass
class LearnerConfig(LossConfig):
    """The loss, and how the two networks move by it."""

    max_grad_norm: float = _setting(10, POSITIVE)
    tau: float = _setting(0.005, FRACTION)
    target_update_interval: int = _setting(1, count(1))


@dataclass
class AccelerationConfig(Config):
    """Which speed tricks may be used."""

    accelerate: bool | tuple[str, ...] = _setting(True, SWITCH | Rule(f"some of {TRICKS}", _read_tricks))
    precision: str = _setting("auto", choice("auto", "fp32", "bf16"))
    compile: bool = _setting(False, SWITCH)
    n_threads: int | None = _setting(None, count(1) | NONE)

    def uses(self, trick: str) -> bool:
        return self.accelerate if isinstance(self.accelerate, bool) else trick in self.accelerate


@dataclass
class TrainingConfig(Config):
    """The loop's own settings: its pace, its schedules and its checkpoints."""

    learning_rate: float | Schedule = _setting(1e-3, NON_NEGATIVE | code("a schedule"))
    lr_cooldown: float = _setting(0.0, FRACTION)
    gamma_warmup: float | None = _setting(None, FRACTION | NONE)
    buffer_size: int = _setting(1_000_000, count(1))
    learning_starts: int = _setting(100, count(0))
    batch_size: int = _setting(128, count(1))
    train_freq: Any = _setting(
        4, Rule("a whole number of at least 1, alone or paired with 'step' or 'episode'", _read_train_freq)
    )
    gradient_steps: int = _setting(1, count(-1))
    replay_ratio: float | None = _setting(None, FINITE_POSITIVE | NONE)
    optimize_memory_usage: bool = _setting(False, SWITCH)
    exploration_fraction: float = _setting(0.3, NON_NEGATIVE)
    exploration_initial_eps: float = _setting(1.0, FRACTION)
    exploration_final_eps: float = _setting(0.01, FRACTION)
    exploration_steps: int | None = _setting(None, count(1) | NONE)
    exploration_schedule: Any = _setting(None, NONE | code("a schedule"))
    explore_until_reward: bool = _setting(False, SWITCH)
    use_masking: bool = _setting(True, SWITCH)
    n_actors: int = _setting(0, count(0))
    actor_backend: str = _setting("processes", choice("processes", "ray"))
    actor_options: dict[str, Any] | None = _setting(None, NONE | Rule("a dict", dict))
    actor_timeout: float = _setting(300.0, POSITIVE)
    checkpoint_dir: str | os.PathLike | None = _setting(None, NONE | FOLDER)
    checkpoint_interval: int | None = _setting(None, count(1) | NONE)
    auto_resume: bool = _setting(False, SWITCH)
    seed: int | None = _setting(
        None, number("a whole number from 0 to 2**32 - 1", lambda seed: 0 <= seed < 2**32 and seed % 1 == 0, int) | NONE
    )
    _stats_window_size: int = _setting(100, count(0) | NONE)


class Settings(NamedTuple):
    """All of a model's settings."""

    network: NetworkConfig
    actor: ActorConfig
    replay: ReplayConfig
    learner: LearnerConfig
    acceleration: AccelerationConfig
    training: TrainingConfig

    @classmethod
    def of_clean(cls, settings: dict[str, Any]) -> Self:
        return cls._make(group.of_clean(settings) for group in _GROUPS)

    def by_name(self) -> dict[str, Any]:
        return {name: value for config in self for name, value in vars(config).items()}


_GROUPS: list[type[Config]] = list(get_type_hints(Settings).values())
RULES: dict[str, Rule] = {each.name: each.metadata["rule"] for group in _GROUPS for each in fields(group)}


class _Setting:
    """A model's attribute that reads and writes its owner's value, once the model has been set up.

    SB3's `save` and `load` go straight to `vars(model)`, so the value as last given is also left there.
    """

    def __init__(self, name: str, place: int) -> None:
        self._name, self._place = name, place

    def __get__(self, model: Any, _: type | None = None) -> Any:
        if model is None:
            return self
        if model._settings is None:
            return vars(model).get(self._name)
        return getattr(model._settings[self._place], self._name)

    def __set__(self, model: Any, value: Any) -> None:
        if model._settings is not None:
            value = model._change_setting(self._place, self._name, value)
        vars(model)[self._name] = value


def with_settings_as_attributes[T: type](model_class: T) -> T:
    """Make each setting an attribute of the model, as SB3's are."""
    for place, group in enumerate(_GROUPS):
        for name in group.__dataclass_fields__.keys() - vars(model_class):
            setattr(model_class, name, _Setting(name, place))
    return model_class
