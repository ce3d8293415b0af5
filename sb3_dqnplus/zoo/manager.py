"""What the zoo's ExperimentManager does differently for our algorithm."""

import io
import os
import shlex
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import closing, redirect_stdout, suppress
from copy import copy
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, override

import optuna
from gymnasium import spaces
from optuna.storages.journal import JournalFileBackend, JournalStorage
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.save_util import is_json_serializable
from stable_baselines3.common.vec_env import VecEnv

from sb3_dqnplus import arguments
from sb3_dqnplus.config import NetworkConfig, clean
from sb3_dqnplus.distributed.cluster import join_named_cluster
from sb3_dqnplus.formats import files as saved_files
from sb3_dqnplus.networks.policies import suits_nature_cnn
from sb3_dqnplus.runs.evaluations import lending
from sb3_dqnplus.runs.settings import OF_THE_FOLDER, described
from sb3_dqnplus.runs.training_log import TrainingLog
from sb3_dqnplus.saving.models import FIRST_VALUES
from sb3_dqnplus.spaces.observations import image_keys
from sb3_dqnplus.vec_envs.makers import Maker
from sb3_dqnplus.vec_envs.masks import carrying_masks
from sb3_dqnplus.vec_envs.plain import plain_inside
from sb3_dqnplus.zoo import ALGO, CONFIG, config_places, search_space
from sb3_dqnplus.zoo.greedy_score import greedy_score
from sb3_dqnplus.zoo.zoo_run import ZooRun, describe_command

SHARE_FOR_SCORING, LONGEST_SCORING = 0.05, 15.0  # Of the time spent training, and in seconds.

HYPERPARAMS_SAMPLER[ALGO] = lambda trial, *_: search_space.sample(trial)
HYPERPARAMS_CONVERTER[ALGO] = search_space.as_arguments


def adopt(manager: ExperimentManager) -> None:
    """The zoo's scripts name the class that they build, so ours is put in afterwards."""
    if not isinstance(manager, Manager):
        manager.__class__ = type(type(manager).__name__, (Manager, type(manager)), {})
    config = Path(manager.config)
    # Without `-conf`, the zoo looks among its own recipes.
    if config in config_places(Path(str(files("rl_zoo3")))) and not config.exists():
        manager.config = CONFIG
    elif not config.exists() and (shipped := Path(CONFIG).with_name(config.name)).is_file() and not config.parent.name:
        manager.config = str(shipped)  # `-conf rainbow.yml` works from any folder.
    # A run may be resumed from another folder.
    manager.tensorboard_log = manager.tensorboard_log and os.path.abspath(manager.tensorboard_log)


def _is_seed_given() -> bool:
    """If not, the zoo has drawn one of its own by now."""
    return any(option.startswith("--see") for option in sys.argv)


def _policy_for(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if suits_nature_cnn(space) else "MlpPolicy"


class Manager(ExperimentManager):
    _use_masking = True

    @override
    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.trial_id is not None:
            self._repeat_trial(self.trial_id)
        try:
            hyperparams, saved = super().read_hyperparameters()
        except (AttributeError, TypeError) as error:
            example = f"{self.env_name.gym_id}: {{n_timesteps: 1e5}}"
            raise ValueError(f"{self.config} is empty, or is not a set of recipes like `{example}`.") from error
        if "n_timesteps" not in hyperparams and self.n_timesteps <= 0:
            raise ValueError(f"The recipe in {self.config} has no `n_timesteps`. Add that, or pass `-n`.")
        hyperparams.setdefault("n_timesteps", saved.setdefault("n_timesteps", self.n_timesteps))
        hyperparams["policy"] = hyperparams.get("policy") or ""  # It is chosen once the env is known.
        # The zoo reads these itself, and YAML's `1e5` is text.
        for name in hyperparams.keys() & {"n_timesteps", "n_envs", "frame_stack"}:
            if hyperparams[name] is not None:
                hyperparams[name] = saved[name] = arguments.clean(name, hyperparams[name], arguments.count(0))
        with suppress(KeyError, ValueError, TypeError):
            hyperparams["learning_rate"] = float(hyperparams["learning_rate"])

        self._saved_config = saved
        if self.optimize_hyperparameters:  # Trials would fight over one folder, and must be repeatable.
            hyperparams.update(checkpoint_dir=None, checkpoint_interval=None, auto_resume=False, n_actors=0)
        elif folder := clean("checkpoint_dir", hyperparams.get("checkpoint_dir")):
            saved["checkpoint_dir"] = os.path.abspath(folder)
        elif "checkpoint_dir" not in hyperparams or self._keeps_checkpoint:
            if clean("auto_resume", hyperparams.get("auto_resume", False)):
                self._find_earlier_start()
            hyperparams["checkpoint_dir"] = self.save_path
        return hyperparams, saved

    @property
    def _keeps_checkpoint(self) -> bool:
        """Whether checkpoints were asked for. Otherwise they only guard the run until it has finished."""
        return any(clean(name, self._saved_config[name]) for name in self._saved_config.keys() & OF_THE_FOLDER)

    def _find_earlier_start(self) -> None:
        """Take the newest folder that this same command made, whatever its number of steps."""
        ignored = {"n_timesteps", "policy", *["seed"] * (not _is_seed_given())}
        ours = describe_command(vars(self.args), self._saved_config)
        for path in sorted(Path(self.log_path).glob("*/*/args.yml"), key=os.path.getmtime, reverse=True):
            run = ZooRun(path.parents[1])
            with suppress(ValueError):  # Another run may be writing its settings.
                theirs = run.settings()
                if run.checkpoint and all(
                    described(ours.get(name)) == described(theirs.get(name)) for name in {*ours, *theirs} - ignored
                ):
                    self.save_path, self.params_path = str(run.path), str(run.settings_path)
                    self.seed = self.args.seed = run.args["seed"]
                    return

    def _repeat_trial(self, number: int) -> None:
        """Take its arguments and seed, unless others are given. The zoo itself would take trial 0 for no trial."""
        if not (self.storage and self.study_name):
            raise ValueError("`--trial-id` needs the `--storage` and `--study-name` of its study.")
        storage: Any = self.storage
        if storage.endswith(".log"):
            storage = JournalStorage(JournalFileBackend(storage))
        trials = optuna.load_study(study_name=self.study_name, storage=storage).trials
        if number not in range(len(trials)):
            raise ValueError(f"`--trial-id` must be from 0 to {len(trials) - 1}, not {number}.")
        notes, sampled = trials[number].user_attrs, search_space.as_arguments(trials[number].params)
        self.custom_hyperparams = notes["chosen"] | sampled | (self.custom_hyperparams or {})
        self.trial_id = None
        if not _is_seed_given():
            self.seed = self.args.seed = notes["seed"]
            print(f"Using the seed of trial {number}: {self.seed}")

    @override
    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        self._use_masking = hyperparams.get("use_masking", True)
        return super()._preprocess_hyperparams(hyperparams)

    @override
    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> Any:
        """The zoo's one step that sees both the recipe and the env."""
        space, policy = env.observation_space, hyperparams["policy"]
        if not policy or (policy == "MlpPolicy" and isinstance(space, spaces.Dict)):
            hyperparams["policy"] = saved["policy"] = _policy_for(space)
        return super()._preprocess_action_noise(hyperparams, saved, env)

    @override
    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> Any:
        """As with `policy_kwargs`, the saved network stands, whatever the recipe says today."""
        chosen = set(self.custom_hyperparams or ())
        from_recipe = vars(NetworkConfig()).keys() - chosen
        # A recipe that repeats where a schedule began does not ask for it to begin again. Code is saved as a dict.
        saved = saved_files.checked_attributes(self.trained_agent)
        repeated = {
            name
            for name in hyperparams.keys() & FIRST_VALUES.keys() - chosen
            if isinstance(saved.get(name), dict)
            or saved.get(name) == (hyperparams[name] and clean(name, hyperparams[name]))
        }
        kept = {name: value for name, value in hyperparams.items() if name not in from_recipe | repeated}
        model = super()._load_pretrained_agent(kept, env)
        for name in from_recipe:
            value = getattr(model, name)
            if name in hyperparams and clean(name, hyperparams[name]) != value:
                print(f"Keeping the saved network's {name}={value!r}, not the recipe's {hyperparams[name]!r}")
                self._saved_config[name] = value
        return model

    @override
    def setup_experiment(self) -> Any:
        # Runs may take turns in one `checkpoint_dir`, and this tells whose checkpoint is there.
        self.args.run_id = uuid.uuid4().hex
        results: Any = super().setup_experiment()
        if results:
            vars(results[0])["_zoo_run_id"] = self.args.run_id
            results[0]._make_env = self.env_maker()
            if results[0].actor_backend == "ray":
                join_named_cluster()
            # Runs that share a machine must follow its load, which matters more than resuming bit for bit.
            results[0]._threads.may_pin = self._keeps_checkpoint
        return results

    @override
    def save_trained_model(self, model: Any) -> None:
        """The zoo's last step, even after a Ctrl-C."""
        self.create_log_folder()
        super().save_trained_model(model)
        if model._run and model._run.is_cut_short:
            self.print_next_command("resume")
            return
        if model._run and not self._keeps_checkpoint:
            model._run.folder.remove_checkpoint()
        if self.n_eval_episodes:
            seconds = min((time.time_ns() - model.start_time) / 1e9 * SHARE_FOR_SCORING, LONGEST_SCORING)
            with redirect_stdout(io.StringIO()):
                envs = self.create_envs(1, eval_env=True)
            with closing(envs):
                print(greedy_score(model, envs, seconds))
        self.print_next_command("report")

    def print_next_command(self, command: str) -> None:
        aim = {"resume": "To finish the run", "report": "To see what it has learned"}[command]
        print(f"{aim}: dqnplus {command} {shlex.quote(Path(self.save_path).as_posix())}")

    @override
    def create_callbacks(self) -> None:
        super().create_callbacks()
        # The checkpoints may be off, or elsewhere. It comes first, as a callback that raises cuts off those after it.
        self.callbacks.insert(0, TrainingLog(self.save_path))

    @override
    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        with lending(self, vec_env_class=plain_inside(self.vec_env_class)):
            envs = super().create_envs(n_envs, eval_env, no_log)
        self._has_images = bool(image_keys(envs.observation_space))
        # Evaluation passes no masks to `predict`. SB3 wants the training envs wrapped alike.
        return carrying_masks(envs, self._use_masking)

    def env_maker(self) -> Callable[[], VecEnv]:
        """Builds the training envs, here or for an actor."""
        builder = copy(self)
        builder.callbacks, builder.verbose = [], 0
        return Maker(partial(builder.create_envs, self.n_envs))

    @override
    def hyperparameters_optimization(self) -> None:
        # The zoo leaves trials unseeded, and then none could be repeated.
        algorithm = ALGOS[ALGO]
        ALGOS[ALGO] = partial(_seeded, algorithm, self.seed)  # type: ignore[assignment]
        try:
            super().hyperparameters_optimization()
        finally:
            ALGOS[ALGO] = algorithm

    @override
    def objective(self, trial: optuna.Trial) -> float:
        trial.set_user_attr("seed", self.seed)
        chosen = self.custom_hyperparams or {}
        trial.set_user_attr("chosen", {name: value for name, value in chosen.items() if is_json_serializable(value)})
        trial.set_user_attr("fixed", search_space.fixed_names(self._hyperparams, chosen, self._has_images))
        if self.normalize and "gamma" in (sampled := search_space.sample(trial)):
            self.normalize_kwargs["gamma"] = sampled["gamma"]  # As the zoo does outside a study.
        return super().objective(trial)


def _seeded(algorithm: Any, seed: int, /, **kwargs: Any) -> Any:
    return algorithm(**kwargs | {"seed": seed})
