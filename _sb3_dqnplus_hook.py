"""Registers DQNPlus with rl-zoo3, which has no plugin interface, at the moment rl-zoo3 is imported.

sb3_dqnplus.pth imports this module in every Python process, so it loads nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# The function of sb3_dqnplus.zoo to call after each module has run.
REGISTRARS = {"rl_zoo3": "register_algorithm", "rl_zoo3.exp_manager": "register_manager"}


class ZooFinder:
    """Lets the other finders locate rl-zoo3's modules, and hands their loaders to `RegisteringLoader`."""

    @classmethod
    def find_spec(cls, name: str, path: list[str] | None = None, target: None = None) -> ModuleSpec | None:
        if name not in REGISTRARS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:  # type: ignore[arg-type]
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and RegisteringLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class RegisteringLoader:
    """Behaves as the loader that it wraps, then registers DQNPlus."""

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        try:
            from sb3_dqnplus import zoo

            getattr(zoo, REGISTRARS[module.__name__])()
        except Exception as error:  # A fault of ours must not break a run of another algorithm.
            print(f"sb3_dqnplus could not register with {module.__name__}: {error!r}", file=sys.stderr)


def install() -> None:
    """Watch for rl-zoo3, unless SB3_DQNPLUS_NO_HOOK is set. A .pth line can run twice, so this is idempotent."""
    if not os.environ.get("SB3_DQNPLUS_NO_HOOK") and ZooFinder not in sys.meta_path:
        sys.meta_path.insert(0, ZooFinder)  # type: ignore[arg-type]
