"""Makes `--algo dqnplus` and our env ids known to rl-zoo3."""

import functools
import inspect
from pathlib import Path
from typing import Any

ALGO = "dqnplus"


def config_places(package: Path) -> list[Path]:
    """Our recipes, like the zoo's, are inside the package once installed, and beside it in a checkout."""
    return [folder / "hyperparams" / f"{ALGO}.yml" for folder in (package, package.parent)]


CONFIG = str(next(filter(Path.exists, config_places(Path(__file__).parents[1]))))


def register() -> None:
    """Do what the import hook does, where it is off or was never installed. Safe to call again."""
    register_algorithm()
    register_manager()


def register_algorithm() -> None:
    import rl_zoo3
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from sb3_dqnplus import DQNPlus
    from sb3_dqnplus.vec_envs.masks import carrying_masks
    from sb3_dqnplus.vec_envs.plain import plain_inside

    if ALGO in rl_zoo3.ALGOS:
        return
    rl_zoo3.ALGOS[ALGO] = DQNPlus
    zoo_create = rl_zoo3.create_test_env

    @functools.wraps(zoo_create)
    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        """`enjoy` and `record_video` pass no masks to `predict`, so the observations must bring them."""
        given = inspect.signature(zoo_create).bind(*args, **kwargs).arguments
        if ALGO not in Path(given.get("stats_path") or "").parts[-3:]:
            return zoo_create(**given)
        vec_env_class = given.get("vec_env_cls") or (SubprocVecEnv if given.get("n_envs", 1) > 1 else DummyVecEnv)
        envs = zoo_create(**given | {"vec_env_cls": plain_inside(vec_env_class)})
        return carrying_masks(envs, (given.get("hyperparams") or {}).get("use_masking", True))

    rl_zoo3.create_test_env = rl_zoo3.utils.create_test_env = create_test_env


def register_manager() -> None:
    """Give the zoo's manager our additions, when it runs our algorithm."""
    from rl_zoo3.exp_manager import ExperimentManager

    zoo_init = ExperimentManager.__init__
    if hasattr(zoo_init, "knows_dqnplus"):
        return

    @functools.wraps(zoo_init)
    def init(manager: ExperimentManager, *args: Any, **kwargs: Any) -> None:
        zoo_init(manager, *args, **kwargs)
        if manager.algo == ALGO:
            from sb3_dqnplus.zoo.manager import adopt

            adopt(manager)

    init.knows_dqnplus = True  # type: ignore[attr-defined]
    ExperimentManager.__init__ = init  # type: ignore[assignment, method-assign]
