"""One rank, and the ranks on the other side."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import crossdock
from crossdock._runtime.arguments import as_seconds, check_name
from crossdock.kv._arrays import mark
from crossdock.kv._cache import Blocks, Cache
from crossdock.kv._errors import Aborted, BlocksInUse, Mismatch
from crossdock.kv._handoff import HandOff, Outgoing
from crossdock.kv._layout import Layout, require_match
from crossdock.kv._mail import LAST_WORDS_SECONDS, Member
from crossdock.kv._manifest import MAX_PARTS, Manifest
from crossdock.kv._office import Office
from crossdock.kv._part import Part, Placement
from crossdock.kv._plan import Plan, overlap, plan
from crossdock.kv._protocol import Key
from crossdock.kv._receiving import Receiving
from crossdock.kv._sending import Sending

SOLE_PART = "kv"

_Bytes = bytes | bytearray | memoryview


class Worker:
    """One rank's caches, by the names of their parts, on an endpoint. A cache alone is the part "kv"."""

    def __init__(self, endpoint: crossdock.Endpoint, parts: Cache | Mapping[str, Cache]) -> None:
        caches = dict(parts) if isinstance(parts, Mapping) else {SOLE_PART: parts}
        if not 0 < len(caches) <= MAX_PARTS:
            raise ValueError(f"a worker must have from 1 to {MAX_PARTS} parts, not {len(caches)}")
        for name, cache in caches.items():
            check_name("a part's name", name)
            if not isinstance(cache, Cache):
                raise TypeError(f"part {name!r} must be a kv.Cache or a kv.State, not {type(cache).__name__}")
        self._parts = {name: Part(endpoint, name, cache) for name, cache in caches.items()}
        self._office = Office(endpoint, list(self._parts.values()))
        weakref.finalize(self, setattr, self._office, "orphaned", True)
        layouts = {name: part.layout for name, part in self._parts.items()}
        self._manifest = Manifest(self._office.mail.worker, self._office.mail.ticket, layouts).encode()

    @property
    def manifest(self) -> bytes:
        """What others need to connect. Send it by any means, but only to those who may have the cache."""
        return self._manifest

    def connect(self, manifests: _Bytes | Iterable[_Bytes]) -> "Counterpart":
        """Takes the manifests of all ranks of another instance. Raises Mismatch if the caches can't match."""
        listed = [manifests] if isinstance(manifests, _Bytes | str) else manifests
        endpoint = self._office.mail.endpoint
        return Counterpart(self, [Member(endpoint, Manifest.decode(one)) for one in listed])

    def close(self) -> None:
        """Aborts its hand-offs. The endpoint stays open."""
        self._office.submit(self._office.stop)
        if not self._office.stopped.wait(self._office.mail.endpoint.timeout + LAST_WORDS_SECONDS):
            raise BlocksInUse("a peer may still be in the middle of a copy; repeat the call later")

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Counterpart:
    """The ranks of another instance, from `Worker.connect`. For a request, each rank makes its own call."""

    def __init__(self, worker: Worker, members: list[Member]) -> None:
        self._worker = worker  # which stops once it is collected
        self._office, self._parts = worker._office, worker._parts
        parts = self._parts
        self._shared = [name for name in parts if any(name in member.layouts for member in members)]
        if not self._shared:
            theirs = sorted({name for member in members for name in member.layouts})
            raise Mismatch(f"the parts here are {list(parts)}, and the manifests have {theirs}")
        for name in self._shared:
            _require_whole(name, parts[name].layout, members)
        self._targets, self._sources = (
            self._routes(members, sending=True),
            self._routes(members, sending=False),
        )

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
        common = self._common(request, blocks, lease)
        names = set(common["placements"])
        if mode not in ("push", "pull"):
            raise ValueError(f"mode must be 'push' or 'pull', not {mode!r}")
        checksums = _checksummed(checksum, names)
        if stream and after is not None:
            raise ValueError("with stream=True, give `after` to ready()")
        events = {} if stream else self._mark(after, names)
        exchange = Sending(
            self._office, request, mode == "pull", checksums, events, routes=self._targets, **common
        )
        self._office.launch(exchange)
        return Outgoing(exchange, ready=not stream)

    def receive(
        self, request: str, blocks: Blocks | Mapping[str, Blocks], *, lease: float = 60.0, after: Any = None
    ) -> HandOff:
        """Has the blocks filled, in the mode that the sender chooses, and returns at once."""
        common = self._common(request, blocks, lease)
        events = self._mark(after, common["placements"])
        exchange = Receiving(self._office, request, events, routes=self._sources, **common)
        self._office.launch(exchange)
        return HandOff(exchange)

    def renew(self, request: str, seconds: float) -> bool:
        """Renews the senders' leases on a request not yet received. Returns whether all are offering it."""
        keys, seconds = self._unreceived(request), as_seconds(seconds, "seconds")
        offered = all(map(self._office.is_offered, keys))
        for key in keys:
            self._office.submit(self._office.renew_offer, key, seconds)
        return offered

    def decline(self, request: str) -> None:
        """Frees the senders' blocks of a request that will not be received."""
        for key in self._unreceived(request):
            self._office.submit(self._office.decline, key, Aborted(f"the request {request!r} was declined"))

    def _unreceived(self, request: str) -> list[Key]:
        check_name("request", request)
        return [Key(member.worker, request, sending=False) for member, _ in self._sources]

    def _routes(self, members: list[Member], sending: bool) -> list[tuple[Member, dict[str, Plan]]]:
        routes = []
        for member in members:
            pairs = {
                name: (self._parts[name].layout, member.layouts[name])
                for name in self._shared
                if name in member.layouts
            }
            plans = {
                name: found
                for name, pair in pairs.items()
                if (found := plan(*(pair if sending else pair[::-1])))
            }
            if plans:
                routes.append((member, plans))
        return routes

    def _common(self, request: str, blocks: Blocks | Mapping[str, Blocks], lease: float) -> dict[str, Any]:
        check_name("request", request)
        if not isinstance(blocks, Mapping):
            if len(self._parts) > 1:
                raise TypeError(f"blocks must be a dict, by some of the parts {list(self._parts)}")
            blocks = dict.fromkeys(self._parts, blocks)
        if not blocks or not set(blocks) <= set(self._shared):
            raise Mismatch(
                f"blocks must name some of the parts that both sides have, {self._shared}, not {list(blocks)}"
            )
        placements: dict[str, Placement] = {
            name: self._parts[name].place(place) for name, place in blocks.items()
        }
        return {"placements": placements, "lease": as_seconds(lease, "lease")}

    def _mark(self, after: Any, names: Iterable[str]) -> dict[str, Any]:
        return {name: mark(after, self._parts[name].device) for name in names}


def _checksummed(checksum: bool | Collection[str], parts: set[str]) -> set[str]:
    if not isinstance(checksum, Iterable):  # a bool, which may be numpy's
        return parts if checksum else set()
    named = {checksum} if isinstance(checksum, str) else set(checksum)
    if not named <= parts:
        raise ValueError(f"checksum must be a bool, or name some of {sorted(parts)}, not {checksum!r}")
    return named


def _require_whole(part: str, here: Layout, members: list[Member]) -> None:
    """Each of this rank's layers must be held there by every rank of one tensor-parallel group, once."""
    theirs = [(member.name, member.layouts[part]) for member in members if part in member.layouts]
    for name, layout in theirs:
        require_match(here, layout, part, name)
    holders: dict[int, list[Layout]] = {layer: [] for layer in here.layers}
    for _, layout in theirs:
        for layer in overlap(here.layers, layout.layers):
            holders[layer].append(layout)
    for layer, layouts in holders.items():
        found = Counter((layout.tp_rank, layout.tp_size) for layout in layouts)
        if not found or found != Counter((rank, len(layouts)) for rank in range(len(layouts))):
            ranks = ", ".join(f"{rank} of {size}" for rank, size in sorted(found.elements())) or "none"
            raise Mismatch(
                f"give the manifest of each rank of one instance, once: for layer {layer} of part {part!r}, "
                f"these have the tp_ranks {ranks}"
            )
