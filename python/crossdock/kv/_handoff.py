"""The handles that callers get for a hand-off. They read its state, and send commands to the event loop."""

import asyncio
import logging
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import crossdock
from crossdock._runtime import aio
from crossdock._runtime.arguments import as_index, as_seconds
from crossdock.kv._errors import Aborted, BlocksInUse, copy_of
from crossdock.kv._event_loop import EventLoop
from crossdock.kv._sender import SenderState
from crossdock.kv._state import HandOffState

_Self = TypeVar("_Self", bound="HandOff")

_log = logging.getLogger("crossdock")


class HandOff:
    """One request, as one rank sends or receives it. Don't reuse its blocks until `done()` is true."""

    def __init__(self, loop: EventLoop, state: HandOffState) -> None:
        self._loop = loop
        self._state = state

    @property
    def request(self) -> str:
        return self._state.request

    def done(self) -> bool:
        """Whether the hand-off has ended, in success or failure. If so, nothing touches its blocks."""
        return self._state.ended.is_set

    @property
    def error(self) -> crossdock.Error | None:
        """The error of a hand-off that has ended in failure, and otherwise None."""
        return self._state.error if self._state.ended.is_set else None

    @property
    def nbytes(self) -> int:
        """The bytes that this rank has sent or received. It is 0 unless the hand-off has succeeded."""
        state = self._state
        return state.nbytes if state.ended.is_set and not state.error else 0

    @property
    def seconds(self) -> float:
        """The time from when the two sides agreed on the tokens to the end. It is 0 until the end."""
        return self._state.seconds

    @property
    def routes(self) -> list[tuple[str, str]]:
        """The transport and path of each transfer, once the hand-off has ended.

        Only the side that moves the data knows them: the sender of a push, or the receiver of a pull.
        """
        return sorted(self._state.routes) if self.done() else []

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the hand-off to end, and raises its error. A timeout or Ctrl-C aborts it first."""
        self._loop.check_process()
        seconds = None if timeout is None else as_seconds(timeout, "timeout")
        try:
            if not self.done() and not self._state.decided.wait(seconds):
                assert seconds is not None
                self._loop.submit(self._state.run_step, self._state.time_out, seconds)
        except BaseException:
            self.abort("it was interrupted")
            raise
        self._wait_until_ended()
        self._raise_error()

    def abort(self, reason: str = "no reason was given", *, wait: bool = True) -> None:
        """Fails the hand-off on both sides, unless it has ended.

        Returns once the blocks are safe. With `wait=False` it returns at once, and `done()` tells.
        """
        self._begin_abort(reason)
        if wait:
            self._wait_until_ended()

    def renew(self, seconds: float) -> None:
        """Makes the lease last at least this long from now, here and at the peers that have begun."""
        self._loop.submit(self._state.run_step, self._state.renew, as_seconds(seconds, "seconds"))

    def add_done_callback(self: _Self, callback: Callable[[_Self], object]) -> None:
        """Calls `callback` with this hand-off once it has ended, or at once if it has.

        The call may come on the worker's thread, so it must not wait. An exception from it is logged.
        """

        def call() -> None:
            try:
                callback(self)
            except Exception:
                _log.exception("a callback of the hand-off of %r has failed", self.request)

        self._state.ended.then(call)

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_async().__await__()

    def send(self, value: None, /) -> Any:
        """With `throw` and `close`, this lets asyncio drive a hand-off as it does a coroutine."""
        return aio.step(self._wait_async, None)

    def throw(self, error: Any, /, *rest: Any) -> Any:
        return aio.step(self._wait_async, error)

    def close(self) -> None:
        self.abort("its coroutine was closed")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._begin_abort("its `with` block was left")
        if not self._has_timed_out(error):
            self._wait_until_ended()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.done() and not self._has_timed_out(error):
            await self._abort_async("its `with` block was left")

    async def _wait_async(self, thrown: aio.Thrown | None = None) -> None:
        self._loop.check_process()
        try:
            if thrown is not None:
                raise thrown
            if not self._state.decided.is_set:
                await aio.future_of(self._state.decided)
            if not self.done():
                await self._ended_future()
        except asyncio.CancelledError:
            await self._abort_async("its task was cancelled")
            raise
        except BaseException:
            self.abort("it was interrupted")
            raise
        self._require_ended()
        self._raise_error()

    async def _abort_async(self, reason: str) -> None:
        self._begin_abort(reason)
        try:
            await aio.finish_cancelling(self._state.ended.wait, self._ended_future)
        finally:
            self._require_ended()

    def _begin_abort(self, reason: str) -> None:
        if not self.done():
            error = Aborted(f"the hand-off of {self.request!r} was aborted: {reason}")
            self._loop.submit(self._state.decide, error)

    def _has_timed_out(self, error: BaseException | None) -> bool:
        """Whether the `with` block is being left because the blocks did not become safe in time.

        A second wait would only double the delay.
        """
        return isinstance(error, BlocksInUse) and self._state.decided.is_set

    def _ended_future(self) -> asyncio.Future[None]:
        return aio.future_of(self._state.ended, self._loop.max_wait)

    def _wait_until_ended(self) -> None:
        if not self.done():
            self._state.ended.wait(self._loop.max_wait)
            self._require_ended()

    def _require_ended(self) -> None:
        if not self.done():
            raise BlocksInUse(
                f"a copy for {self.request!r} may still be under way. "
                "Don't reuse its blocks until done() is true"
            )

    def _raise_error(self) -> None:
        if self._state.error:
            raise copy_of(self._state.error)


class Outgoing(HandOff):
    """A hand-off, on the sender's side."""

    _state: SenderState

    def __init__(self, loop: EventLoop, state: SenderState, ready: bool) -> None:
        super().__init__(loop, state)
        # The state has the same sets, but only the event loop may use those. These let `ready` raise at once.
        self._unready = {
            name: set() if ready else set(placed.part.layout.layers)
            for name, placed in state.placements.items()
        }

    def ready(self, layers: int | range | None = None, *, part: str | None = None, after: Any = None) -> None:
        """Says that layers may be sent, and returns at once. By default, those are all that are left.

        Layers have the model's numbers. They are sent once the work now on torch's current stream is done,
        or the work of `after`, which is an event or a stream.
        """
        state = self._state
        names = list(state.placements) if part is None else [part]
        if (part is not None and part not in state.placements) or (layers is not None and len(names) > 1):
            raise ValueError(f"part must be one of {list(state.placements)}, not {part!r}")
        for name in names:
            work = state.placements[name].part.record(after)
            for run in _runs(layers, self._unready[name], name):
                self._unready[name].difference_update(run)
                self._loop.submit(state.run_step, state.make_ready, name, run, work)


def _runs(layers: int | range | None, unready: set[int], part: str) -> list[range]:
    """Checks the argument of `ready`, and splits its layers into consecutive runs."""
    if layers is None:
        wanted = sorted(unready)
    elif isinstance(layers, range):
        # The slice keeps a huge range from being listed, and still has a layer that will be refused.
        wanted = sorted(layers[: len(unready) + 1])
    else:
        wanted = [as_index(layers, "a layer")]
    runs: list[range] = []
    for layer in wanted:
        if layer not in unready:
            raise ValueError(
                f"layer {layer} of part {part!r} is ready already, or is not this rank's. "
                "Without stream=True, every layer is ready from the start"
            )
        runs.append(range(runs.pop().start if runs and runs[-1].stop == layer else layer, layer + 1))
    return runs
