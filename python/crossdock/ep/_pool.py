"""The pool on a GPU. Its memory is the engine's, but torch's caching allocator says when a part is free.

That is what makes `record_stream` work, whoever calls it. The pool is cut into equal segments, and each
request is for a whole one, so the allocator never splits them, whatever its settings.
"""

import os
import weakref
from typing import Any

import torch

from crossdock import _native
from crossdock.ep._lifetime import keep_past_exit

_cuda: Any = torch.cuda
_internals: Any = torch._C


def is_supported() -> bool:
    """Before 2.8, a MemPool takes other threads' requests, and may give its segments to cudaFree."""
    return torch.__version__ >= "2.8" and torch.cuda.get_allocator_backend() == "native"


class GpuPool:
    def __init__(self, memory: torch.Tensor, segment_bytes: int) -> None:
        self._device, self._segment_bytes = memory.device, segment_bytes
        start, count = memory.data_ptr(), len(memory) // segment_bytes
        # An allocator that is refused flushes its cache. So it gets one more address, which is never used,
        # and which it picks only when the rest are taken.
        self._spare = start + (count - 1) * segment_bytes + len(memory) % segment_bytes
        self._unused = [start + index * segment_bytes for index in reversed(range(count))]
        # The stream that last took each segment, and so may still be using it after it is freed.
        self._streams: dict[int, torch.cuda.Stream] = {}
        # The allocator reuses a segment only for its own stream, and doesn't record that one.
        self._idle = _cuda.ExternalStream(_native.idle_stream(self._device.index), self._device)
        self._works = True

        allocator = _cuda.memory.CUDAPluggableAllocator(
            _native.__file__, "crossdock_allocate_segment", "crossdock_free_segment"
        )
        with torch.cuda.device(self._device):
            pool = _cuda.MemPool(allocator.allocator())
        # A MemPool's destructor ends the process if it runs while any other is in use.
        keep_past_exit((allocator, pool))
        self._id = pool.id
        weakref.finalize(self, _release, memory, self._id, os.getpid()).atexit = False

    def take(self, stream: torch.cuda.Stream) -> torch.UntypedStorage | None:
        """A free segment for the current stream, which must not be capturing."""
        storage = self._allocate(stream) if self._works else None
        if storage is None or (address := storage.data_ptr()) == self._spare:
            return None
        if self._unused and address == self._unused[-1]:
            self._streams[self._unused.pop()] = stream
        elif address not in self._streams:  # torch has gone its own way, as it does with caching turned off
            self._works = False
            return None
        if self._streams[address] is not stream:
            stream.wait_stream(self._streams[address])
            self._streams[address] = stream
        vars(storage)["_crossdock_pool"] = self  # so that the memory outlives the group
        return storage

    def _allocate(self, stream: torch.cuda.Stream) -> torch.UntypedStorage | None:
        _native.set_next_segment(self._unused[-1] if self._unused else self._spare)
        # As `torch.cuda.stream` and `use_mem_pool`, which would add a tenth to a small dispatch.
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
        except RuntimeError:  # a limit on this process's memory, or expandable segments in an older torch
            self._works = False
            return None
        finally:
            torch.cuda.set_stream(stream)
            _cuda._maybe_exchange_device(device)


def _release(memory: torch.Tensor, pool_id: tuple[int, int], pid: int) -> None:
    """Once the group has left, and the last tensor is gone. A stream may still be reading that."""
    if pid != os.getpid():
        return
    _internals._cuda_releasePool(memory.device.index, pool_id)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(memory.device)
