"""DQNPlus: its arguments, and the wiring of our parts into SB3's hooks."""

import math
import os
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule
from stable_baselines3.common.utils import ConstantSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import generators, settings
from sb3_dqnplus.arguments import clean
from sb3_dqnplus.learning.learner import Learner
from sb3_dqnplus.learning.update import Switches
from sb3_dqnplus.networks.layers import noise_on
from sb3_dqnplus.networks.policies import ALIASES
from sb3_dqnplus.parts import Observations
from sb3_dqnplus.replay import foreign
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.running import masks
from sb3_dqnplus.running.checkpoints import Checkpointer
from sb3_dqnplus.running.saving import SavingDQN
from sb3_dqnplus.running.threads import ThreadBudget

SelfDQNPlus = TypeVar("SelfDQNPlus", bound="DQNPlus")

_switches_of = attrgetter(*Switches._fields)


class DQNPlus(SavingDQN):
    """SB3's DQN with double targets, n-step returns, a dueling network, prioritized replay and Polyak updates.

    It takes every argument of `DQN`. These are new, or have a new default:

    :param learning_rate: By default 1e-3, or 1e-4 if the observation holds an image.
    :param batch_size: By default 128, or 32 if the observation holds an image.
    :param tau: Share of the online network that each target update mixes in. By default 0.005, or 1 (a hard copy)
        if `target_update_interval` is given.
    :param target_update_interval: Environment steps between target updates, counted over all envs. By default 1.
    :param n_steps: Rewards to sum before bootstrapping. By default 5, or 1 with a buffer class that is not ours.
    :param exploration_initial_eps: By default 1, or 0 if `noisy`.
    :param exploration_final_eps: By default 0.05, or 0 if `noisy`.
    :param double_q: Let the online network pick the next action, and the target network value it.
    :param dueling: Compute Q as V + A - mean(A).
    :param prioritized: True or "proportional", "rank", "greedy", or False. By default True, or False with a buffer
        class that is not ours.
    :param per_alpha: How strongly priorities shape the draws; 0 is uniform.
    :param per_beta: Initial exponent of the importance weights. It rises to 1 over the run.
    :param per_eps: Added to each priority, so that every transition can be drawn.
    :param greedy_fraction: Share of each "greedy" batch that goes to the largest TD errors.
    :param loss: Of the scalar head: "mse", or "huber" as in SB3.
    :param reward_clip: Learn from rewards clipped to plus or minus this. Logged scores stay real.
    :param head: "scalar", or one that learns the distribution of returns: "categorical", "quantile" or "implicit".
    :param n_atoms: How many returns describe a distribution. By default 51, 200 and 32 for those three heads.
    :param support: The lowest and highest return of the categorical head. By default, what rewards within
        `reward_clip`, or else within 1, can add up to.
    :param noisy: Explore through noise on the weights of linear layers.
    :param noisy_std: The noise's initial scale.
    :param munchausen: Add the policy's scaled log-chance of each action to its reward, and bootstrap softly.
    :param munchausen_alpha: The weight of that bonus.
    :param munchausen_temperature: Of the softmax policy.
    :param munchausen_clip: The least that the bonus can be before it is weighted.
    :param layer_norm: Normalize each hidden layer before its activation.
    :param random_shift: Shift sampled images by up to this many pixels. True is 4.
    :param use_masking: Obey the env's `action_masks()`, if it has that method.
    :param checkpoint_dir: A folder in which to keep the latest whole state of the run, for `resume`.
    :param checkpoint_interval: Environment steps between checkpoints. By default 100,000.
    :param precision: Of image extractors during updates: "fp32", "bf16", or "auto" for bf16 where it is native.
    :param compile: Run the update through `torch.compile`, which on a GPU also captures it as CUDA graphs.
    :param n_threads: Torch's threads during `learn`. By default, what suits the network and the free cores.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = ALIASES
    action_space: spaces.Discrete

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int | None = None,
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
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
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
        loss: str = "mse",
        reward_clip: float | None = None,
        head: str = "scalar",
        n_atoms: int | None = None,
        support: tuple[float, float] | None = None,
        noisy: bool = False,
        noisy_std: float = 0.5,
        munchausen: bool = False,
        munchausen_alpha: float = 0.9,
        munchausen_temperature: float = 0.03,
        munchausen_clip: float = -1.0,
        layer_norm: bool = False,
        random_shift: bool | int = False,
        use_masking: bool = True,
        checkpoint_dir: str | os.PathLike | None = None,
        checkpoint_interval: int | None = None,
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
            batch_size,  # type: ignore[arg-type]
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
            exploration_initial_eps,  # type: ignore[arg-type]
            exploration_final_eps,  # type: ignore[arg-type]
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
        self.head = head
        self.n_atoms = n_atoms
        self.support = support
        self.noisy = noisy
        self.noisy_std = noisy_std
        self.munchausen = munchausen
        self.munchausen_alpha = munchausen_alpha
        self.munchausen_temperature = munchausen_temperature
        self.munchausen_clip = munchausen_clip
        self.layer_norm = layer_norm
        self.random_shift = random_shift
        self.use_masking = use_masking
        self.checkpoint_dir = checkpoint_dir
        self.checkpoint_interval = checkpoint_interval
        self.precision = precision
        self.compile = compile
        self.n_threads = n_threads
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
        self._upgrade_attributes()
        vars(self).update(settings.completed(vars(self)))
        if self.checkpoint_dir is not None:
            with self._checkpoint_folder().claimed():
                pass  # A folder that `learn` would refuse is refused now.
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

        self._draw_generators()
        self._thread_budget = ThreadBudget()
        self._rebuild_learner()

    def _rebuild_learner(self) -> None:
        vars(self).update({name: clean(name, getattr(self, name)) for name in Switches._fields})
        self._learner = Learner(self.policy, Switches(*_switches_of(self)))

    def _acting_learner(self) -> Learner:
        if not self._learner.can_act_for(self.policy):
            self._rebuild_learner()
        return self._learner

    def _training_learner(self) -> Learner:
        if not self._learner.can_train(self.policy, _switches_of(self)):
            self._rebuild_learner()
        return self._learner

    def _draw_generators(self) -> None:
        """Training has one generator and `predict` another, so that evaluating cannot change a run."""
        self._rng = np.random.default_rng(np.random.randint(2**31))
        self._play_rng = np.random.Generator(self._rng.bit_generator.jumped())  # type: ignore[attr-defined]

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._owes_seeding = False
            self._draw_generators()
            if isinstance(self.replay_buffer, ReplayBufferPlus):
                self.replay_buffer.rng.bit_generator.state = self._rng.spawn(1)[0].bit_generator.state

    # Acting

    def q_values(self, observation: Observations) -> np.ndarray:
        """The online network's value of each action: shape (actions,) for one observation, (B, actions) for B."""
        return self._acting_learner().q_function(observation)

    def return_distribution(self, observation: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Each action's possible returns, ascending, and their chances: shape (actions, n_atoms), or (B, ...) for B."""
        return self._acting_learner().q_function.distribution(observation)

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose the best legal actions. Unless `deterministic`, explore as in training: by epsilon, and by noise."""
        if action_masks is None:
            action_masks = getattr(observation, "action_masks", None)
        q_function = self._acting_learner().q_function
        if self.noisy and not deterministic:
            with noise_on(each_row=True), generators.torch_seeded_by(self._play_rng, self.device):
                actions, state = q_function.best_actions(observation, state, episode_start, False, action_masks)
        else:
            actions, state = q_function.best_actions(observation, state, episode_start, deterministic, action_masks)
        if not deterministic:
            explores = self._play_rng.random(actions.shape) < self.exploration_rate
            actions = np.where(explores, self._random_actions(self._play_rng, actions.shape, action_masks), actions)
        return actions, state

    def _random_actions(self, rng: np.random.Generator, shape: Any, legal: np.ndarray | None) -> np.ndarray:
        if legal is None:
            return rng.integers(self.action_space.n, size=shape) + self.action_space.start
        draws = 1 - rng.random((*shape, self.action_space.n))
        return (draws * np.asarray(legal, bool).reshape(draws.shape)).argmax(axis=-1) + self.action_space.start

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        is_warming_up = not self._has_updated and self._n_collected < learning_starts
        explores = self._rng.random(n_envs) < (1.0 if is_warming_up else self.exploration_rate)
        n_exploring = np.count_nonzero(explores)
        if n_exploring == n_envs:
            actions = np.empty(n_envs, np.int64)
        elif self.noisy:
            with noise_on(each_row=True), generators.torch_seeded_by(self._rng, self.device):
                actions = self._exploit()
        else:
            actions = self._exploit()
        if n_exploring:
            legal = None if self._masks is None else self._masks[explores]
            actions[explores] = self._random_actions(self._rng, (n_exploring,), legal)
        return actions, actions

    def _exploit(self) -> np.ndarray:
        if self._masks is None:
            return self.predict(self._last_obs, deterministic=True)[0]  # type: ignore[arg-type]
        # A subclass's `predict` may take only SB3's arguments.
        actions = self.predict(masks.attached(self._last_obs, self._masks), deterministic=True)[0]  # type: ignore[arg-type]
        if not self._masks[np.arange(self.n_envs), actions - self.action_space.start].all():
            raise ValueError(
                f"{type(self).__name__}.predict chose an illegal action. Pass the observation on unchanged."
            )
        return actions

    # Learning

    def learn(
        self: SelfDQNPlus,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DQNPlus",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> SelfDQNPlus:
        """As in SB3, except that a later call does not explore and warm up all over again unless asked to.

        :param reset_num_timesteps: By default, only the step count starts again. If True, so do epsilon, beta and the
            warm-up. If False, nothing does.
        """
        online = self._training_learner().online
        # A convolution uses each weight many times.
        work = math.inf if online.has_images else self.batch_size * sum(map(th.numel, online.snapshot.weights))
        with ExitStack() as stack:
            if self.checkpoint_dir is not None:
                stack.enter_context(self._checkpoint_folder().claimed())
                # Rounding depends on the number of threads, and a resumed run must round as the first did.
                self._pinned_threads = self._pinned_threads or self._thread_budget.steady_choice(work)
            uses_numpy = online.can_be_taped(self.batch_size, backward=True)
            stack.enter_context(self._thread_budget.applied(self.n_threads or self._pinned_threads, work, uses_numpy))
            if self._owes_seeding:
                self._seed_loaded_model()
            if reset_num_timesteps:
                self._annealed, self._n_collected, self._has_updated = 0.0, 0, False
            reset_num_timesteps = reset_num_timesteps is None or reset_num_timesteps
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            if self.checkpoint_dir is not None:
                learn_kwargs = {"log_interval": log_interval, "tb_log_name": tb_log_name}
                checkpointer = Checkpointer(self._checkpoint_folder(), learn_kwargs)
                checkpointer.init_callback(self)
                stack.enter_context(checkpointer.interrupts.held_back(self.env))
                callback = CallbackList([callback, checkpointer])
                callback.model = self
            callback.on_training_start(locals(), globals())
            self._run(total_timesteps, callback, log_interval)
            callback.on_training_end()
        return self

    def _seed_loaded_model(self) -> None:
        """What SB3 does in `load`, put off until now so that loading cannot disturb another model's run."""
        self._owes_seeding = False
        if self.seed is None:
            self._draw_generators()
        else:
            set_random_seed(self.seed, using_cuda=self.device.type == "cuda")

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        rollout = super().collect_rollouts(env, callback, *args, **kwargs)
        # The online network is still during a rollout, so all the target updates due in it can be made at its end.
        if rollout.continue_training and self._steps_since_target_update >= self.target_update_interval:
            n_due, self._steps_since_target_update = divmod(
                self._steps_since_target_update, self.target_update_interval
            )
            self._training_learner().target_network.follow(self.tau, n_due)
        return rollout

    def _on_step(self) -> None:
        self._n_calls += 1
        self._steps_since_target_update += self.n_envs
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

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

        means: dict[str, float] = {}
        for _ in range(gradient_steps):
            self._thread_budget.adjust()
            batch = foreign.as_batch(buffer.sample(batch_size, env=self._vec_normalize_env), self.gamma)
            if update.draws_random_numbers:
                with noise_on(), generators.torch_seeded_by(self._rng, self.device):
                    outcome = update(batch, self.max_grad_norm)
            else:
                outcome = update(batch, self.max_grad_norm)
            self._n_updates += 1
            if self.prioritized:
                buffer.update_priorities(batch.indices, outcome.priorities)  # type: ignore[attr-defined]
            for name, value in outcome.means.items():
                means[name] = means.get(name, 0.0) + value / gradient_steps

        if self.prioritized and self.prioritized != "greedy":
            means["per_beta"] = self.beta
        record = self.logger.record
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in means.items():
            record(f"train/{name}", value)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_learner", "_thread_budget", "batch_norm_stats", "batch_norm_stats_target"]
        return [*super()._excluded_save_params(), *rebuilt]
