"""What it takes to be the place where one actor lives."""

from concurrent.futures import Future
from typing import Protocol


class Host(Protocol):
    """Runs requests on one `Worker`, in order. A future fails only if the worker has been lost."""

    def submit(self, request: bytes, may_repeat: bool) -> Future[bytes]:
        """:param may_repeat: Whether a restarted worker could serve it just as well."""

    def restart(self, is_hung: bool) -> None:
        """Get ready for a new life of the worker. Earlier futures no longer matter."""

    def kill(self) -> None: ...
