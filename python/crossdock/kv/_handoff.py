"""The handles of a hand-off."""

import asyncio
import concurrent.futures
import math
import operator
from collections.abc import Generator
from typing import Any

import crossdock
from crossdock.kv._arrays import mark
from crossdock.kv._errors import Aborted, BlocksInUse
from crossdock.kv._exchange import Exchange
from crossdock.kv._sending import Sending


class HandOff:
    """One request, as one rank sends or receives it. Its blocks are the engine's until `done()`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    @property
    def request(self) -> str:
        return self._exchange.request

    def done(self) -> bool:
        """Whether it has ended, however it ended. If so, nothing touches its blocks any more."""
        return self._exchange.ended.done()

    @property
    def error(self) -> crossdock.Error | None:
        """None until it has ended."""
        return self._exchange.error if self.done() else None

    @property
    def nbytes(self) -> int:
        """What this rank has sent or received, once it has succeeded."""
        return self._exchange.nbytes

    @property
    def routes(self) -> list[tuple[str, str]]:
        """Once it has ended, each transport and path; known to a push's sender, and to a pull's receiver."""
        return sorted(self._exchange.routes) if self.done() else []

    def wait(self, timeout: float | None = None) -> None:
        """Returns if it has succeeded, and raises if not. Running out of time, and Ctrl-C, abort it first."""
        if timeout is not None:
            timeout = seconds_of(timeout, "timeout")
        try:
            self._exchange.decided.result(timeout)
        except concurrent.futures.TimeoutError:
            self._end(
                crossdock.Timeout(f"the hand-off of {self.request!r} had not ended after {timeout:g} s")
            )
        except BaseException:
            self.abort("it was interrupted")
            raise
        await_safety(self._exchange)
        if self._exchange.error:
            raise self._exchange.error

    def abort(self, reason: str = "no reason was given") -> None:
        """Fails it on both sides, unless it has ended. Returns once the blocks are safe to reuse."""
        self._end(Aborted(f"the hand-off of {self.request!r} was aborted: {reason}"))
        await_safety(self._exchange)

    def renew(self, seconds: float) -> None:
        """Makes its lease last at least this long from now, here and at its peers."""
        seconds = seconds_of(seconds, "seconds")
        with self._exchange.office.entered():
            self._exchange.attempt(self._exchange.renew, seconds)

    def __await__(self) -> Generator[Any, None, None]:
        try:
            yield from asyncio.wrap_future(self._exchange.decided).__await__()
            if not self.done():
                yield from asyncio.to_thread(await_safety, self._exchange).__await__()
        except asyncio.CancelledError:
            self.abort("its task was cancelled")
            raise
        self.wait()

    def __enter__(self) -> "HandOff":
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort("its `with` block was left")

    def _end(self, error: crossdock.Error) -> None:
        with self._exchange.office.entered():
            self._exchange.end(error)


class Outgoing(HandOff):
    """A hand-off, on the side that sends."""

    _exchange: Sending

    def ready(self, layers: int | range | None = None, *, part: str | None = None, after: Any = None) -> None:
        """Lets layers go, by the model's numbering; by default, all that are left. It never waits.

        They leave once the work on torch's current stream is done, or the event or stream `after`.
        """
        exchange = self._exchange
        names = list(exchange.placements) if part is None else [part]
        if (part is not None and part not in exchange.placements) or (layers is not None and len(names) > 1):
            raise ValueError(f"part must be one of {list(exchange.placements)}, not {part!r}")
        with exchange.office.entered():
            for name in names:
                event = mark(after, exchange.placements[name].part.device)
                for run in _runs(layers, exchange.unready[name], name):
                    exchange.attempt(exchange.make_ready, name, run, event)

    def __enter__(self) -> "Outgoing":
        return self


def _runs(layers: int | range | None, unready: set[int], part: str) -> list[range]:
    if layers is None:
        wanted = sorted(unready)
    else:
        wanted = sorted(layers[: len(unready) + 1]) if isinstance(layers, range) else [operator.index(layers)]
    runs: list[range] = []
    for layer in wanted:
        if layer not in unready:
            raise ValueError(f"layer {layer} of part {part!r} is ready already, or is not this rank's")
        runs.append(range(runs.pop().start if runs and runs[-1].stop == layer else layer, layer + 1))
    return runs


def seconds_of(value: float, name: str) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {value}")
    return min(value, 1e9)


def await_safety(exchange: Exchange) -> None:
    try:
        exchange.ended.result(exchange.endpoint.timeout)
    except concurrent.futures.TimeoutError:
        raise BlocksInUse(
            f"a peer may still be in the middle of a copy for {exchange.request!r}. "
            "Don't reuse its blocks until done() is true"
        ) from None
