"""What the user asks of a model's vector env, which the actors' envs must be asked too."""

from collections import deque
from collections.abc import Callable
from itertools import chain, takewhile
from typing import Any

import cloudpickle

from sb3_dqnplus.vec_envs.stand_in import StandIn

# About a thousand short calls. Beyond that, a method is most likely a setter, whose latest call is all that counts.
MOST_BYTES_OF_A_KIND = 100_000


class CallLog:
    """Brings a new actor's envs up to date. Each call is a pickled `(method, args, kwargs)` of the vector env."""

    def __init__(self) -> None:
        self._kinds: dict[str, deque[tuple[int, bytes]]] = {}
        self._sizes: dict[str, int] = {}
        self._count = 0

    def add(self, method: str, args: tuple, kwargs: dict[str, Any], call: bytes) -> None:
        names = [*takewhile(lambda each: isinstance(each, str), args)]
        kind, self._count = repr((method, names, sorted(kwargs), kwargs.get("indices"))), self._count + 1
        calls = self._kinds.setdefault(kind, deque())
        calls.append((self._count, call))
        self._sizes[kind] = self._sizes.get(kind, 0) + len(call)
        while len(calls) > 1 and self._sizes[kind] > MOST_BYTES_OF_A_KIND:
            self._sizes[kind] -= len(calls.popleft()[1])

    def calls(self) -> list[bytes]:
        return [call for _, call in sorted(chain.from_iterable(self._kinds.values()))]

    def load(self, calls: list[bytes]) -> None:
        self._kinds, self._sizes = {}, {}
        for call in calls:
            method, args, kwargs = cloudpickle.loads(call)
            self.add(method, args, kwargs, call)


class LoggedEnvs(StandIn):
    """:param ask: Makes a pickled call on the actors' envs. Without it, calls go to `envs` themselves."""

    def __init__(self, envs: Any, log: CallLog, ask: Callable[[bytes], Any] | None = None) -> None:
        super().__init__(envs, _log=log, _ask=ask)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._call("get_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._call("set_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._call("env_method", method_name, *args, **kwargs)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        call = cloudpickle.dumps((method, args, kwargs))
        result = self._ask(call) if self._ask else getattr(self._env, method)(*args, **kwargs)
        if method != "get_attr":
            self._log.add(method, args, kwargs, call)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is one of the envs, with no tie to the actors."""
        return next, (iter([self._env]),)
