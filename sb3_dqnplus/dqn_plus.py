"""DQNPlus: joins an actor, a replay and a learner behind the interface of SB3's DQN."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import arguments, building, defaults, generators
from sb3_dqnplus.acceleration.network import is_small
from sb3_dqnplus.acceleration.threads import ThreadBudget
from sb3_dqnplus.acting.actor import Actor
from sb3_dqnplus.config import (
    RULES,
    AccelerationConfig,
    ActorConfig,
    LearnerConfig,
    NetworkConfig,
    ReplayConfig,
    Settings,
    TrainingConfig,
    with_settings_as_attributes,
)
from sb3_dqnplus.distributed.env_calls import CallLog, LoggedEnvs
from sb3_dqnplus.formats import files
from sb3_dqnplus.learning.learner import Learner
from sb3_dqnplus.networks.memory import State
from sb3_dqnplus.networks.policies import ALIASES, COUNTERPARTS
from sb3_dqnplus.replay import adapter
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.runs import calls, evaluations
from sb3_dqnplus.runs.run import Run
from sb3_dqnplus.runs.settings import OF_THE_FOLDER
from sb3_dqnplus.saving import buffers, models, normalization, optimizers
from sb3_dqnplus.spaces.actions import EnvActions
from sb3_dqnplus.spaces.layouts import layout_of, require_same_origin
from sb3_dqnplus.spaces.observations import Observations
from sb3_dqnplus.spaces.observed_masks import ObservedMasks
from sb3_dqnplus.training import feed, loop, offline, steps, updates
from sb3_dqnplus.training.progress import Progress
from sb3_dqnplus.vec_envs import makers, masks
from sb3_dqnplus.vec_envs.endings import Stepper
from sb3_dqnplus.vec_envs.plain import with_plain_observations


class _AnySpaces(OffPolicyAlgorithm):
    """Comes between SB3's DQN and its base, and lifts its limits on the action space and on a policy's observations."""

    def __init__(self, policy: Any, *args: Any, supported_action_spaces: Any, **kwargs: Any) -> None:
        super().__init__(self._get_policy_from_name(policy) if isinstance(policy, str) else policy, *args, **kwargs)


@with_settings_as_attributes
class DQNPlus(DQN, _AnySpaces):
    """Deep Q-Network with double targets, n-step returns, a dueling network, prioritized replay and Polyak updates.

    It learns the value Q(s, a) of each discrete action by regression on replayed transitions, towards
    `r_0 + gamma r_1 + ... + gamma^n Q_target(s_n, argmax_a Q(s_n, a))`. It takes all of SB3's `DQN` arguments, in the
    same order, and needs none tuned: `PLAIN_DQN` holds those that turn it back into SB3's. Settings are also
    attributes. Assigning one takes effect at once, except for those that build the network or the buffer.

    ```
    model = DQNPlus("MlpPolicy", "CartPole-v1").learn(100_000)
    action, _ = model.predict(observation, deterministic=True)
    ```

    DQN: Mnih et al. (2015), https://www.nature.com/articles/nature14236
    Double targets: van Hasselt et al. (2016), https://arxiv.org/abs/1509.06461
    Dueling: Wang et al. (2016), https://arxiv.org/abs/1511.06581
    Prioritized replay: Schaul et al. (2016), https://arxiv.org/abs/1511.05952
    Their combination with n-step returns, noise and C51: Hessel et al. (2018), https://arxiv.org/abs/1710.02298
    Quantile heads: Dabney et al. (2018), https://arxiv.org/abs/1710.10044 and https://arxiv.org/abs/1806.06923
    Value scaling: van Hasselt et al. (2016), https://arxiv.org/abs/1602.07714
    Held exploration: Dabney et al. (2021), https://arxiv.org/abs/2006.01782
    Branches: Seyde et al. (2023), https://arxiv.org/abs/2210.12566
    Recurrent replay: Kapturowski et al. (2019), https://openreview.net/forum?id=r1lyTjAqYX
    Demonstrations: Hester et al. (2018), https://arxiv.org/abs/1704.03732
    Conservative Q-learning: Kumar et al. (2020), https://arxiv.org/abs/2006.04779
    Many actors: Horgan et al. (2018), https://arxiv.org/abs/1803.00933
    Munchausen targets: Vieillard et al. (2020), https://arxiv.org/abs/2007.14430

    :param policy: "MlpPolicy" for vectors, "CnnPolicy" for images, "MultiInputPolicy" for observations in parts; the
        same with memory, such as "MlpLstmPolicy"; another of `policy_aliases`; or a class.
    :param env: An env with `Discrete`, `MultiDiscrete` or `MultiBinary` actions, a vector env of them; a
        gymnasium id; or a function that makes an env or a vector env.
    :param learning_rate: A number, or a function of the progress remaining, which falls from 1 to 0. By default
        2e-3, or 5e-4 for an image network, and half of that without `layer_norm`. See also `lr_cooldown`.
    :param buffer_size: How many transitions the replay buffer holds. By default a million, or as many fewer as fit
        in a quarter of the memory.
    :param learning_starts: Transitions to gather, by random actions, before the first update.
    :param batch_size: Transitions in each update. By default 128, or 512 for a policy with memory.
    :param tau: Share of the online network that each target update mixes in. By default, what comes to 0.04 for each
        gradient step at the `replay_ratio`, and 0.005 without one. If `target_update_interval` is given, it is 1: a
        hard copy.
    :param gamma: The discount. Rewards count for about 1 / (1 - gamma) steps.
    :param train_freq: Steps of the vector env between rounds of updates, or a pair such as `(1, "episode")`. By
        default it follows from `replay_ratio`, and without one is 4.
    :param gradient_steps: Updates in each round, or -1 for one to each transition gathered. By default it follows from
        `replay_ratio`, and without one is 1.
    :param replay_buffer_class: By default `ReplayBufferPlus`. Any SB3 buffer works, such as `HerReplayBuffer`.
    :param replay_buffer_kwargs: Further arguments for that class.
    :param optimize_memory_usage: For SB3's buffers. It has no effect on ours, which is smaller already.
    :param n_steps: Rewards to sum before bootstrapping. More spread a reward sooner, but also count those of
        exploratory actions. By default up to 5 (see `cut_returns`), up to 2 with memory, or 1 with branches or a
        buffer class that is not ours.
    :param target_update_interval: Environment steps between target updates, counted over all envs. By default 1.
    :param exploration_fraction: Share of the run over which the exploration rate falls. By default 0.3.
    :param exploration_initial_eps: The first exploration rate. By default 1, or 0 if `noisy`.
    :param exploration_final_eps: The last exploration rate. By default 0.01, or 0 if `noisy`.
    :param max_grad_norm: A longer gradient is scaled down to this length.
    :param stats_window_size: Episodes over which logged scores are averaged.
    :param tensorboard_log: A folder for TensorBoard's files.
    :param policy_kwargs: Arguments for the policy, such as `net_arch` or `features_extractor_class`.
    :param verbose: 1 prints the logs.
    :param seed: Makes the run repeatable.
    :param device: "auto" is a GPU if there is one, except for a small MLP, which is faster on the CPU.
    :param _init_setup_model: Whether to build the networks now. `load` builds them later.
    :param auto_scale: Fit the scales of observations and values inside the network, so that the env's units do not
        matter. On by default, unless the policy builds a network of its own.
    :param replay_ratio: Gradient steps for each transition gathered, however many envs there are. By default 1/4, or
        1/16 for an image network, and a quarter of that with memory, unless `train_freq` or `gradient_steps` is given.
    :param lr_cooldown: Share of each call of `learn`, at its end, over which the learning rate falls to 0. By
        default 1, or 0 if `learning_rate` is given.
    :param gamma_warmup: Share of the run, at its start, over which the discount rises from 0.5 to `gamma`. By default
        0.6 for a new network with branches or demonstrations, and otherwise 0.
    :param cut_returns: End an n-step return before an action that the network now holds to be clearly worse than the
        best. On by default, unless `n_steps` is given.
    :param explore_until_reward: Keep the exploration rate at 1 / sqrt(1 + rewards so far that were not 0) or above. On
        by default, unless `noisy`, or an argument that shapes the rate is given.
    :param hidden_size: Width of the two hidden layers, if `policy_kwargs` has no `net_arch`. By default 128, or 64
        with an extractor or a network of your own.
    :param branching: For actions of several parts: value each part on its own, rather than every joint action. By
        default, if there are more than 128 of those.
    :param predict_rewards: Also train the last hidden layer to predict rewards, which carry none of the noise of
        bootstrapping. On by default with branches or memory, unless the policy builds a network of its own.
    :param recall_actions: For a policy with memory, give it its last action with each observation. On by default,
        unless the policy builds a network of its own.
    :param sequence_length: For a policy with memory, the steps of each replayed sequence that it learns. By default 32.
    :param burn_in: The steps before those, which have no loss, and bring the sequence's stored state up to date.
    :param double_q: Let the online network select the next action and the target network value it. Taking the maximum
        of one noisy estimate would overestimate.
    :param dueling: Compute Q as V + A - mean(A), so that a state's value is learned from every action.
    :param prioritized: Replay transitions with large errors more often: True or "proportional", "rank", "greedy",
        False, or a `Sampler` class. By default False, unless a `per_` argument is given, or a buffer class that is
        not ours has priorities.
    :param per_alpha: How strongly priorities shape the draws; 0 is uniform. By default 0.6.
    :param per_beta: First exponent of the importance weights, which undo that bias; by default 0.4. It rises to 1.
    :param per_eps: Added to each priority, so that every transition can be drawn. By default 1e-6.
    :param greedy_fraction: Share of each "greedy" batch that goes to the largest TD errors.
    :param loss: Of the scalar head: "mse", "huber" as in SB3, or a function of (B, 1) `(q_values, targets)` that
        returns a loss for each transition.
    :param extra_loss: A function of `(q_net, batch, q_values)`, whose mean is added to the loss.
    :param reward_clip: Learn from rewards clipped to plus or minus this. Logged scores stay real.
    :param head: "scalar"; one that learns the distribution of returns: "categorical", "quantile" or "implicit"; or a
        `Head` class.
    :param n_atoms: How many returns describe a distribution. By default 51, 200 and 32 for those three heads.
    :param support: The lowest and highest return of the categorical head. By default it fits itself, or without
        `auto_scale` is what rewards within `reward_clip`, or else within 1, can add up to.
    :param exploration: "ez_greedy", which holds each random action for a while; "epsilon_greedy"; "boltzmann"; or
        an `Exploration` or its class.
    :param exploration_steps: Environment steps over which the rate falls, in place of `exploration_fraction`.
    :param exploration_schedule: The rate as a function of the progress remaining, in place of the straight line. The
        progress is through `exploration_steps` if that is given, and otherwise through the run.
    :param noisy: Explore through learned noise on the weights of linear layers.
    :param noisy_std: The noise's initial scale.
    :param munchausen: Add the policy's scaled log-probability of each action to its reward, and bootstrap softly.
    :param munchausen_alpha: The weight of that bonus.
    :param munchausen_temperature: Of the softmax policy. By default it fits itself, or without `auto_scale` is 0.03.
    :param munchausen_clip: The least that the bonus can be before it is weighted. By default -1, or it fits
        itself if the temperature does.
    :param layer_norm: Normalize each hidden layer before its activation. On by default, except with an extractor or
        a network of your own.
    :param random_shift: Shift sampled images by up to this many pixels. True is 4.
    :param use_masking: Obey the env's `action_masks()`, or else its observations' `"action_mask"`, if it has either.
    :param n_actors: Processes that each build their own `env`, which must be an id or a function, and act in it while
        this one learns. Such a run is not repeatable bit for bit.
    :param actor_backend: Where they run: "processes" on this machine, or "ray" on the cluster you are connected to.
    :param actor_options: Ray's options for each of them, such as `{"num_cpus": 2}`.
    :param actor_timeout: Seconds after which an actor that is stuck in one step or reset is restarted.
    :param checkpoint_dir: A folder for the whole run: its checkpoint, settings, logs, evaluations and best model.
    :param checkpoint_interval: Environment steps between checkpoints. By default, one is written every ten minutes.
    :param auto_resume: Let `learn` continue the run that is in `checkpoint_dir`, up to the total that it is given.
    :param accelerate: False runs plain torch, with none of our speed tricks. A list of their names allows just those.
    :param precision: Of image extractors during updates: "fp32", "bf16", or "auto" for bf16 where it is native.
    :param compile: Run the loss through `torch.compile`, which on a GPU also captures it as CUDA graphs.
    :param n_threads: Torch's threads during `learn`. By default, what suits the network and the free cores.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = ALIASES
    action_space: Any
    env: VecEnv
    replay_buffer: ReplayBuffer
    train_freq: Any
    checkpoint_dir: Any
    checkpoint_interval: Any
    if TYPE_CHECKING:  # The other settings, which the decorator adds.

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    _settings: Settings = None  # type: ignore[assignment]  # Until the model is set up.
    _masks: np.ndarray | None = None  # Of the training envs, now.
    _state: State | None = None  # Of a policy's memory of the training envs, before it has seen `_last_obs`.
    _next_state: State | None = None
    _stepper: Stepper | None = None
    _make_env: Callable[[], Any] | None = None
    _feed: feed.Feed | None = None  # While actors run.
    _is_learning = False
    _is_collecting = False
    _is_choosing = False  # While a subclass's `predict` is asked for the training envs' actions.
    _run: Run | None = None
    _is_copy_of_a_run = False
    _failure: loop.Failure | None = None
    _evaluated_as: list[Any] | None = None
    _learns_with_masks = False
    _owes_seeding = False
    _saved_scaling: dict[str, Any] | None = None
    _learns_scaled_rewards = False

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | Callable[[], GymEnv],
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int = TrainingConfig.learning_starts,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float = ReplayConfig.gamma,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = TrainingConfig.optimize_memory_usage,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float = LearnerConfig.max_grad_norm,
        stats_window_size: int = TrainingConfig._stats_window_size,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        auto_scale: bool | None = None,
        replay_ratio: float | None = None,
        lr_cooldown: float | None = None,
        gamma_warmup: float | None = None,
        cut_returns: bool | None = None,
        explore_until_reward: bool | None = None,
        hidden_size: int | None = None,
        branching: bool | None = None,
        predict_rewards: bool | None = None,
        recall_actions: bool | None = None,
        sequence_length: int | None = None,
        burn_in: int = ReplayConfig.burn_in,
        double_q: bool = LearnerConfig.double_q,
        dueling: bool = NetworkConfig.dueling,
        prioritized: bool | str | Callable[..., Any] | None = None,
        per_alpha: float | None = None,
        per_beta: float | None = None,
        per_eps: float | None = None,
        greedy_fraction: float = ReplayConfig.greedy_fraction,
        loss: str | Callable[..., th.Tensor] = LearnerConfig.loss,
        extra_loss: str | Callable[..., th.Tensor] | None = None,
        reward_clip: float | None = None,
        head: str | Callable[..., Any] = NetworkConfig.head,
        n_atoms: int | None = None,
        support: tuple[float, float] | None = None,
        exploration: Any = ActorConfig.exploration,
        exploration_steps: int | None = None,
        exploration_schedule: str | Schedule | None = None,
        noisy: bool = NetworkConfig.noisy,
        noisy_std: float = NetworkConfig.noisy_std,
        munchausen: bool = LearnerConfig.munchausen,
        munchausen_alpha: float = LearnerConfig.munchausen_alpha,
        munchausen_temperature: float | None = None,
        munchausen_clip: float | None = None,
        layer_norm: bool | str | None = None,
        random_shift: bool | int = LearnerConfig.random_shift,
        use_masking: bool = TrainingConfig.use_masking,
        n_actors: int = TrainingConfig.n_actors,
        actor_backend: str = TrainingConfig.actor_backend,
        actor_options: dict[str, Any] | None = None,
        actor_timeout: float = TrainingConfig.actor_timeout,
        checkpoint_dir: str | os.PathLike | None = None,
        checkpoint_interval: int | None = None,
        auto_resume: bool = TrainingConfig.auto_resume,
        accelerate: bool | Collection[str] = AccelerationConfig.accelerate,
        precision: str = AccelerationConfig.precision,
        compile: bool = AccelerationConfig.compile,
        n_threads: int | None = None,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in RULES}
        defaults.require_one_pace(settings)
        env, self._make_env = makers.built(env, verbose)
        self._env_calls = CallLog()
        super().__init__(
            policy,
            env,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=dict(replay_buffer_kwargs or {}),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=dict(policy_kwargs or {}),
            verbose=verbose,
            device=device,
            _init_setup_model=False,
        )
        vars(self).update(settings)
        self._tau_is_default, self._device_is_auto = tau is None, device == "auto"
        self._buffer_size_is_default = buffer_size is None
        self._progress = Progress()
        self._logger = Logger(None, [])  # For `train` without `learn`, which sets up the real one.
        if _init_setup_model:
            self._setup_model()

    # Wiring

    @staticmethod
    @override
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = DQN._wrap_env(with_plain_observations(env), verbose, monitor_wrapper)
        EnvActions(env.action_space)  # It refuses a space that we cannot act in.
        return env

    @override
    def _setup_model(self) -> None:
        """Check and derive here, not in the constructor: `load` writes its overrides straight into the attributes."""
        self.replay_buffer_class = self.replay_buffer_class or ReplayBufferPlus
        self.policy_class = COUNTERPARTS.get(self.policy_class, self.policy_class)
        given = vars(self) | (self._settings.by_name() if self._settings else {})
        self._settings = settings = building.completed(given)
        vars(self).update(settings.by_name())
        if run := self._current_run():
            with run.folder.locked():
                run.require_free_folder()  # A folder that `learn` would refuse is refused now.
        self._setup_lr_schedule()
        self._default_schedule = building.epsilon_schedule(settings.training)
        self._threads = ThreadBudget(settings.acceleration)
        if self.env is not None:
            require_same_origin(self.observation_space, self.env.observation_space)
        self._layout = layout_of(self.observation_space)
        self._observed_masks = ObservedMasks(self.observation_space, self.action_space)

        vars(self).pop("_actor", None)
        self.set_random_seed(self.seed)
        if self.replay_buffer is None:
            self.replay_buffer = building.make_buffer(self, settings)
        self._adapter = adapter.Replay(self.replay_buffer, settings.replay)
        if self.gamma_warmup:
            self._adapter.require_ours("give a `gamma_warmup`", "Pass `gamma_warmup=0`, or use")
        policy = building.make_policy(self, settings.network, given)
        if self._device_is_auto and settings.acceleration.uses("device") and self.device.type != "cpu":
            self._prefer_cpu_if_small(policy)
        self._wired_policy = self.policy = policy.to(self.device)
        # Acting and learning take turns, so one generator serves both.
        self._actor = Actor(self.policy, settings.actor, settings.acceleration, generators.new_generator())
        self._learner = Learner(self.policy, settings.learner, settings.acceleration, self._actor.rng)
        self._create_aliases()

    def _prefer_cpu_if_small(self, policy: DQNPolicy) -> None:
        if is_small(policy.q_net, self.batch_size) and not self.compile:
            self.device = self.replay_buffer.device = th.device("cpu")
            if self.verbose:
                print("Using cpu device instead, which is faster for so small a network")

    @override
    def _create_aliases(self) -> None:
        super()._create_aliases()
        # For subclasses that update the target network as SB3 does.
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])

    def _follow_policy(self) -> None:
        """Users replace `policy`, with a compiled one or another model's."""
        self._wired_policy, policy = self.policy, building.uncompiled(self.policy)
        if policy is not self._actor.policy:
            self._actor.policy = self._learner.policy = policy
            self._settings = self._settings._replace(network=getattr(policy, "design", NetworkConfig(dueling=False)))
            self._create_aliases()

    @override
    def __getstate__(self) -> dict[str, Any]:
        # A pickled actor takes a cut-down copy of the policy.
        # The copy of a model is another run, and the checkpoint is not its own.
        has_run = self._is_copy_of_a_run or bool(self._run and self._run.has_begun)
        left_behind = dict.fromkeys(("_wired_policy", "_stepper", "_feed", "_run"))
        return vars(self) | left_behind | {"_is_copy_of_a_run": has_run}

    @property
    def actor(self) -> Actor:  # type: ignore[override]
        if self.policy is not self._wired_policy:
            self._follow_policy()
        return self._actor

    @property
    def learner(self) -> Learner:
        if self.policy is not self._wired_policy:
            self._follow_policy()
        return self._learner

    @property
    def _replay(self) -> adapter.Replay:
        if self._adapter.buffer is not self.replay_buffer:
            self._adapter = adapter.Replay(self.replay_buffer, self._settings.replay)
        return self._adapter

    def _change_setting(self, group: int, name: str, value: Any) -> Any:
        """Called when a setting's attribute is assigned. Return the clean value."""
        config = self._settings[group]
        if config is self._settings.replay and self.replay_buffer is not None:
            self._replay  # noqa: B018  (A new buffer's own choices come first, so that this one overrides them.)
        if name == "sequence_length":
            building.require_memory_for(name, value, self.policy_class)
        previous = getattr(config, name)
        config.update(**{name: value})
        for other, off in defaults.OVERRULED.get(name, {}).items():
            setattr(self, other, off)
        if name == "tau":
            self._tau_is_default = False
        if name == "replay_ratio" and self._tau_is_default and self.tau < 1:
            self._settings.learner.tau = defaults.tau_for(self.replay_ratio)
        if name == "learning_rate":
            self._setup_lr_schedule()
        if name in defaults.EPSILON_SETTINGS:
            self._default_schedule = building.epsilon_schedule(self._settings.training)
        if name in ("exploration_initial_eps", "per_beta") and getattr(config, name) != previous:
            getattr(self._progress, models.FIRST_VALUES[name]).restart(self.num_timesteps)
        return getattr(config, name)

    @override
    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._owes_seeding = False
            rng = generators.new_generator()
            if "_actor" in vars(self):
                self._actor.seed(rng)
                self._replay.seed(rng)

    # Acting

    def q_values(
        self, observation: Any, state: State | None = None, episode_start: Any = None, *, actions: Any = None
    ) -> np.ndarray:
        """The online network's value of each choice: shape (choices,) for one observation, (B, choices) for B.

        :param state: With `episode_start`, as for `predict`.
        :param actions: One for each observation. Only their values are then returned.
        """
        return self.actor.q_values(self._network_input(observation), state, episode_start, actions)

    def return_distribution(
        self, observation: Any, state: State | None = None, episode_start: Any = None, *, actions: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The possible returns, ascending, and their probabilities: shaped as `q_values` are, and then (n_atoms,)."""
        return self.actor.return_distribution(self._network_input(observation), state, episode_start, actions)

    @override
    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State | None]:
        """Choose the best actions that `action_masks` allow. Unless `deterministic`, explore as in training.

        :param state: For a policy with memory, what the last call returned, or None at first.
        :param episode_start: Which envs have just been reset, and so must forget.
        """
        if action_masks is None:
            action_masks = getattr(observation, "action_masks", None)
        if self._saved_scaling or self._layout:
            observation = self._network_input(observation)
        if action_masks is None and (action_masks := self._masks_in(observation)) is None and self._learns_with_masks:
            self._require_masks_not_needed()
        if self._is_choosing and episode_start is None:
            episode_start = self._last_episode_starts
        rate = None if deterministic else self.exploration_rate
        return self.actor.act(observation, rate, action_masks, episode_start, state, is_training=self._is_choosing)

    _our_predict = staticmethod(predict)  # To tell whether it has been overridden.

    def _network_input(self, observation: Any) -> Observations:
        return normalization.network_input(self, self._layout.to_plain(observation) if self._layout else observation)

    def _masks_in(self, observations: Any) -> Any:
        """The (B, M) masks that are part of plain `observations`, if any are."""
        return self._observed_masks.read(observations) if self._observed_masks and self.use_masking else None

    def _require_masks_not_needed(self) -> None:
        if self.use_masking and not self._is_choosing:
            raise ValueError(
                "This model learned with action masks, and without them would choose illegal actions. Pass "
                "`action_masks=env.action_masks()` to `predict`, or evaluate with `evaluate_policy` from "
                "sb3_contrib.common.maskable.evaluation. To allow every action, set `model.use_masking = False`."
            )

    # Learning

    @override
    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DQNPlus",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3, except that a later call does not explore and warm up all over again unless asked to.

        :param reset_num_timesteps: By default, only the step count starts again. If True, so do epsilon, beta and the
            random steps before `learning_starts`. If False, nothing does.
        """
        if offline.has_no_env(self.env):
            raise ValueError("This model has no `env` to learn in: pass one to `load` or `set_env`.")
        if self._progress.is_offline and not self._replay.n_logged and not self.auto_resume:
            message = "Without the logs, the model may lose what it learned from them: call `add_episodes` again."
            warnings.warn(message, stacklevel=2)
        calls.learn(
            self, False, total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
        return self

    def add_episodes(self, episodes: Iterable[Any], demonstrations: bool = False) -> Self:
        """Keep logged episodes for good, and replay them beside any online steps. If one is faulty, none is added.

        :param episodes: A Minari dataset, or dicts with `observations` (one more than the steps), `actions`, `rewards`,
            `terminations`, `truncations` and optionally `action_masks`. They are read one at a time.
        :param demonstrations: Also draw the agent towards their actions, for the first half of the next `learn`.
        """
        offline.add_episodes(self, episodes, arguments.clean("demonstrations", demonstrations, arguments.SWITCH))
        return self

    def learn_offline(
        self,
        n_updates: int,
        callback: MaybeCallback = None,
        log_interval: int = 1000,
        tb_log_name: str = "DQNPlus",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Learn from what has been stored, by conservative Q-learning, with no env step. The rest is as for `learn`.

        Each update counts as a step of one env, and `log_interval` counts updates.
        """
        n_updates = arguments.clean("n_updates", n_updates, arguments.count(0))
        if not self._replay.n_logged:
            raise ValueError("There are no logged episodes to learn from: call `add_episodes` first.")
        if self.env is None:
            self.set_env(offline.no_envs(self.observation_space, self.action_space, self.n_envs))
        calls.learn(self, True, n_updates, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @classmethod
    def from_spaces(
        cls, policy: Any, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int = 1, **kwargs: Any
    ) -> Self:
        """A model with no env, for `add_episodes` and `learn_offline`. `kwargs` are the constructor's.

        :param n_envs: How many envs it can be given later, by `set_env`.
        """
        return cls(policy, offline.no_envs(observation_space, action_space, n_envs), **kwargs)

    @override
    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        normalizer, replay, progress = self._vec_normalize_env, self._replay, self._progress
        if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != self.observation_space:
            raise ValueError(
                "VecNormalize must wrap VecFrameStack and VecTransposeImage, not the other way round: "
                "the buffer keeps the observations that VecNormalize receives."
            )
        if is_masked := self.use_masking and masks.has_masks(self.env):
            replay.require_ours("keep the env's action masks", "Pass `use_masking=False`, or use")
        replay.require_room_for_sequences(self.n_actors)
        self.lr_schedule(1)  # One that could not be loaded says so now, before anything has changed.
        self._learns_with_masks, scaler = is_masked or (progress.is_offline and replay.has_logged_masks), self._scaler()
        self._learns_scaled_rewards = scaler is not None and scaler.norm_reward

        if reset_num_timesteps or self._last_obs is None:  # SB3 is about to reset the envs.
            replay.truncate_episodes()
            self._state = None
        if reset_num_timesteps:
            progress.n_earlier_steps += self.num_timesteps
            progress.rollout_steps = progress.rollout_episodes = 0
        if reset_num_timesteps or self.num_timesteps + total_timesteps != self._total_timesteps:  # Not a resumed call.
            progress.call_start = 0 if reset_num_timesteps else self.num_timesteps
        for annealing in progress.annealings:
            annealing.plan(self.num_timesteps, total_timesteps, reset_num_timesteps)
        # SB3's off-policy step would mark our newest row as a true ending, under `optimize_memory_usage`.
        setup_learn = partial(BaseAlgorithm._setup_learn, self) if replay.is_ours else super()._setup_learn
        run = None if reset_num_timesteps else self._run
        logger = run and run.logs.own_logger(self, tb_log_name)
        self._logger = logger or self._logger
        with evaluations.lending(self, _custom_logger=self._custom_logger or bool(logger)):
            setup = setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._masks = masks.current(self.env) if is_masked else None
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return setup

    collect_rollouts = loop.collect_rollouts
    _sample_action = steps.sample_action
    _store_transition = steps.store_transition
    train = updates.train
    _update_learning_rate = updates.update_learning_rate

    @override
    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot, which would take a decaying learning rate below zero.
        self._current_progress_remaining = 1 - min(num_timesteps / max(total_timesteps, 1), 1.0)
        for annealing in self._progress.annealings:
            annealing.advance(num_timesteps, total_timesteps)
        self._update_exploration_rate()

    def _update_exploration_rate(self) -> None:
        epsilon, n_steps = self._progress.epsilon, self._settings.training.exploration_steps
        share = min(epsilon.n_steps(self.num_timesteps) / n_steps, 1.0) if n_steps else epsilon.share
        rate = self.exploration_schedule(1 - share)
        if rate is None or not 0 <= rate < math.inf:
            raise ValueError(f"`exploration_schedule` must return a finite number of at least 0, not {rate!r}.")
        if self._settings.training.explore_until_reward:
            rate = self._progress.default_exploration(rate)
        self.exploration_rate = rate

    @property
    def exploration_schedule(self) -> Schedule:
        """The user's own, or else the straight line that the other exploration settings describe."""
        return self._settings.training.exploration_schedule or self._default_schedule

    @exploration_schedule.setter
    def exploration_schedule(self, schedule: Schedule | None) -> None:
        self._settings.training.exploration_schedule = schedule
        self.explore_until_reward &= schedule is None

    @property
    def beta(self) -> float:
        """The current exponent of the importance weights."""
        first = self.per_beta
        return first + (1 - first) * self._progress.beta.share

    @override
    def _on_step(self) -> None:
        self._n_calls += 1
        self._learner.steps_since_target_update += self.n_envs
        if not self._is_collecting:  # A rollout makes its target updates at its end.
            self.learner.update_target()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    # Saving. Opening any of these files runs pickle.

    @override
    def save(self, path: files.Source, exclude: Any = None, include: Any = None) -> None:
        """As in SB3, except that a file is replaced only by a whole one."""
        vars(self).update(models.attributes_of_parts(self))
        write, target = partial(super().save, exclude=exclude, include=include), files.destination(path, "zip")
        if target is None:
            write(path)
        elif not (self._run and self._run.evaluations.save_if_best(target, write)):
            with files.replacing(target) as file:
                write(file)

    @override
    def _excluded_save_params(self) -> list[str]:
        parts = ["_settings", "_actor", "_learner", "_adapter", "_threads", "_progress", "_stepper", "_wired_policy"]
        rebuilt = ["_default_schedule", "_device_is_auto", "_layout", "_observed_masks"]
        rebuilt += ["batch_norm_stats", "batch_norm_stats_target"]
        # With `checkpoint_dir`, an old copy of the model could write over the run's newer checkpoint.
        of_this_run = [*OF_THE_FOLDER, "_run", "_masks", "_owes_seeding", "_make_env", "_env_calls", "_feed"]
        passing = ["_is_learning", "_is_collecting", "_is_choosing", "_failure", "_is_copy_of_a_run", "_next_state"]
        return [*super()._excluded_save_params(), *parts, *rebuilt, *of_this_run, *passing]

    @classmethod
    @override
    def load(
        cls,
        path: files.Source,
        env: GymEnv | str | Callable[[], GymEnv] | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3, for models of DQNPlus and of SB3's DQN. `kwargs` mean what they would mean to the constructor."""
        env, make_env = makers.built(env)
        options: Any = {
            "env": env,
            "device": device,
            "print_system_info": print_system_info,
            "force_reset": force_reset,
        }
        model = models.load(cls, partial(super().load, **options), path, custom_objects, kwargs)
        model._make_env = make_env
        if make_env is None and "n_actors" not in kwargs:  # With an env that is built already, it learns in that.
            model.n_actors = 0
        return model

    @classmethod
    def load_to_play(cls, path: files.Source, env: GymEnv | None = None) -> Self:
        """Load onto the CPU, with no room for a buffer. Some, such as HER's, could not be built without an env."""
        return cls.load(path, env, "cpu", replay_buffer_class=None, replay_buffer_kwargs={}, buffer_size=1)

    @override
    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        optimizers.rebuild(self.learner.policy, vars(self).pop("_loaded_optimizer", None))
        models.require_same_shapes(self.learner.policy, parameters.get("policy", {}))
        super().set_parameters(parameters, exact_match, device)

    @override
    def save_replay_buffer(self, path: files.Source) -> None:
        buffers.save(self, path)

    @override
    def load_replay_buffer(self, path: files.Source, truncate_last_traj: bool = True) -> None:
        """Load transitions and priorities, to be sampled by this model's settings. SB3's own buffers are converted."""
        buffers.load(self, path, truncate_last_traj)

    @override
    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """As in SB3. `env` may also be an id or a function, as for the constructor."""
        if self._feed:
            raise ValueError("Actors keep their envs through a call of `learn`. Call `set_env` between two calls.")
        self._saved_scaling = normalization.latest(self)
        env, make_env = makers.built(env, self.verbose)
        env = self._wrap_env(env, self.verbose)
        if self.env is not None and self.seed is not None and offline.has_no_env(self.env):
            env.seed(self.seed)  # As the constructor would have.
        require_same_origin(self.observation_space, env.observation_space)
        super().set_env(env, force_reset)
        self._make_env, self._env_calls = make_env, CallLog()
        normalization.hand_over(self)

    @override
    def get_env(self) -> Any:
        """With `n_actors`, what you set through it also reaches the envs of later actors."""
        is_between_calls = self.n_actors and self.env is not None and not self._feed
        return LoggedEnvs(self.env, self._env_calls) if is_between_calls else self.env

    def _scaler(self) -> VecNormalize | None:
        """What scales the buffer's raw observations and rewards for the network."""
        return (self._saved_scaling and normalization.own_scaler(self)) or self._vec_normalize_env

    def _current_run(self) -> Run | None:
        if self.checkpoint_dir is None:
            self._run = None
        elif self._run is None or self._run.folder.path != Path(self.checkpoint_dir):
            self._run = Run(self, self.checkpoint_dir)
            self.checkpoint_dir = self._run.folder.path
        return self._run

    @classmethod
    def resume(
        cls,
        path: str | os.PathLike,
        env: GymEnv | str | Callable[[], GymEnv] | None = None,
        callback: MaybeCallback = None,
        progress_bar: bool = False,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *,
        n_actors: int | None = None,
    ) -> Self:
        """Finish the planned steps of the run whose `checkpoint_dir` was `path`, and return its model.

        :param env: Built as the run's own was. A model that `from_spaces` built needs none.
        :param custom_objects: As for `load`.
        :param n_actors: By default the run's own number, or 0 if `env` is neither an id nor a function.
        """
        learn_kwargs = {"callback": callback, "progress_bar": progress_bar}
        return calls.resume(cls, Path(path), env, device, custom_objects, n_actors, learn_kwargs)
