"""The calls of crossdock/device.h for Triton's kernels. See docs/device-api.md.

A whole program makes each call, with scalars. `handle` is `DeviceChannel.handle`. Each call returns false if
it or an earlier call has failed, and `DeviceChannel.check` then says why.
"""

import triton
import triton.language as tl

from crossdock.device import _ptx as ptx
from crossdock.device import _triton_protocol as protocol
from crossdock.device._ptx import now

__all__ = ["flush", "now", "put", "put_signal", "wait"]

_WORDS_AT_ONCE = tl.constexpr(2048)
_BYTES_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _copy(target: tl.tensor, source: tl.tensor, nbytes: tl.tensor) -> None:
    aligned = tl.where((target | source) % 16 == 0, nbytes - nbytes % 16, ptx.word(0))
    done = ptx.word(0)
    while done < aligned:
        # Triton moves 16 bytes at a time only if it sees that the addresses and the count allow that.
        count = (tl.minimum(aligned - done, 8 * _WORDS_AT_ONCE) // 16).to(tl.int32) * 2
        words = tl.arange(0, _WORDS_AT_ONCE)
        from_words = tl.multiple_of((source + done).to(tl.pointer_type(tl.int64)), 16)
        to_words = tl.multiple_of((target + done).to(tl.pointer_type(tl.int64)), 16)
        tl.store(to_words + words, tl.load(from_words + words, words < count), words < count)
        done += ptx.word(8 * count)
    while done < nbytes:
        places = tl.arange(0, _BYTES_AT_ONCE)
        inside = places < tl.minimum(nbytes - done, _BYTES_AT_ONCE).to(tl.int32)
        from_bytes = (source + done).to(tl.pointer_type(tl.int8))
        to_bytes = (target + done).to(tl.pointer_type(tl.int8))
        tl.store(to_bytes + places, tl.load(from_bytes + places, inside), inside)
        done += _BYTES_AT_ONCE


@triton.jit
def _put(handle: tl.tensor, arguments: tl.tuple, signals: tl.constexpr) -> tl.tensor:
    state = ptx.word(handle)
    words = [ptx.word(argument) for argument in arguments]
    succeeded = ptx.all_agree(True)
    if ptx.is_leader():
        succeeded = protocol.admit(state, words, signals)
    succeeded = ptx.all_agree(succeeded)
    if succeeded:
        peer, source_offset, target_offset, nbytes, _, _ = words
        mapping = protocol.mapping_of(state, peer)
        if mapping != 0:
            _copy(mapping + target_offset, protocol.source_of(state) + source_offset, nbytes)
            ptx.all_agree(True)
        if ptx.is_leader():
            succeeded = protocol.finish(state, words, signals)
        succeeded = ptx.all_agree(succeeded)
    return succeeded


@triton.jit
def put(
    handle: tl.tensor, peer: tl.tensor, source_offset: tl.tensor, target_offset: tl.tensor, nbytes: tl.tensor
) -> tl.tensor:
    """Sends bytes of the channel's buffer to a peer. Leave them unchanged until `flush` has returned true."""
    return _put(handle, (peer, source_offset, target_offset, nbytes, 0, 0), False)


@triton.jit
def put_signal(
    handle: tl.tensor,
    peer: tl.tensor,
    source_offset: tl.tensor,
    target_offset: tl.tensor,
    nbytes: tl.tensor,
    signal: tl.tensor,
    add: tl.tensor = 1,
) -> tl.tensor:
    """As `put`, and then adds to a signal of the peer's, which by then sees all that this program has put."""
    return _put(handle, (peer, source_offset, target_offset, nbytes, signal, add), True)


@triton.jit
def wait(handle: tl.tensor, signal: tl.tensor, value: tl.tensor, deadline: tl.tensor = 0) -> tl.tensor:
    """Waits until a signal of this channel is at least `value`. The deadline is on the clock of `now`."""
    arrived = tl.cast(1, tl.int1)
    if ptx.is_leader():
        arrived = protocol.wait(ptx.word(handle), ptx.word(signal), ptx.word(value), ptx.word(deadline))
    arrived = ptx.all_agree(arrived)
    # Triton would pipeline a loop's loads to before this wait, unless the loop has a barrier that it knows.
    tl.debug_barrier()
    return arrived


@triton.jit
def flush(handle: tl.tensor, deadline: tl.tensor = 0) -> tl.tensor:
    """Waits until the program's earlier puts have read their bytes and raised their signals."""
    flushed = ptx.all_agree(True)
    if ptx.is_leader():
        flushed = protocol.flush(ptx.word(handle), ptx.word(deadline))
    return ptx.all_agree(flushed)
