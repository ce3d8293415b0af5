"""What runs in an actor's process: its own envs, and an `Actor` that steps them as it is asked."""

import os
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from threadpoolctl import threadpool_limits

from sb3_dqnplus.acting.actor import Actor
from sb3_dqnplus.saving.normalization import scaler_of
from sb3_dqnplus.spaces.observed_masks import ObservedMasks
from sb3_dqnplus.vec_envs import masks, monitors
from sb3_dqnplus.vec_envs.endings import Stepper

# A slow simulator's steps are sent as they come, and not held until a whole order is done.
SECONDS_FOR_AN_ORDER = 0.2


class Step(NamedTuple):
    """One step of an actor's vector env, never scaled. After the actor's first reset, only its end is known."""

    new_obs: Any
    new_masks: np.ndarray | None
    new_state: Any = None
    actions: Any = None
    rewards: Any = None
    dones: Any = None
    infos: Any = None


class Order(NamedTuple):
    """`actor` and `weights` are pickled once for all actors, and are None for one that has them already."""

    n_steps: int
    exploration_rate: float
    is_warm_up: bool
    actor: bytes | None = None
    weights: bytes | None = None


class Delivery(NamedTuple):
    """Each step is pickled as it is taken, since an env may reuse its arrays."""

    steps: list[bytes]
    busy_seconds: float = 0.0
    idle_seconds: float = 0.0


class Worker:
    """It holds nothing until `start`, so one that Ray has restarted cannot carry on unnoticed."""

    def handle(self, request: bytes) -> bytes:
        """Call the method that `request` names. The reply is its result, and the traceback of any exception."""
        try:
            name, arguments = pickle.loads(request)
            return cloudpickle.dumps((getattr(self, name)(*arguments), None))
        except Exception:
            return pickle.dumps((None, traceback.format_exc()))

    def ping(self) -> None:
        """Shows that the process has come up."""

    def start(self, make_envs: Callable[[], VecEnv], seed: int, use_masking: bool, calls: list[bytes]) -> Delivery:
        """:param calls: Those that the user has made of the model's envs so far."""
        self.close()
        th.set_num_threads(1)
        threadpool_limits(1)
        set_random_seed(seed)
        self._envs = envs = monitors.monitored(monitors.built_without_files(make_envs))
        if normalizer := unwrap_vec_normalize(envs):  # The learner keeps the one set of statistics.
            normalizer.training = normalizer.norm_obs = normalizer.norm_reward = False
        envs.seed(seed)
        for call in calls:
            self.call(call)
        self._stepper = Stepper(envs, use_masking and masks.has_masks(envs))
        self._observed_masks = ObservedMasks(envs.observation_space, envs.action_space) if use_masking else None
        self._rng, obs = np.random.default_rng(seed), envs.reset()
        first_masks = masks.current(envs) if self._stepper.with_masks else None
        self._last = Step(obs, first_masks, dones=np.ones(envs.num_envs, bool))
        self._idle_since = time.monotonic()
        return Delivery([cloudpickle.dumps(self._last)])

    def collect(self, order: Order) -> Delivery:
        start, steps = time.monotonic(), list[bytes]()
        if order.actor:
            self._actor: Actor = pickle.loads(order.actor)
            self._actor.rng = self._rng
        if order.weights:
            weights, scaling = pickle.loads(order.weights)
            self._scaler = scaling and scaler_of(scaling)
            self._actor.load_weights({name: th.from_numpy(values) for name, values in weights.items()})
        while len(steps) < order.n_steps and not (steps and time.monotonic() - start > SECONDS_FOR_AN_ORDER):
            self._last = self._step(order)
            steps.append(cloudpickle.dumps(self._last))
        idle_seconds, self._idle_since = start - self._idle_since, time.monotonic()
        return Delivery(steps, self._idle_since - start, idle_seconds)

    def _step(self, order: Order) -> Step:
        obs, legal, state, *_, starts, _ = self._last
        if legal is None and self._observed_masks:
            legal = self._observed_masks.read(obs)
        obs = self._scaler.normalize_obs(obs) if self._scaler else obs
        actions, state = self._actor.act(obs, order.exploration_rate, legal, starts, state, is_warm_up=order.is_warm_up)
        new_obs, rewards, dones, infos = self._stepper.step(actions)
        new_masks = masks.current(self._envs, self._actor.codec) if self._stepper.with_masks else None
        return Step(new_obs, new_masks, state, actions, rewards, dones, infos)

    def call(self, call: bytes) -> tuple[Any, Exception | None]:
        """Of a method of the vector env. An exception is its caller's to handle, and no failure of the actor."""
        envs = self._envs
        try:
            method, args, kwargs = pickle.loads(call)
            cloudpickle.dumps(result := getattr(envs, method)(*args, **kwargs))
        except Exception as error:
            error.add_note(text := f"In the actor of process {os.getpid()}:\n{traceback.format_exc()}")
            with suppress(Exception):
                return None, pickle.loads(cloudpickle.dumps(error))
            return None, RuntimeError(text)
        return result, None

    def close(self) -> None:
        if envs := vars(self).pop("_envs", None):
            envs.close()
