"""The pool on a GPU. The engine owns its memory, but torch's caching allocator decides when a part is free.

Going through the allocator is what makes `record_stream` work on a dispatch's outputs. The pool is cut into
equal segments, and each request is for a whole one, so the allocator never splits one, whatever its settings.
"""

import weakref
from typing import Any

import torch

from crossdock import _native
from crossdock._runtime.fork import ForkGuard
from crossdock.ep._lifetime import keep_past_exit

_cuda: Any = torch.cuda
_internals: Any = torch._C


def is_supported() -> bool:
    """Before torch 2.8, a MemPool serves other threads' requests, and may pass its segments to cudaFree."""
    return torch.__version__ >= "2.8" and torch.cuda.get_allocator_backend() == "native"


class GpuPool:
    def __init__(self, memory: torch.Tensor, segment_bytes: int) -> None:
        self._device, self._segment_bytes = memory.device, segment_bytes
        start, count = memory.data_ptr(), len(memory) // segment_bytes
        # The allocator flushes its cache when a request fails, so none may fail. Once all segments are taken,
        # it gets this spare address instead, which `take` recognizes and never uses.
        self._spare = start + (count - 1) * segment_bytes + len(memory) % segment_bytes
        self._unused = [start + index * segment_bytes for index in reversed(range(count))]
        # The stream that last took each segment. That stream may still be using it after it is freed.
        self._streams: dict[int, torch.cuda.Stream] = {}
        # The allocator reuses a segment only for the stream that allocated it, and ignores `record_stream`
        # for that stream. So all segments are allocated on a stream that nothing else uses.
        self._idle = _cuda.ExternalStream(_native.idle_stream(self._device.index), self._device)
        self._usable = True

        allocator = _cuda.memory.CUDAPluggableAllocator(
            _native.__file__, "crossdock_allocate_segment", "crossdock_free_segment"
        )
        with torch.cuda.device(self._device):
            pool = _cuda.MemPool(allocator.allocator())
        # A MemPool's destructor ends the process if it runs while any other MemPool is in use.
        keep_past_exit((allocator, pool))
        self._id = pool.id
        weakref.finalize(self, _release, memory, self._id, ForkGuard()).atexit = False

    def take(self, stream: torch.cuda.Stream) -> torch.UntypedStorage | None:
        """Returns a free segment, if there is one, for the current stream, which must not be capturing."""
        storage = self._allocate(stream) if self._usable else None
        if storage is None or (address := storage.data_ptr()) == self._spare:
            return None
        if self._unused and address == self._unused[-1]:
            self._streams[self._unused.pop()] = stream
        elif address not in self._streams:  # torch has bypassed the pool, as it does with caching off.
            self._usable = False
            return None
        if self._streams[address] is not stream:
            stream.wait_stream(self._streams[address])
            self._streams[address] = stream
        vars(storage)["_crossdock_pool"] = self  # This keeps the memory alive after the group has closed.
        return storage

    def _allocate(self, stream: torch.cuda.Stream) -> torch.UntypedStorage | None:
        _native.set_next_segment(self._unused[-1] if self._unused else self._spare)
        # This does what `torch.cuda.stream` and `use_mem_pool` do. They would slow a small call by a tenth.
        index = self._device.index
        device = _cuda._exchange_device(index)
        try:
            torch.cuda.set_stream(self._idle)
            _internals._cuda_beginAllocateCurrentThreadToPool(index, self._id)
            try:
                return torch.UntypedStorage(self._segment_bytes, device=self._device)  # type: ignore[no-untyped-call]
            finally:
                _internals._cuda_endAllocateToPool(index, self._id)
                _internals._cuda_releasePool(index, self._id)
        except RuntimeError:  # The process has a memory limit, or an older torch uses expandable segments.
            self._usable = False
            return None
        finally:
            torch.cuda.set_stream(stream)
            _cuda._maybe_exchange_device(device)


def _release(memory: torch.Tensor, pool_id: tuple[int, int], fork_guard: ForkGuard) -> None:
    """Runs once the group has left and its last pooled tensor is gone. A stream may still be reading it."""
    if fork_guard.in_child:
        return
    _internals._cuda_releasePool(memory.device.index, pool_id)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(memory.device)
