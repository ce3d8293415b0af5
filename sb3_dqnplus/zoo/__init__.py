"""Makes `--algo dqnplus` and our env ids known to rl-zoo3."""

import functools
from importlib.resources import files
from pathlib import Path
from typing import Any

ALGO = "dqnplus"
CONFIG = str(files("sb3_dqnplus.hyperparams") / f"{ALGO}.yml")


def register() -> None:
    """Do what the import hook does, where it is off or was never installed. Safe to call again."""
    register_algorithm()
    register_config()


def register_algorithm() -> None:
    from rl_zoo3.utils import ALGOS

    from sb3_dqnplus import DQNPlus

    ALGOS[ALGO] = DQNPlus


def register_config() -> None:
    """Make our recipes the default `-conf` of our algorithm."""
    from rl_zoo3.exp_manager import ExperimentManager

    zoo_init = ExperimentManager.__init__
    if hasattr(zoo_init, "knows_dqnplus"):
        return

    @functools.wraps(zoo_init)
    def init(manager: ExperimentManager, *args: Any, **kwargs: Any) -> None:
        zoo_init(manager, *args, **kwargs)
        config = Path(manager.config)
        zoo_folder = Path(str(files("rl_zoo3")))
        # Without `-conf` the zoo looks among its own recipes: inside its package, or beside it in a checkout.
        zoo_defaults = [folder / "hyperparams" / f"{ALGO}.yml" for folder in (zoo_folder, zoo_folder.parent)]
        if config in zoo_defaults and not config.exists():
            manager.config = CONFIG

    init.knows_dqnplus = True  # type: ignore[attr-defined]
    ExperimentManager.__init__ = init  # type: ignore[assignment, method-assign]
