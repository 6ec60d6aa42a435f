"""What the leader of a Triton program does for each call.

These are the steps of crossdock/device_protocol.h and of the command queue's `push`, which give the reasons.
No function returns early, because Triton can't inline such a function into a loop.
"""

import triton
import triton.language as tl

from crossdock._native import DEVICE_PROTOCOL
from crossdock.device import _ptx as ptx


def _number(name: str) -> tl.constexpr:
    return tl.constexpr(DEVICE_PROTOCOL[name])


FAILED = _number("State.failed")
PEER_COUNT = _number("State.peer_count")
SOURCE = _number("State.source")
SOURCE_BYTES = _number("State.source_bytes")
TIMEOUT = _number("State.timeout")
SIGNAL_COUNT = _number("State.signal_count")
MAPPED_SIGNALS = _number("State.mapped_signals")
COUNTED_SIGNALS = _number("State.counted_signals")
HOST = _number("State.host")
RING = _number("State.queue.words")
CAPACITY = _number("State.queue.capacity")
RESERVED = _number("State.producers.reserved")
SEEN_TAKEN = _number("State.producers.seen_taken")
PEERS = _number("State.peers")

PEER_ENTRY_BYTES = _number("sizeof(PeerEntry)")
PEER_MEMORY = _number("PeerEntry.memory")
PEER_SIGNALS = _number("PeerEntry.signals")
PEER_NBYTES = _number("PeerEntry.nbytes")
PEER_SIGNAL_COUNT = _number("PeerEntry.signal_count")
PEER_CLOSED = _number("PeerEntry.closed")
PEER_INSIDE = _number("PeerEntry.inside")

TAKEN = _number("HostWords.taken")
COMPLETED = _number("HostWords.completed")
STOPPING = _number("HostWords.stopping")
REPORT_REFUSAL = _number("HostWords.report.refusal")
REPORT_SUBJECT = _number("HostWords.report.subject")
REPORT_FIRST = _number("HostWords.report.first")
REPORT_SECOND = _number("HostWords.report.second")

BAD_PEER = _number("Refusal.bad_peer")
BAD_SOURCE = _number("Refusal.bad_source")
BAD_TARGET = _number("Refusal.bad_target")
BAD_PEER_SIGNAL = _number("Refusal.bad_peer_signal")
BAD_OWN_SIGNAL = _number("Refusal.bad_own_signal")
PEER_GONE = _number("Refusal.peer_gone")
QUEUE_FULL = _number("Refusal.queue_full")
WAIT_TIMEOUT = _number("Refusal.wait_timeout")
FLUSH_TIMEOUT = _number("Refusal.flush_timeout")

MAX_ADD = _number("kMaxAdd")
OFFSET_BITS = _number("Command.kOffsetBits")


@triton.jit
def _is_sound(state: tl.tensor) -> tl.tensor:
    return ptx.load(state + FAILED) == 0


@triton.jit
def _refuse(
    state: tl.tensor, refusal: tl.constexpr, subject: tl.tensor, first: tl.tensor = 0, second: tl.tensor = 0
) -> None:
    host = ptx.load_constant(state + HOST)
    ptx.store(host + STOPPING, 1)
    ptx.release_fence()
    if ptx.exchange(state + FAILED, 1) == 0:
        ptx.store(host + REPORT_SUBJECT, subject)
        ptx.store(host + REPORT_FIRST, first)
        ptx.store(host + REPORT_SECOND, second)
        ptx.release_fence()
        ptx.store(host + REPORT_REFUSAL, refusal)


@triton.jit
def _is_outside(offset: tl.tensor, nbytes: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (offset > size) | (nbytes > size - offset)


@triton.jit
def _entry_of(state: tl.tensor, peer: tl.tensor) -> tl.tensor:
    return state + PEERS + peer * PEER_ENTRY_BYTES


@triton.jit
def _leave(entry: tl.tensor) -> None:
    ptx.release_fence()
    ptx.fetch_add(entry + PEER_INSIDE, -1)


@triton.jit
def source_of(state: tl.tensor) -> tl.tensor:
    return ptx.load_constant(state + SOURCE)


@triton.jit
def mapping_of(state: tl.tensor, peer: tl.tensor) -> tl.tensor:
    """The address of the peer's memory, or 0 if it is not mapped."""
    return ptx.load_constant(_entry_of(state, peer) + PEER_MEMORY)


@triton.jit
def _enter(state: tl.tensor, peer: tl.tensor) -> tl.tensor:
    entry = _entry_of(state, peer)
    is_mapped = mapping_of(state, peer) != 0
    if is_mapped:
        ptx.fetch_add(entry + PEER_INSIDE, 1)
        ptx.gpu_fence()
    is_open = ptx.load(entry + PEER_CLOSED) == 0
    if not is_open:
        if is_mapped:
            _leave(entry)
        _refuse(state, PEER_GONE, peer)
    return is_open


@triton.jit
def admit(state: tl.tensor, put: tl.tuple, signals: tl.constexpr) -> tl.tensor:
    """Checks a put. If the result is true, the caller must call `finish`."""
    peer, source_offset, target_offset, nbytes, signal, add = put
    admitted = tl.cast(0, tl.int1)
    if _is_sound(state):
        peers = ptx.load_acquire(state + PEER_COUNT)
        entry = _entry_of(state, peer)
        if peer >= peers:
            _refuse(state, BAD_PEER, peer, peers)
        elif _is_outside(source_offset, nbytes, ptx.load_constant(state + SOURCE_BYTES)):
            _refuse(state, BAD_SOURCE, peer, source_offset, nbytes)
        elif _is_outside(target_offset, nbytes, ptx.load_constant(entry + PEER_NBYTES)):
            _refuse(state, BAD_TARGET, peer, target_offset, nbytes)
        elif signals and (
            (signal >= ptx.load_constant(entry + PEER_SIGNAL_COUNT)) | (add == 0) | (add > MAX_ADD)
        ):
            _refuse(state, BAD_PEER_SIGNAL, peer, signal, add)
        else:
            admitted = _enter(state, peer)
    return admitted


@triton.jit
def _deadline_or_default(state: tl.tensor, deadline: tl.tensor) -> tl.tensor:
    return tl.where(deadline != 0, deadline, ptx.now() + ptx.load_constant(state + TIMEOUT))


@triton.jit
def _push(state: tl.tensor, words: tl.tuple) -> tl.tensor:
    capacity = ptx.load_constant(state + CAPACITY)
    taken = ptx.load(state + SEEN_TAKEN)
    number = ptx.fetch_add(state + RESERVED, 1)
    if number >= taken + capacity:
        deadline = _deadline_or_default(state, ptx.word(0))
        in_time = tl.cast(1, tl.int1)
        while in_time & (number >= taken + capacity):
            in_time = ptx.now() <= deadline
            taken = ptx.load_acquire(ptx.load_constant(state + HOST) + TAKEN)
        ptx.store(state + SEEN_TAKEN, taken)
    has_room = number < taken + capacity
    if has_room:
        lap = ptx.word((number & capacity) == 0) << 63
        place = ptx.load_constant(state + RING) + (number & (capacity - 1)) * (8 * len(words))
        ptx.release_fence()
        for index in tl.static_range(len(words)):
            ptx.store(place + 8 * index, lap | words[index])
    return has_room


@triton.jit
def finish(state: tl.tensor, put: tl.tuple, signals: tl.constexpr) -> tl.tensor:
    """Raises the signal, or tells the proxy, once the program has stored the bytes if it can."""
    peer, source_offset, target_offset, nbytes, signal, add = put
    entry = _entry_of(state, peer)
    needs_proxy = mapping_of(state, peer) == 0
    if not needs_proxy:
        nbytes = ptx.word(0)
        if signals:
            mapped_signals = ptx.load_constant(entry + PEER_SIGNALS)
            needs_proxy = mapped_signals == 0
            if not needs_proxy:
                ptx.release_fence()
                ptx.fetch_add(mapped_signals + 8 * signal, add)
        _leave(entry)
    succeeded = tl.cast(1, tl.int1)
    if needs_proxy:
        words = peer << OFFSET_BITS | source_offset, signal << OFFSET_BITS | target_offset, nbytes, add
        succeeded = _push(state, words)
        if not succeeded:
            _refuse(state, QUEUE_FULL, peer)
    return succeeded


@triton.jit
def wait(state: tl.tensor, signal: tl.tensor, value: tl.tensor, deadline: tl.tensor) -> tl.tensor:
    signal_count = ptx.load_constant(state + SIGNAL_COUNT)
    deadline = _deadline_or_default(state, deadline)
    arrived = tl.cast(0, tl.int1)
    waiting = _is_sound(state)
    if waiting & (signal >= signal_count):
        _refuse(state, BAD_OWN_SIGNAL, signal, signal_count)
    else:
        while waiting:
            late = ptx.now() > deadline
            seen = ptx.load_acquire(ptx.load_constant(state + MAPPED_SIGNALS) + 8 * signal)
            if seen < value:
                seen += ptx.load_acquire(ptx.load_constant(state + COUNTED_SIGNALS) + 8 * signal)
            arrived = seen >= value
            waiting = not arrived
            if waiting:
                if late:
                    _refuse(state, WAIT_TIMEOUT, signal, value, seen)
                waiting = _is_sound(state)
    return arrived


@triton.jit
def flush(state: tl.tensor, deadline: tl.tensor) -> tl.tensor:
    queued = ptx.load(state + RESERVED)
    deadline = _deadline_or_default(state, deadline)
    waiting = _is_sound(state)
    flushed = waiting & (queued == 0)
    waiting &= queued != 0
    while waiting:
        late = ptx.now() > deadline
        flushed = ptx.load_acquire(ptx.load_constant(state + HOST) + COMPLETED) >= queued
        waiting = not flushed
        if waiting:
            if late:
                _refuse(state, FLUSH_TIMEOUT, 0)
            waiting = _is_sound(state)
    return flushed
