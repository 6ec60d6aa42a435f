"""Checking the arguments of a new hand-off, and starting it. `Worker` and `Counterpart` share this."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from crossdock._runtime.arguments import as_seconds, check_name
from crossdock.kv._cache import Blocks
from crossdock.kv._errors import Mismatch
from crossdock.kv._event_loop import EventLoop
from crossdock.kv._finished import FinishedQueue, Report
from crossdock.kv._handoff import HandOff, Outgoing
from crossdock.kv._part import After, Part
from crossdock.kv._protocol import Claim
from crossdock.kv._receiver import ReceiverState
from crossdock.kv._sender import SenderState, SendOptions
from crossdock.kv._session import PeerPlan
from crossdock.kv._state import HandOffSpec

AnyBlocks = Blocks | Mapping[str, Blocks]

_Handle = TypeVar("_Handle", bound=HandOff)


class Requests:
    def __init__(self, loop: EventLoop, parts: dict[str, Part], finished: FinishedQueue | None) -> None:
        self.loop = loop
        self.parts = parts  # There is none while the worker sleeps.
        self.finished = finished

    def spec(
        self,
        request: str,
        blocks: AnyBlocks,
        lease: float,
        usable: Collection[str],
        peers: Sequence[PeerPlan] = (),
        counterpart: int | None = None,
    ) -> HandOffSpec:
        """`usable` has the parts that `blocks` may name."""
        check_name("request", request)
        if not (parts := self.parts):
            raise ValueError("the worker is asleep")
        if not isinstance(blocks, Mapping):
            if len(parts) > 1:
                raise TypeError(f"blocks must be a dict, by some of the parts {list(parts)}")
            blocks = dict.fromkeys(parts, blocks)
        if not blocks or not all(name in usable for name in blocks):
            holder = "this worker has" if counterpart is None else "both sides have"
            raise Mismatch(
                f"blocks must name some of the parts that {holder}, {list(usable)}, not {list(blocks)}"
            )
        placements = {name: parts[name].place(each) for name, each in blocks.items()}
        return HandOffSpec(request, peers, placements, as_seconds(lease, "lease"), counterpart)

    def send(
        self,
        spec: HandOffSpec,
        mode: str,
        stream: bool,
        last: bool | None,
        checksum: bool | Collection[str],
        after: Any,
    ) -> Outgoing:
        if mode not in ("push", "pull"):
            raise ValueError(f"mode must be 'push' or 'pull', not {mode!r}")
        checksummed = _checksummed_parts(checksum, set(spec.placements))
        if stream and after is not None:
            raise ValueError("with stream=True, give `after` to ready()")
        ready = {} if stream else _record(after, spec)
        options = SendOptions(mode == "pull", None if last is None else bool(last), checksummed, ready)
        return self._start(Outgoing(self.loop, SenderState(self.loop, spec, options), ready=not stream))

    def receive(self, spec: HandOffSpec, after: Any, claim: Claim | None = None) -> HandOff:
        return self._start(HandOff(self.loop, ReceiverState(self.loop, spec, _record(after, spec), claim)))

    def _start(self, handle: _Handle) -> _Handle:
        if self.finished:
            handle._state.report = Report(self.finished, handle)
        self.loop.add(handle._state)
        return handle


def _record(after: Any, spec: HandOffSpec) -> dict[str, After]:
    return {name: placement.part.record(after) for name, placement in spec.placements.items()}


def _checksummed_parts(checksum: bool | Collection[str], parts: set[str]) -> set[str]:
    if not isinstance(checksum, Iterable):  # It is Python's bool or numpy's.
        return parts if checksum else set()
    named = {checksum} if isinstance(checksum, str) else set(checksum)
    if not named <= parts:
        raise ValueError(f"checksum must be a bool, or name some of {sorted(parts)}, not {checksum!r}")
    return named
