"""Makes `--algo dqnplus` and our env ids known to rl-zoo3."""

import functools
from importlib.resources import files
from pathlib import Path
from typing import Any

ALGO = "dqnplus"


def _config_places(package: Path) -> list[Path]:
    """Our recipes, like the zoo's, are inside the package once installed, and beside it in a checkout."""
    return [folder / "hyperparams" / f"{ALGO}.yml" for folder in (package, package.parent)]


CONFIG = str(next(filter(Path.exists, _config_places(Path(__file__).parents[1]))))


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
        # Without `-conf`, the zoo looks among its own recipes.
        if config in _config_places(Path(str(files("rl_zoo3")))) and not config.exists():
            manager.config = CONFIG

    init.knows_dqnplus = True  # type: ignore[attr-defined]
    ExperimentManager.__init__ = init  # type: ignore[assignment, method-assign]
