"""The handles of a hand-off."""

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any, TypeVar

import crossdock
from crossdock._runtime import aio
from crossdock._runtime.arguments import as_index, as_seconds
from crossdock._runtime.latch import Latch
from crossdock.kv._arrays import mark
from crossdock.kv._errors import Aborted, BlocksInUse, copy_of
from crossdock.kv._exchange import Exchange
from crossdock.kv._sending import Sending

_Self = TypeVar("_Self", bound="HandOff")


class HandOff:
    """One request, as one rank sends or receives it. Its blocks are the engine's until `done()`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    @property
    def request(self) -> str:
        return self._exchange.request

    def done(self) -> bool:
        """Whether it has ended, however it ended. If so, nothing touches its blocks any more."""
        return self._exchange.ended.is_set

    @property
    def error(self) -> crossdock.Error | None:
        """None until it has ended."""
        return self._exchange.error if self.done() else None

    @property
    def nbytes(self) -> int:
        """What this rank has sent or received, once it has succeeded."""
        if not self.done() or self.error:
            return 0
        shares = [share for leg in self._exchange.legs for share in leg.shares.values()]
        return sum(len(share.plan.layers) * share.plan.layer_bytes(share.tokens) for share in shares)

    @property
    def routes(self) -> list[tuple[str, str]]:
        """Once it has ended, each transport and path; known to a push's sender, and to a pull's receiver."""
        return sorted(self._exchange.routes) if self.done() else []

    def wait(self, timeout: float | None = None) -> None:
        """Returns if it has succeeded, and raises if not. Running out of time, and Ctrl-C, abort it first."""
        self._exchange.office.require_own_process()
        patience = None if timeout is None else as_seconds(timeout, "timeout")
        try:
            if not self._exchange.decided.wait(patience):
                self._end(
                    crossdock.Timeout(f"the hand-off of {self.request!r} had not ended after {timeout} s")
                )
        except BaseException:
            self.abort("it was interrupted")
            raise
        self._await_safety()
        self._raise_error()

    def abort(self, reason: str = "no reason was given") -> None:
        """Fails it on both sides, unless it has ended. Returns once the blocks are safe to reuse."""
        self._begin_abort(reason)
        self._await_safety()

    def renew(self, seconds: float) -> None:
        """Makes its lease last at least this long from now, here and at the peers that have begun."""
        self._exchange.office.submit(
            self._exchange.attempt, self._exchange.renew, as_seconds(seconds, "seconds")
        )

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_in_loop().__await__()

    def send(self, value: None, /) -> Any:
        """For asyncio, which takes a hand-off as a coroutine."""
        return aio.step(self._wait_in_loop, None)

    def throw(self, error: Any, /, *rest: Any) -> Any:
        """For asyncio."""
        return aio.step(self._wait_in_loop, error)

    def close(self) -> None:
        """For asyncio."""
        self.abort("its coroutine was closed")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._begin_abort("its `with` block was left")
        if not self._has_waited(error):
            self._await_safety()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.done() and not self._has_waited(error):
            await self._abort_in_loop("its `with` block was left")

    async def _wait_in_loop(self, thrown: aio.Thrown | None = None) -> None:
        self._exchange.office.require_own_process()
        try:
            if thrown is not None:
                raise thrown
            if not self._exchange.decided.is_set:
                await _future_of(self._exchange.decided)
            if not self.done():
                await self._safety()
        except asyncio.CancelledError:
            await self._abort_in_loop("its task was cancelled")
            raise
        except BaseException:
            self.abort("it was interrupted")
            raise
        self._require_safety()
        self._raise_error()

    async def _abort_in_loop(self, reason: str) -> None:
        self._begin_abort(reason)
        try:
            await aio.finish_cancelling(self._exchange.ended.wait, self._safety)
        finally:
            self._require_safety()

    def _begin_abort(self, reason: str) -> None:
        self._end(Aborted(f"the hand-off of {self.request!r} was aborted: {reason}"))

    def _end(self, error: crossdock.Error) -> None:
        if not self.done():
            self._exchange.office.submit(self._exchange.end, error)

    def _has_waited(self, error: BaseException | None) -> bool:
        """Whether `error` tells the caller already that the blocks did not become safe in time."""
        return isinstance(error, BlocksInUse) and self._exchange.decided.is_set

    def _safety(self) -> asyncio.Future[None]:
        return _future_of(self._exchange.ended, self._exchange.office.patience)

    def _await_safety(self) -> None:
        if not self.done():
            self._exchange.ended.wait(self._exchange.office.patience)
            self._require_safety()

    def _require_safety(self) -> None:
        if not self.done():
            raise BlocksInUse(
                f"a copy for {self.request!r} may still be under way. "
                "Don't reuse its blocks until done() is true"
            )

    def _raise_error(self) -> None:
        if self._exchange.error:
            raise copy_of(self._exchange.error)


class Outgoing(HandOff):
    """A hand-off, on the side that sends."""

    _exchange: Sending

    def __init__(self, exchange: Sending, ready: bool) -> None:
        super().__init__(exchange)
        places = exchange.placements.items()
        self._unready = {name: set() if ready else set(place.part.layout.layers) for name, place in places}

    def ready(self, layers: int | range | None = None, *, part: str | None = None, after: Any = None) -> None:
        """Lets layers go, by the model's numbering; by default, all that are left. It never waits.

        They leave once the work on torch's current stream is done, or the event or stream `after`.
        """
        exchange = self._exchange
        names = list(exchange.placements) if part is None else [part]
        if (part is not None and part not in exchange.placements) or (layers is not None and len(names) > 1):
            raise ValueError(f"part must be one of {list(exchange.placements)}, not {part!r}")
        for name in names:
            event = mark(after, exchange.placements[name].part.device)
            for run in _runs(layers, self._unready[name], name):
                self._unready[name].difference_update(run)
                exchange.office.submit(exchange.attempt, exchange.make_ready, name, run, event)


def _runs(layers: int | range | None, unready: set[int], part: str) -> list[range]:
    if layers is None:
        wanted = sorted(unready)
    elif isinstance(layers, range):
        wanted = sorted(layers[: len(unready) + 1])
    else:
        wanted = [as_index(layers, "a layer")]
    runs: list[range] = []
    for layer in wanted:
        if layer not in unready:
            raise ValueError(f"layer {layer} of part {part!r} is ready already, or is not this rank's")
        runs.append(range(runs.pop().start if runs and runs[-1].stop == layer else layer, layer + 1))
    return runs


def _future_of(latch: Latch, timeout: float | None = None) -> asyncio.Future[None]:
    """Resolves once the latch is set, or the time has run out."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def call_loop() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(resolve)

    if timeout is not None:
        timer = loop.call_later(timeout, resolve)
        future.add_done_callback(lambda _: timer.cancel())
    latch.then(call_loop)
    return future
