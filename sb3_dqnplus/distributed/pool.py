"""Keeps actors supplied with orders, takes their deliveries in turn, and restarts those that fail."""

import pickle
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from sb3_dqnplus.distributed.hosts import Host
from sb3_dqnplus.distributed.worker import Delivery, Order

# One to work on and one to follow it. This bounds the queues, and is what makes actors wait for a slower learner.
ORDERS_IN_FLIGHT = 2
MOST_FAILURES = 5
SECONDS_BETWEEN_LOOKS, SECONDS_TO_CLOSE = 0.1, 10.0


class ActorError(RuntimeError):
    """An actor has kept failing. The message ends with its own traceback."""


class _Request(NamedTuple):
    name: str
    future: Future[bytes]
    stamp: int = 0


@dataclass
class Seat:
    """One actor, through all its lives."""

    index: int
    host: Host
    requests: deque[_Request] = field(default_factory=deque)
    since: float = 0.0  # When its oldest request came to be that.
    n_failures: int = 0  # Since it last did well.
    has: dict[str, Any] = field(default_factory=dict)  # What this life has been sent.

    @property
    def is_up(self) -> bool:
        return self.requests[0].name != "ping"

    def submit(self, name: str, *arguments: Any) -> Future[bytes]:
        return self.host.submit(cloudpickle.dumps((name, arguments)), may_repeat=name == "ping")


class Pool:
    """:param briefing: Gives the arguments for a new life's `Worker.start`.
    :param next_order: Gives the order that an actor should get now, and a stamp to return with its delivery.
    :param timeout: The seconds after which an actor that has not answered counts as hung.
    """

    def __init__(
        self, briefing: Callable[[], tuple], next_order: Callable[[], tuple[Order, int]], timeout: float
    ) -> None:
        self._briefing, self._next_order, self._timeout = briefing, next_order, timeout
        self._seats = deque[Seat]()
        self.n_restarts = 0

    def add(self, host: Host) -> None:
        self._seats.append(seat := Seat(len(self._seats), host))
        self._begin_life(seat)

    def _begin_life(self, seat: Seat) -> None:
        seat.requests, seat.has = deque([_Request("ping", seat.submit("ping"))]), {}

    def receive(self) -> tuple[Seat, Delivery, int] | None:
        """The next delivery and its stamp, or None if a short wait brings none."""
        wait([seat.requests[0].future for seat in self._seats], SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
        for _ in range(len(self._seats)):
            self._seats.rotate(-1)
            if received := self._look_at(seat := self._seats[-1]):
                return seat, *received
        return None

    def _look_at(self, seat: Seat) -> tuple[Delivery, int] | None:
        name, future, stamp = seat.requests[0]
        if not future.done():
            if seat.is_up and time.monotonic() - seat.since > self._timeout:  # A cluster may take long to find room.
                self._restart(seat, f"It gave no answer within the `actor_timeout` of {self._timeout:g} s.", True)
            return None
        delivery, failure = _outcome(future)
        if failure:
            self._restart(seat, failure)
            return None
        seat.requests.popleft()
        seat.since = time.monotonic()
        if name == "ping":
            seat.requests.append(_Request("start", seat.submit("start", *self._briefing())))
            return None
        while len(seat.requests) < ORDERS_IN_FLIGHT:
            self._order(seat)
        return delivery, stamp

    def _order(self, seat: Seat) -> None:
        order, stamp = self._next_order()
        parts = {"actor": order.actor, "weights": order.weights}
        known = {name: None for name, part in parts.items() if seat.has.get(name) is part}
        seat.requests.append(_Request("collect", seat.submit("collect", order._replace(**known)), stamp))  # type: ignore[arg-type]
        seat.has = parts

    def _restart(self, seat: Seat, failure: str, is_hung: bool = False) -> None:
        seat.n_failures += 1
        if seat.n_failures >= MOST_FAILURES:
            raise ActorError(
                f"Actor {seat.index} has failed {seat.n_failures} times in a row. The last time:\n{failure}"
            )
        print(f"Restarting actor {seat.index}. {failure.strip().splitlines()[-1]}", file=sys.stderr)
        self.n_restarts += 1
        seat.host.restart(is_hung)
        self._begin_life(seat)

    def call(self, call: bytes, while_waiting: Callable[[], None]) -> Any:
        """Have every actor that is up make a `Worker.call`, and return the first answer."""
        while True:
            if not (seats := [seat for seat in self._seats if seat.is_up]):
                while_waiting()
                self.receive()  # None can have a delivery yet.
            elif answer := self._first_answer({seat.submit("call", call) for seat in seats}, while_waiting):
                break
            else:
                for seat in seats:
                    self._restart(seat, _failure_of(seat), is_hung=not seat.requests[-1].future.done())
        result, error = answer
        if error:
            raise error
        return result

    def _first_answer(self, futures: set[Future[bytes]], while_waiting: Callable[[], None]) -> Any:
        deadline = time.monotonic() + self._timeout
        while futures and time.monotonic() < deadline:
            done, futures = wait(futures, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
            if answer := next(filter(None, (_outcome(each)[0] for each in done)), None):
                return answer
            while_waiting()
        return None

    def close(self, is_patient: bool) -> None:
        """:param is_patient: Whether the envs get some seconds to close, before their processes are killed."""
        with ExitStack() as stack:
            for seat in self._seats:
                stack.callback(seat.host.kill)
            if is_patient:
                wait([seat.submit("close") for seat in self._seats if seat.is_up], SECONDS_TO_CLOSE)


def _outcome(future: Future[bytes]) -> tuple[Any, str | None]:
    """Its result, or else what went wrong."""
    if error := future.exception():
        return None, f"It was lost: {' '.join(str(error).split())}"
    return pickle.loads(future.result())


def _failure_of(seat: Seat) -> str:
    failures = (_outcome(request.future)[1] for request in seat.requests if request.future.done())
    return next(filter(None, failures), "It did not answer a callback's call of its envs.")
