"""`Worker`: one rank's caches, and the way into everything else."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import crossdock
from crossdock._runtime.arguments import FOREVER, as_seconds, check_name
from crossdock._runtime.latch import Latch
from crossdock.kv._cache import Cache
from crossdock.kv._counterpart import Counterpart
from crossdock.kv._errors import Aborted, BlocksInUse, Mismatch
from crossdock.kv._event_loop import EventLoop
from crossdock.kv._finished import FinishedQueue
from crossdock.kv._handoff import HandOff, Outgoing
from crossdock.kv._manifest import MAX_PARTS
from crossdock.kv._messenger import FLUSH_SECONDS
from crossdock.kv._part import register
from crossdock.kv._requests import AnyBlocks, Requests

_DEFAULT_PART = "kv"

_Bytes = bytes | bytearray | memoryview
_Parts = Cache | Mapping[str, Cache]


class Worker:
    """One rank's caches, registered with an endpoint, and the thread that runs their hand-offs.

    `parts` maps names to caches. A single cache becomes the part named "kv". With `keep_finished`, the worker
    keeps each hand-off that has ended until `finished` returns it.
    """

    def __init__(self, endpoint: crossdock.Endpoint, parts: _Parts, *, keep_finished: bool = False) -> None:
        registered = register(endpoint, _named_caches(parts))
        self._endpoint = endpoint
        self._loop = loop = EventLoop(endpoint, registered)
        self._requests = Requests(loop, registered, FinishedQueue() if keep_finished else None)
        self._asleep: Latch | None = None  # From `sleep` until `wake`. It is set once the parts are released.
        # The worker's counterparts hold `_requests` too, and need the loop for as long.
        weakref.finalize(self._requests, loop.stop_when_idle)

    @property
    def manifest(self) -> bytes:
        """What other workers need to connect to this one. Give it only to those who may have the cache."""
        return self._loop.encoded_manifest

    def connect(self, manifests: _Bytes | Iterable[_Bytes], *, watch: bool = False) -> Counterpart:
        """Takes the manifests of all ranks of another instance. Raises Mismatch if the caches can't match.

        With `watch`, heartbeats keep the counterpart's `error` current even while it has no hand-off.
        """
        listed = [manifests] if isinstance(manifests, _Bytes | str) else manifests
        return Counterpart(self._requests, [self._loop.remotes.get(one) for one in listed], watch)

    def offer(
        self,
        request: str,
        blocks: AnyBlocks,
        *,
        mode: Literal["push", "pull"] = "pull",
        stream: bool = False,
        last: bool = True,
        lease: float = 60.0,
        checksum: bool | Collection[str] = False,
        after: Any = None,
    ) -> Outgoing:
        """Offers a request's blocks to the first instance that claims them by name, and returns at once.

        `last=False` makes this a chunk that others will follow. The rest is as for `Counterpart.send`.
        """
        spec = self._requests.spec(request, blocks, lease, self._loop.manifest.layouts)
        return self._requests.send(spec, mode, stream, bool(last), checksum, after)

    def withdraw(self, request: str) -> None:
        """Aborts a request's offers and claims, also those that have yet to be made. Returns at once."""
        error = Aborted(f"the request {check_name('request', request)!r} was withdrawn")
        self._loop.submit_if_open(self._loop.router.offers.fail, request, error)

    def finished(self, timeout: float | None = 0.0) -> list[HandOff]:
        """Takes the hand-offs that have ended since the last call, oldest first.

        If there is none, it waits up to `timeout` seconds for one, or for ever with None.
        """
        if (queue := self._requests.finished) is None:
            raise ValueError("finished() needs a worker that was made with keep_finished=True")
        return queue.take(FOREVER if timeout is None else timeout and as_seconds(timeout, "timeout"))

    def sleep(self) -> None:
        """Aborts the worker's hand-offs, and returns once it has unregistered its tensors and let them go."""
        self._requests.parts = {}
        if self._asleep is None:
            self._asleep = self._loop.sleep()
        self._await(self._asleep)

    def wake(self, parts: _Parts) -> None:
        """Ends a sleep. `parts` must be laid out as before, but may have other memory."""
        if self._asleep is None:
            raise ValueError("the worker is not asleep")
        caches = _named_caches(parts)
        if {name: cache._layout for name, cache in caches.items()} != self._loop.manifest.layouts:
            raise Mismatch("the parts are not laid out as before the sleep; make a new worker for them")
        self._await(self._asleep)
        self._loop.require_open()
        registered = register(self._endpoint, caches)
        self._loop.submit(self._loop.wake, registered)
        self._requests.parts, self._asleep = registered, None

    def close(self) -> None:
        """Aborts the worker's hand-offs, and returns once their blocks are safe. The endpoint stays open."""
        self._loop.close()
        self._await(self._loop.stopped)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await(self, released: Latch) -> None:
        if not released.wait(self._endpoint.timeout + FLUSH_SECONDS):
            raise BlocksInUse("a peer may still be in the middle of a copy; repeat the call later")


def _named_caches(parts: _Parts) -> dict[str, Cache]:
    caches = dict(parts) if isinstance(parts, Mapping) else {_DEFAULT_PART: parts}
    if not 0 < len(caches) <= MAX_PARTS:
        raise ValueError(f"a worker must have from 1 to {MAX_PARTS} parts, not {len(caches)}")
    for name, cache in caches.items():
        check_name("a part's name", name)
        if not isinstance(cache, Cache):
            raise TypeError(f"part {name!r} must be a kv.Cache or a kv.State, not {type(cache).__name__}")
    return caches
