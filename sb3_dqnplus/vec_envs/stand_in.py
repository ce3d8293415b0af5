"""Changes some methods of an env for one caller, with no wrapper for that caller to trip over and no mark left."""

from typing import Any, override


class StandIn:
    """Passes for `env`. All that a subclass does not define goes straight to the env.

    :param own: The stand-in's own attributes.
    """

    def __init__(self, env: Any, **own: Any) -> None:
        vars(self).update(own, _env=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        return self._env.__class__
