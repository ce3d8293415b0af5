"""All that surrounds the loop in one call of `learn` or `learn_offline`: its folder, threads, seeds and callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import set_random_seed, update_learning_rate

from sb3_dqnplus import generators
from sb3_dqnplus.acceleration.network import is_small
from sb3_dqnplus.runs import callbacks, checkpoints, evaluations
from sb3_dqnplus.runs.folder import CHECKPOINT, RunFolder
from sb3_dqnplus.runs.run import Run
from sb3_dqnplus.training import feed, loop, offline
from sb3_dqnplus.vec_envs.no_env import NoEnv

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


def learn(
    self: DQNPlus,
    is_offline: bool,
    total_timesteps: int,
    callback: MaybeCallback,
    log_interval: int,
    tb_log_name: str,
    reset_num_timesteps: bool | None,
    progress_bar: bool,
) -> None:
    """Callbacks read its locals, so they have SB3's names."""
    with ExitStack() as stack:
        if has_actors := bool(self.n_actors) and not is_offline:
            feed.require_possible(self)
        if run := self._current_run():
            stack.enter_context(run.folder.locked())
            if not (plan := run.resumer.plan(total_timesteps, reset_num_timesteps, callback)):
                return
            if run.resumer.resumed and self._progress.is_offline != is_offline:
                other = "learn" if is_offline else "learn_offline"
                raise ValueError(
                    f"The run in {run.folder.path} has stopped in a call of `{other}`, and must go on in one."
                )
            total_timesteps, reset_num_timesteps = plan
        uses_numpy = self.batch_size <= self.learner.fast_update().largest_taped_batch
        is_small_network = is_small(self.policy.q_net, self.batch_size)
        stack.enter_context(self._threads.applied(is_small_network, uses_numpy, run is not None, has_actors))
        if self._owes_seeding:
            _seed_loaded_model(self)
        self._progress.begin(is_offline, self.num_timesteps)
        if reset_num_timesteps:
            self._progress.restart(self.num_timesteps, self._replay.n_logged)
        reset_num_timesteps = reset_num_timesteps is None or reset_num_timesteps
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if run:
            callback = run.extended(callback)
            stack.enter_context(run.attached({"log_interval": log_interval, "tb_log_name": tb_log_name}))
        for each in callbacks.evaluators(callback):
            stack.enter_context(evaluations.with_masks_and_limits(each, self, run.interrupts if run else None))
        if has_actors:
            stack.enter_context(feed.running(self, run and run.interrupts))
        callback.on_training_start(locals(), globals())
        with _cooling_down(self):
            (offline if is_offline else loop).run(self, total_timesteps, callback, log_interval, run)
        callback.on_training_end()


@contextmanager
def _cooling_down(model: DQNPlus) -> Iterator[None]:
    """Updates outside `learn` have no end to cool down for, so they get the whole rate."""
    model._is_learning = True
    try:
        yield
    finally:
        model._is_learning = False
        if model.lr_cooldown:
            update_learning_rate(model.learner.policy.optimizer, model.lr_schedule(model._current_progress_remaining))


def _seed_loaded_model(model: DQNPlus) -> None:
    """What SB3 does in `load`, put off until now so that loading cannot disturb another model's run."""
    model._owes_seeding = False
    if model.seed is None:
        model._actor.seed(generators.new_generator())
    else:
        set_random_seed(model.seed, using_cuda=model.device.type == "cuda")


def resume[T: DQNPlus](
    cls: type[T],
    path: Path,
    env: Any,
    device: Any,
    custom_objects: Any,
    n_actors: int | None,
    learn_kwargs: dict[str, Any],
) -> T:
    """Load the checkpoint at `path`, and finish the call that wrote it."""
    folder = RunFolder(path.parent if path.name == CHECKPOINT else path)
    if not folder.checkpoint.is_file():
        raise FileNotFoundError(f"There is no {CHECKPOINT} in {folder.path}. A run with `checkpoint_dir` writes one.")
    with folder.locked():
        model = cls.load(folder.checkpoint, env, device, custom_objects, force_reset=False)
        model.n_actors = model.n_actors if n_actors is None else n_actors
        if env is None:
            if (checkpoints.read(folder)["settings"] or {}).get("given", {}).get("env") != NoEnv.__name__:
                raise ValueError(f"The run in {folder.path} has an env, so `resume` needs `env`.")
            model.set_env(offline.no_envs(model.observation_space, model.action_space, model.n_envs), False)
        model._run = Run(model, folder.path)
        learn_kwargs |= model._run.resumer.resume(custom_objects or {})
    go_on = model.learn_offline if model._progress.is_offline else model.learn
    return go_on(model._total_timesteps - model.num_timesteps, reset_num_timesteps=False, **learn_kwargs)
