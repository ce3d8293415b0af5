"""Feeds the loop with the steps of many actors, each as if the model's own envs had just taken it.

So callbacks, hooks and the pace of updates are those of one process. The model's envs only stand by: their
`VecNormalize` keeps the statistics of all actors, and their `Monitor`s record all episodes.
"""

import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus.distributed.cluster import RayHost, connected_ray
from sb3_dqnplus.distributed.env_calls import LoggedEnvs
from sb3_dqnplus.distributed.pool import ORDERS_IN_FLIGHT, Pool, Seat
from sb3_dqnplus.distributed.processes import ProcessHost
from sb3_dqnplus.distributed.worker import Order, Step
from sb3_dqnplus.saving.normalization import scaling_of
from sb3_dqnplus.training import steps
from sb3_dqnplus.training.progress import BURST
from sb3_dqnplus.vec_envs import makers, monitors

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus

# Fewer transitions would not pay for a message.
SMALLEST_ORDER = 64
# Of a run's steps, the most that actors may be ahead by.
LARGEST_LEAD = 0.05
# New weights are packed no faster than this, so that a large network does not spend the learner's time on copies.
WEIGHT_BYTES_PER_SECOND = 10e6
# An actor's earlier failures no longer count once it has ended an episode, or taken this many steps.
STEPS_TO_RECOVER = 1000


def require_possible(model: DQNPlus) -> None:
    name = type(model).__name__
    if model._make_env is None:
        raise ValueError(
            "With `n_actors`, each actor builds envs of its own, so `env` must be an id, or a function that makes an "
            "env or a vector env. Or set `n_actors=0`."
        )
    model._replay.require_ours("keep the steps of several actors apart", "Set `n_actors=0`, or use")
    for method, ours in (("predict", model._our_predict), ("_sample_action", steps.sample_action)):
        if getattr(getattr(model, method), "__func__", None) is not ours:
            raise ValueError(
                f"Actors cannot run {name}'s own `{method}`, as they have no model. Move it to an `Exploration` or "
                "to the policy, or set `n_actors=0`."
            )
    if model.actor_backend == "ray":
        connected_ray()


@contextmanager
def running(model: DQNPlus, interrupts: Any) -> Iterator[None]:
    """For one call of `learn`. Meanwhile, what callbacks ask of the model's envs is asked of the actors'.

    :param interrupts: The run's, if there is a run that holds signals back.
    """
    feed, envs, is_patient = Feed(model, interrupts), model.env, True
    ask = partial(feed.pool.call, while_waiting=interrupts.give_up_if_overdue if interrupts else lambda: None)
    model._replay.truncate_episodes()
    model._feed, model.env = feed, LoggedEnvs(envs, model._env_calls, ask)  # type: ignore[assignment]
    try:
        for _ in range(model.n_actors):
            feed.pool.add(RayHost(model.actor_options) if model.actor_backend == "ray" else ProcessHost())
        yield
    except KeyboardInterrupt:
        is_patient = False
        raise
    finally:
        model._feed = model._last_obs = model._state = model._replay.buffer.default_streams = None
        model.env = envs
        model._replay.truncate_episodes()
        feed.pool.close(is_patient)


def _wrapped(wrap: Callable[[Any], VecEnv], make: Callable[[], Any]) -> VecEnv:
    return wrap(make())


class Feed:
    def __init__(self, model: DQNPlus, interrupts: Any) -> None:
        self._model, self._envs, self._interrupts = model, model.env, interrupts
        self._make_envs = makers.portable(partial(_wrapped, type(model)._wrap_env, model._make_env))  # type: ignore[arg-type]
        self.pool = Pool(self._briefing, self._next_order, model.actor_timeout)
        self._lives: dict[int, SimpleNamespace] = {}
        self._waiting = deque[bytes]()
        self._packed_from: Any = None
        self._started: float | None = None
        self._learner_idle = self._actors_idle = self._actors_busy = 0.0

    # Out to the actors

    def _briefing(self) -> tuple:
        model = self._model
        return self._make_envs, int(model.actor.rng.integers(2**31)), model.use_masking, model._env_calls.calls()

    def _next_order(self) -> tuple[Order, int]:
        """Its stamp is the number of updates that its weights have had."""
        model = self._model
        if self._packed_from != (parts := (model.actor.policy, model.actor.exploration)):
            on_cpu = deepcopy(model.actor)
            on_cpu.policy = on_cpu.policy.to("cpu")
            self._actor, self._packed_from, self._next_packing = cloudpickle.dumps(on_cpu), parts, -math.inf
        if time.monotonic() >= self._next_packing:
            self._pack_weights()
        is_warm_up = model._progress.is_warming_up(model.learning_starts)
        return Order(self._order_size(), model.exploration_rate, is_warm_up, self._actor, self._weights), self._stamp

    def _pack_weights(self) -> None:
        model = self._model
        weights = {name: values.numpy(force=True) for name, values in model.actor.policy.q_net.state_dict().items()}
        scaler = model._scaler()
        self._weights = cloudpickle.dumps((weights, scaling_of(scaler) if scaler and scaler.norm_obs else None))
        self._stamp = model._n_updates
        self._next_packing = time.monotonic() + len(self._weights) / WEIGHT_BYTES_PER_SECOND

    def _order_size(self) -> int:
        """In steps of the vector env. An order lasts through a round of updates, so that both sides keep working."""
        model = self._model
        n_burst = BURST / model.replay_ratio if model.replay_ratio else 0
        wanted = max(max(SMALLEST_ORDER, n_burst) / model.n_envs, model.train_freq.frequency)
        n_planned = (model._total_timesteps - model._progress.call_start) / model.n_envs
        return max(int(min(wanted, LARGEST_LEAD * n_planned / ((ORDERS_IN_FLIGHT + 1) * model.n_actors))), 1)

    # In from the actors

    def take(self) -> Step | None:
        """Wait for the next step, and put the model where that step began. None if a signal has come first."""
        while True:
            while not self._waiting:
                if not self._receive() and self._interrupts and self._interrupts.pending:
                    return None
            step, seat = pickle.loads(self._waiting.popleft()), self._seat
            if step.actions is not None:
                return self._enter(step, seat, self._lives[seat.index])
            streams = [("actor", seat.index, env) for env in range(self._model.n_envs)]
            self._model._replay.buffer.truncate_episodes(streams)
            self._lives[seat.index] = SimpleNamespace(last=step, streams=streams, returns=np.zeros(len(streams)), age=0)

    def _enter(self, step: Step, seat: Seat, life: SimpleNamespace) -> Step:
        model, last = self._model, life.last
        life.last, life.age = step, life.age + 1
        self.actor_index = seat.index
        self.new_masks: Any = step.new_masks
        model._last_obs = model._last_original_obs = last.new_obs
        model._masks, model._last_episode_starts = last.new_masks, last.dones
        model._state, model._next_state = last.new_state, step.new_state
        model._replay.buffer.default_streams = life.streams
        for env in (ended := step.dones.nonzero()[0].tolist()):
            if "episode" in step.infos[env]:
                monitors.record(self._envs, env, step.infos[env]["episode"])
        if ended or life.age > STEPS_TO_RECOVER:
            seat.n_failures = 0
        return self._scaled(step, life) if model._vec_normalize_env else step

    def _scaled(self, step: Step, life: SimpleNamespace) -> Step:
        """Through the model's own VecNormalize, whose running returns are those of this actor's envs."""
        model = self._model
        normalizer: Any = model._vec_normalize_env
        if normalizer.norm_obs:
            model._last_obs = normalizer.normalize_obs(model._last_obs)
        taken = SimpleNamespace(step_wait=lambda: (step.new_obs, step.rewards, step.dones, step.infos))
        inner, normalizer.venv, normalizer.returns = normalizer.venv, taken, life.returns
        try:
            new_obs, rewards, _, infos = normalizer.step_wait()
        finally:
            normalizer.venv, life.returns = inner, normalizer.returns
        return step._replace(new_obs=new_obs, rewards=rewards, infos=infos)

    def _receive(self) -> bool:
        start = time.monotonic()
        received = self.pool.receive()
        if self._started:
            self._learner_idle += time.monotonic() - start
        if not received:
            return False
        self._seat, delivery, stamp = received
        self._waiting.extend(delivery.steps)
        self._started = self._started or time.monotonic()
        if delivery.busy_seconds:
            self._actors_busy += delivery.busy_seconds
            self._actors_idle += delivery.idle_seconds
            self._staleness = self._model._n_updates - stamp
        return True

    def record(self) -> None:
        """Log the latest staleness, and the waiting as shares of the time since the first actor was ready."""
        if self._started and self._actors_busy:
            record = self._model.logger.record
            record("actors/staleness", self._staleness)
            record("actors/learner_waiting", self._learner_idle / (time.monotonic() - self._started))
            record("actors/actors_waiting", self._actors_idle / (self._actors_idle + self._actors_busy))
            record("actors/restarts", self.pool.n_restarts)
