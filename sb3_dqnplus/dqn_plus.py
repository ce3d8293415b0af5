"""DQNPlus: its arguments, and the wiring of our parts into SB3's hooks."""

import inspect
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import settings
from sb3_dqnplus.arguments import clean
from sb3_dqnplus.learning.learner import Learner
from sb3_dqnplus.learning.update import Switches
from sb3_dqnplus.networks.policies import ALIASES
from sb3_dqnplus.parts import Observations
from sb3_dqnplus.replay import foreign
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.threads import ThreadBudget

SelfDQNPlus = TypeVar("SelfDQNPlus", bound="DQNPlus")

FORMAT_VERSION = 1


class DQNPlus(DQN):
    """SB3's DQN with double targets, n-step returns, a dueling network, prioritized replay and Polyak updates.

    It takes every argument of `DQN`. These are new, or have a new default:

    :param learning_rate: By default 5e-4, or 1e-4 if the observation holds an image.
    :param tau: Share of the online network that each target update mixes in. By default 0.005, or 1 (a hard copy)
        if `target_update_interval` is given.
    :param target_update_interval: Environment steps between target updates, counted over all envs. By default 1.
    :param n_steps: Rewards to sum before bootstrapping. By default 3, or 1 with a buffer class that is not ours.
    :param double_q: Let the online network pick the next action, and the target network value it.
    :param dueling: Compute Q as V + A - mean(A).
    :param prioritized: True or "proportional", "rank", "greedy", or False. By default True, or False with a buffer
        class that is not ours.
    :param per_alpha: How strongly priorities shape the draws; 0 is uniform.
    :param per_beta: Initial exponent of the importance weights. It rises to 1 over the run.
    :param per_eps: Added to each priority, so that every transition can be drawn.
    :param greedy_fraction: Share of each "greedy" batch that goes to the largest TD errors.
    :param loss: "huber" or "mse".
    :param reward_clip: Learn from rewards clipped to plus or minus this. Logged scores stay real.
    :param precision: Of image extractors during updates: "fp32", "bf16", or "auto" for bf16 where it is native.
    :param compile: Run the update through `torch.compile`, which on a GPU also captures it as CUDA graphs.
    :param n_threads: Torch's threads during `learn`. By default, what suits the network and the free cores.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = ALIASES
    action_space: spaces.Discrete
    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = True,
        dueling: bool = True,
        prioritized: bool | str | None = None,
        per_alpha: float = 0.6,
        per_beta: float = 0.4,
        per_eps: float = 1e-6,
        greedy_fraction: float = 0.6,
        loss: str = "huber",
        reward_clip: float | None = None,
        precision: str = "auto",
        compile: bool = False,
        n_threads: int | None = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,
            batch_size,
            tau,  # type: ignore[arg-type]
            gamma,
            train_freq,
            gradient_steps,
            replay_buffer_class,
            dict(replay_buffer_kwargs or {}),
            optimize_memory_usage,
            n_steps,  # type: ignore[arg-type]
            target_update_interval,  # type: ignore[arg-type]
            exploration_fraction,
            exploration_initial_eps,
            exploration_final_eps,
            max_grad_norm,
            stats_window_size,
            tensorboard_log,
            dict(policy_kwargs or {}),
            verbose,
            seed,
            device,
            _init_setup_model=False,
        )
        self.double_q = double_q
        self.dueling = dueling
        self.prioritized = prioritized
        self.per_alpha = per_alpha
        self.per_beta = per_beta
        self.per_eps = per_eps
        self.greedy_fraction = greedy_fraction
        self.loss = loss
        self.reward_clip = reward_clip
        self.precision = precision
        self.compile = compile
        self.n_threads = n_threads
        # How far epsilon and beta have come, from 0 to 1. Continuing a run never moves it back.
        self._annealed = 0.0
        self._steps_since_target_update = 0
        self._tau_is_default = tau is None
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = DQN._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env.action_space, spaces.Discrete):
            raise ValueError(f"`env` must have a Discrete action space, not {env.action_space}.")
        return env

    def _setup_model(self) -> None:
        """Check and derive here, not in the constructor: `load` writes its overrides straight into the attributes."""
        if (version := vars(self).get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise ValueError(f"This model has format {version}, newer than {FORMAT_VERSION}: upgrade sb3_dqnplus.")
        if "format_version" not in vars(self) and "batch_norm_stats" in vars(self):  # SB3's DQN saved this model.
            self.dueling = self._tau_is_default = False
        self.format_version = FORMAT_VERSION
        vars(self).update(settings.completed(vars(self)))
        with self._attributes_set_to(
            policy_kwargs=settings.policy_kwargs(vars(self)),
            replay_buffer_kwargs=settings.buffer_kwargs(vars(self)),
            # We honour these two ourselves, which makes SB3's warnings about them untrue.
            n_steps=1,
            target_update_interval=self.n_envs,
        ):
            super()._setup_model()
        if self.exploration_fraction == 0:
            self.exploration_schedule = ConstantSchedule(self.exploration_final_eps)

        self._rng = np.random.default_rng(np.random.randint(2**31))
        self._thread_budget = ThreadBudget()
        self._rebuild_learner()

    def _rebuild_learner(self) -> None:
        vars(self).update({name: clean(name, getattr(self, name)) for name in Switches._fields})
        self._learner = Learner(self.policy, Switches(self.double_q, self.loss, self.precision, self.compile))

    def _acting_learner(self) -> Learner:
        if not self._learner.can_act_for(self.policy):
            self._rebuild_learner()
        return self._learner

    def _training_learner(self) -> Learner:
        if not self._learner.can_train(self.policy, (self.double_q, self.loss, self.precision, self.compile)):
            self._rebuild_learner()
        return self._learner

    @contextmanager
    def _attributes_set_to(self, **values: Any) -> Iterator[None]:
        actual = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(actual)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._rng = np.random.default_rng(np.random.randint(2**31))
            if isinstance(self.replay_buffer, ReplayBufferPlus):
                self.replay_buffer.rng.bit_generator.state = self._rng.spawn(1)[0].bit_generator.state

    # Acting

    def q_values(self, observation: Observations) -> np.ndarray:
        """The online network's value of each action: shape (actions,) for one observation, (B, actions) for B."""
        return self._acting_learner().q_function(observation)

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose the best actions. Unless `deterministic`, each is random with probability `exploration_rate`."""
        q_function = self._acting_learner().q_function
        if q_function.gives_the_actions:
            actions = q_function(observation).argmax(axis=-1) + self.action_space.start
        else:
            actions, state = self.policy.predict(observation, state, episode_start, deterministic)
        if not deterministic:
            # NumPy's global generator, as in SB3. Training has its own, so evaluating cannot change it.
            explores = np.random.random(actions.shape) < self.exploration_rate
            random_actions = np.random.randint(self.action_space.n, size=actions.shape) + self.action_space.start
            actions = np.where(explores, random_actions, actions)
        return np.asarray(actions), state

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        epsilon = 1.0 if self.num_timesteps < learning_starts else self.exploration_rate
        explores = self._rng.random(n_envs) < epsilon
        n_exploring = np.count_nonzero(explores)
        if n_exploring < n_envs:
            actions = self.predict(self._last_obs, deterministic=True)[0]  # type: ignore[arg-type]
        else:
            actions = np.empty(n_envs, np.int64)
        if n_exploring:
            actions[explores] = self._rng.integers(self.action_space.n, size=n_exploring) + self.action_space.start
        return actions, actions

    # Collecting

    def learn(
        self: SelfDQNPlus,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DQNPlus",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfDQNPlus:
        online = self._training_learner().online
        # A convolution uses each weight many times.
        work = math.inf if online.has_images else self.batch_size * sum(map(th.numel, online.snapshot.weights))
        with self._thread_budget.applied(self.n_threads, work, online.can_be_taped(self.batch_size, backward=True)):
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        normalizer = self._vec_normalize_env
        if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != self.observation_space:
            raise ValueError(
                "VecNormalize must wrap VecFrameStack and VecTransposeImage, not the other way round: "
                "the buffer keeps the observations that VecNormalize receives."
            )
        is_ours = isinstance(self.replay_buffer, ReplayBufferPlus)
        if reset_num_timesteps or self._last_obs is None:  # SB3 is about to reset the envs.
            foreign.truncate_episodes(self.replay_buffer)
        # With this on, SB3 would mark the newest row as a true ending.
        with self._attributes_set_to(optimize_memory_usage=self.optimize_memory_usage and not is_ours):
            setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if reset_num_timesteps:
            self._annealed = 0.0
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return setup

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot, which would take a decaying learning rate below zero.
        progress = min(num_timesteps / max(total_timesteps, 1), 1.0)
        self._current_progress_remaining = 1 - progress
        self._annealed = max(self._annealed, progress)
        self.exploration_rate = self.exploration_schedule(1 - self._annealed)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        rollout = super().collect_rollouts(env, callback, *args, **kwargs)
        if not rollout.continue_training:
            # A callback stopped SB3 between stepping the envs and storing that step.
            step = callback.locals
            self._update_info_buffer(step["infos"], step["dones"])
            self._store_transition(
                *(step[name] for name in ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos"))
            )
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            self._episode_num += int(step["dones"].sum())
        # The online network is still during a rollout, so all the target updates due in it can be made at once.
        n_due, self._steps_since_target_update = divmod(self._steps_since_target_update, self.target_update_interval)
        if n_due:
            self._training_learner().target_network.follow(self.tau, n_due)
        return rollout

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        normalizer = self._vec_normalize_env
        if normalizer is None or normalizer.norm_obs:
            return super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        # SB3 would take the observations from the normalizer, before any stacking or transposing around it.
        with self._attributes_set_to(_vec_normalize_env=None):
            reward = normalizer.get_original_reward()
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _on_step(self) -> None:
        self._n_calls += 1
        self._steps_since_target_update += self.n_envs
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    # Learning

    @property
    def beta(self) -> float:
        """The current exponent of the importance weights."""
        return self.per_beta + (1 - self.per_beta) * self._annealed

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        buffer, update = self.replay_buffer, self._training_learner().update
        foreign.configure(buffer, vars(self))
        if isinstance(buffer, ReplayBufferPlus):
            buffer.per_beta = self.beta

        loss = mean_q = td_error = 0.0
        for _ in range(gradient_steps):
            self._thread_budget.adjust()
            batch = foreign.as_batch(buffer.sample(batch_size, env=self._vec_normalize_env), self.gamma)
            outcome = update(batch, self.max_grad_norm)
            self._n_updates += 1
            if self.prioritized:
                buffer.update_priorities(batch.indices, outcome.td_errors)  # type: ignore[attr-defined]
            loss += outcome.loss / gradient_steps
            mean_q += outcome.mean_q / gradient_steps
            td_error += outcome.td_error / gradient_steps

        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", loss)
        self.logger.record("train/mean_q", mean_q)
        self.logger.record("train/td_error", td_error)
        if self.prioritized and self.prioritized != "greedy":
            self.logger.record("train/per_beta", self.beta)

    # Saving and loading

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_learner", "_thread_budget", "_rng", "batch_norm_stats", "batch_norm_stats_target"]
        return [*super()._excluded_save_params(), *rebuilt]

    @classmethod
    def load(cls: type[SelfDQNPlus], path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> SelfDQNPlus:
        """As in SB3. Overrides mean what they would mean to the constructor."""
        known = set(vars(cls(policy=DQNPolicy, env=None, _init_setup_model=False)))  # type: ignore[arg-type]
        known.update(*(inspect.signature(function).parameters for function in (cls, DQNPlus, DQN.load)))
        if unknown := kwargs.keys() - known:
            raise ValueError(f"{cls.__name__} has no arguments named {sorted(unknown)}.")
        model = super().load(path, *args, **kwargs)
        if "tau" in kwargs:
            model._tau_is_default = kwargs["tau"] is None
        elif kwargs.get("target_update_interval") and model._tau_is_default:
            model.tau = 1.0
        return model

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load transitions and priorities, to be sampled by this model's settings. SB3's own buffers are converted."""
        with self._attributes_set_to(replay_buffer=self.replay_buffer):  # A refused buffer leaves ours in place.
            wants_ours = isinstance(self.replay_buffer, ReplayBufferPlus)
            super().load_replay_buffer(path, truncate_last_traj)
            buffer = self.replay_buffer
        for name in ("n_envs", "observation_space", "action_space"):
            if getattr(buffer, name) != getattr(self, name):
                raise ValueError(
                    f"The buffer in {path} has {name}={getattr(buffer, name)}, "
                    f"but this model has {name}={getattr(self, name)}."
                )
        if wants_ours and type(buffer) in foreign.SB3_BUFFERS:
            buffer = foreign.converted(buffer)
        foreign.configure(buffer, vars(self))
        if truncate_last_traj:
            foreign.truncate_episodes(buffer)
        self.replay_buffer = buffer
