"""The public entry points: `Worker` is this rank, and `Counterpart` is the ranks of another instance."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import crossdock
from crossdock._runtime.arguments import as_seconds, check_name
from crossdock.kv._cache import Blocks, Cache
from crossdock.kv._errors import Aborted, BlocksInUse, Mismatch
from crossdock.kv._event_loop import EventLoop
from crossdock.kv._handoff import HandOff, Outgoing
from crossdock.kv._layout import Layout, require_match
from crossdock.kv._manifest import MAX_PARTS, Manifest
from crossdock.kv._messenger import FLUSH_SECONDS
from crossdock.kv._part import After, Part
from crossdock.kv._plan import intersect, make_plan
from crossdock.kv._protocol import SessionKey
from crossdock.kv._receiver import ReceiverState
from crossdock.kv._sender import SenderState
from crossdock.kv._session import PeerPlan, RemoteWorker
from crossdock.kv._state import HandOffSpec

_DEFAULT_PART = "kv"

_Bytes = bytes | bytearray | memoryview


class Worker:
    """One rank's caches, registered with an endpoint, and the thread that runs their hand-offs.

    `parts` maps names to caches. A single cache becomes the part named "kv".
    """

    def __init__(self, endpoint: crossdock.Endpoint, parts: Cache | Mapping[str, Cache]) -> None:
        caches = dict(parts) if isinstance(parts, Mapping) else {_DEFAULT_PART: parts}
        if not 0 < len(caches) <= MAX_PARTS:
            raise ValueError(f"a worker must have from 1 to {MAX_PARTS} parts, not {len(caches)}")
        for name, cache in caches.items():
            check_name("a part's name", name)
            if not isinstance(cache, Cache):
                raise TypeError(f"part {name!r} must be a kv.Cache or a kv.State, not {type(cache).__name__}")
        self._endpoint = endpoint
        self._parts = {name: Part(endpoint, name, cache) for name, cache in caches.items()}
        self._loop = loop = EventLoop(endpoint, list(self._parts.values()))
        weakref.finalize(self, loop.stop_when_idle)
        layouts = {name: part.layout for name, part in self._parts.items()}
        self._manifest = Manifest(loop.messenger.worker_id, loop.messenger.ticket, layouts).encode()

    @property
    def manifest(self) -> bytes:
        """What other workers need to connect to this one. Give it only to those who may have the cache."""
        return self._manifest

    def connect(self, manifests: _Bytes | Iterable[_Bytes]) -> "Counterpart":
        """Takes the manifests of all ranks of another instance. Raises Mismatch if the caches can't match."""
        listed = [manifests] if isinstance(manifests, _Bytes | str) else manifests
        return Counterpart(self, [RemoteWorker(self._endpoint, Manifest.decode(one)) for one in listed])

    def close(self) -> None:
        """Aborts the worker's hand-offs, and returns once their blocks are safe. The endpoint stays open."""
        self._loop.close()
        if not self._loop.stopped.wait(self._endpoint.timeout + FLUSH_SECONDS):
            raise BlocksInUse("a peer may still be in the middle of a copy; repeat the call later")

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Counterpart:
    """The ranks of another instance, from `Worker.connect`.

    For each request, every rank of one instance calls `send`, and every rank of the other calls `receive`.
    """

    def __init__(self, worker: Worker, remotes: list[RemoteWorker]) -> None:
        self._worker = worker  # The worker's loop stops once the worker has been collected.
        self._loop = worker._loop
        self._parts = parts = worker._parts
        self._common_parts = [name for name in parts if any(name in remote.layouts for remote in remotes)]
        if not self._common_parts:
            theirs = sorted({name for remote in remotes for name in remote.layouts})
            raise Mismatch(f"the parts here are {list(parts)}, and the manifests have {theirs}")
        for name in self._common_parts:
            _require_all_ranks(name, parts[name].layout, remotes)
        self._receivers = self._plan_peers(remotes, sending=True)
        self._senders = self._plan_peers(remotes, sending=False)

    def send(
        self,
        request: str,
        blocks: Blocks | Mapping[str, Blocks],
        *,
        mode: Literal["push", "pull"] = "push",
        stream: bool = False,
        lease: float = 60.0,
        checksum: bool | Collection[str] = False,
        after: Any = None,
    ) -> Outgoing:
        """Offers a request's blocks, and returns at once. With `stream`, each layer waits for `ready`."""
        spec = self._make_spec(request, self._receivers, blocks, lease)
        if mode not in ("push", "pull"):
            raise ValueError(f"mode must be 'push' or 'pull', not {mode!r}")
        checksummed = _checksummed_parts(checksum, set(spec.placements))
        if stream and after is not None:
            raise ValueError("with stream=True, give `after` to ready()")
        ready = {} if stream else _record(after, spec)
        state = SenderState(self._loop, spec, mode == "pull", checksummed, ready)
        self._loop.add(state)
        return Outgoing(self._loop, state, ready=not stream)

    def receive(
        self, request: str, blocks: Blocks | Mapping[str, Blocks], *, lease: float = 60.0, after: Any = None
    ) -> HandOff:
        """Asks for a request's blocks to be filled, and returns at once. The sender chooses the mode."""
        spec = self._make_spec(request, self._senders, blocks, lease)
        state = ReceiverState(self._loop, spec, _record(after, spec))
        self._loop.add(state)
        return HandOff(self._loop, state)

    def renew(self, request: str, seconds: float) -> bool:
        """Renews the senders' leases on a request that is not yet being received.

        Returns whether every sender's offer has come and is still waiting.
        """
        keys, seconds = self._sender_keys(request), as_seconds(seconds, "seconds")
        offered = all(map(self._loop.unmatched.is_offered, keys))
        for key in keys:
            self._loop.submit(self._loop.unmatched.renew, key, seconds)
        return offered

    def decline(self, request: str) -> None:
        """Aborts the senders' hand-offs of a request that will not be received, which frees their blocks."""
        for key in self._sender_keys(request):
            error = Aborted(f"the request {request!r} was declined")
            self._loop.submit(self._loop.unmatched.decline, key, error)

    def _sender_keys(self, request: str) -> list[SessionKey]:
        check_name("request", request)
        return [SessionKey(remote.id, request, sending=False) for remote, _ in self._senders]

    def _plan_peers(self, remotes: list[RemoteWorker], sending: bool) -> list[PeerPlan]:
        """Lists the remote workers that this one sends to, or receives from."""
        peers = []
        for remote in remotes:
            plans = {}
            for name in self._common_parts:
                if there := remote.layouts.get(name):
                    here = self._parts[name].layout
                    if plan := make_plan(here, there) if sending else make_plan(there, here):
                        plans[name] = plan
            if plans:
                peers.append(PeerPlan(remote, plans))
        return peers

    def _make_spec(
        self, request: str, peers: list[PeerPlan], blocks: Blocks | Mapping[str, Blocks], lease: float
    ) -> HandOffSpec:
        check_name("request", request)
        if not isinstance(blocks, Mapping):
            if len(self._parts) > 1:
                raise TypeError(f"blocks must be a dict, by some of the parts {list(self._parts)}")
            blocks = dict.fromkeys(self._parts, blocks)
        if not blocks or not set(blocks) <= set(self._common_parts):
            raise Mismatch(
                f"blocks must name some of the parts that both sides have, {self._common_parts}, "
                f"not {list(blocks)}"
            )
        placements = {name: self._parts[name].place(each) for name, each in blocks.items()}
        return HandOffSpec(request, peers, placements, as_seconds(lease, "lease"))


def _record(after: Any, spec: HandOffSpec) -> dict[str, After]:
    return {name: placement.part.record(after) for name, placement in spec.placements.items()}


def _checksummed_parts(checksum: bool | Collection[str], parts: set[str]) -> set[str]:
    if not isinstance(checksum, Iterable):  # It is Python's bool or numpy's.
        return parts if checksum else set()
    named = {checksum} if isinstance(checksum, str) else set(checksum)
    if not named <= parts:
        raise ValueError(f"checksum must be a bool, or name some of {sorted(parts)}, not {checksum!r}")
    return named


def _require_all_ranks(part: str, here: Layout, remotes: list[RemoteWorker]) -> None:
    """Raises Mismatch unless each layer here is held there by each rank of a tensor-parallel group, once."""
    theirs = [(remote.name, remote.layouts[part]) for remote in remotes if part in remote.layouts]
    for name, layout in theirs:
        require_match(here, layout, part, name)
    layouts_by_layer: dict[int, list[Layout]] = {layer: [] for layer in here.layers}
    for _, layout in theirs:
        for layer in intersect(here.layers, layout.layers):
            layouts_by_layer[layer].append(layout)
    for layer, layouts in layouts_by_layer.items():
        found = Counter((layout.tp_rank, layout.tp_size) for layout in layouts)
        if not found or found != Counter((rank, len(layouts)) for rank in range(len(layouts))):
            ranks = ", ".join(f"{rank} of {size}" for rank, size in sorted(found.elements())) or "none"
            raise Mismatch(
                f"give the manifest of each rank of one instance, once: for layer {layer} of part {part!r}, "
                f"these have the tp_ranks {ranks}"
            )
