"""One rank's native group, with the streams and the memory that its calls use."""

import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from crossdock import _native
from crossdock._runtime.devices import current_stream
from crossdock.ep import _pool
from crossdock.ep._devices import stream_object
from crossdock.ep._handle import DispatchRecord, HandleView, NativeRouting, Routing
from crossdock.ep._open_groups import open_groups
from crossdock.ep._process_group import AllGather, all_gather_poll


def storage_of(capsule: Any) -> torch.UntypedStorage | None:
    """The memory of a DLPack capsule from the engine's pool, if there is one."""
    return None if capsule is None else torch.from_dlpack(capsule).untyped_storage()


class Communicator:
    """What `ExpertGroup` and DeepEP's buffers are built on. Making one is collective."""

    def __init__(self, all_gather: AllGather, options: _native.ExpertOptions, device: torch.device) -> None:
        # By the end of the set-up, every rank has left the dropped groups, so closing them doesn't wait.
        dropped = open_groups.dropped()
        open_groups.leave(*dropped)
        self.native = _native.ExpertGroup(options, all_gather)
        open_groups.close(*dropped)
        self.device, self.rank, self.mask_failures = device, options.rank, options.mask_failures
        self.has_captured = False  # Some call has been captured in a CUDA graph.
        self.is_capturing = False  # The latest call was.
        self.membership = object()  # Each rejoin replaces this token, which makes earlier calls stale.
        # The last two calls, or None for a single-phase one. Dropping a call must fail the group, so these
        # references are weak. _halves.py uses them.
        self.last_calls: deque[weakref.ref[Any] | None] = deque([None, None], maxlen=2)
        self._stream: torch.cuda.Stream | None = None
        self._pool: _pool.GpuPool | None = None
        open_groups.add(self.native, self, device)
        self._read_sizes()

    def check(self) -> None:
        """Raises if the group has failed. It doesn't wait for the device."""
        self.native.check()

    def info(self) -> dict[str, Any]:
        """The fields of `GroupInfo` in engine/ep/group.h, and the endpoint's statistics."""
        return self.native.info()

    def set_mask(self, rank: int, masked: bool) -> None:
        self.native.set_mask(rank, masked, self.use_current_stream())

    def read_masks(self, out: torch.Tensor) -> None:
        """Stores 1 or 0 for each rank in a contiguous int32 tensor on the group's device."""
        self.native.read_masks(out.data_ptr(), self.use_current_stream())

    def leave(self) -> None:
        self._pool = None
        self._forget_calls()
        open_groups.leave(self.native)

    def close(self) -> None:
        self._pool = None
        self._forget_calls()
        if open_groups.close(self.native, timed=True):
            raise _native.Cancelled(
                "the group was closed while a call on the GPU was waiting for a rank, so its outputs are NaN"
            )

    def finish_close(self) -> None:
        """Completes a close that a signal handler began within a wait. Call it once that wait has raised."""
        if open_groups.is_closing(self.native):
            open_groups.close(self.native)

    def rejoin(self, all_gather: AllGather, options: _native.ExpertOptions) -> None:
        token = all_gather_poll.set(self._cancel_if_closing)
        try:
            self.leave()
            self.membership = object()
            self.native.rejoin(options, all_gather)
        finally:
            all_gather_poll.reset(token)
            self.finish_close()
        self._read_sizes()

    def regroup(self, masked: Iterable[int] = ()) -> None:
        """See `ExpertGroup::regroup` in engine/ep/group.h. With masks there is no GPU pool to drop."""
        if not self.native.in_signal_handler():
            open_groups.wait_for_device(self.native)
        departures = self.native.departures()
        try:
            self.native.regroup(list(masked))
        finally:
            if self.native.departures() != departures:
                self.membership = object()
                self._forget_calls()
            self.finish_close()

    def native_routing(self, routing: Routing) -> NativeRouting:
        if routing not in self._routings:
            native = _native.ExpertRouting(*routing)
            self._routings[routing] = NativeRouting(native, *self.native.handle_layout(native))
        return self._routings[routing]

    def view_handle(self, record: DispatchRecord) -> HandleView:
        return HandleView(record, self.native_routing(record.routing).handle_views, self.rank)

    def use_current_stream(self, record: DispatchRecord | None = None, synchronizes: bool = False) -> int:
        """Orders the current stream after that of the previous call, and returns its handle (0 on the CPU).

        `record` is a dispatch whose handle the coming call reads. `synchronizes` says that the call will wait
        for the device, which a capture forbids.
        """
        if self.device.type != "cuda":
            return 0
        current = current_stream(self.device.index)
        stream = stream_object(self.device.index, current)
        capturing = torch.cuda.is_current_stream_capturing()
        if capturing and synchronizes:
            raise ValueError("a dispatch in a CUDA graph needs exact=False: exact sizes wait for the device")
        if self._stream is not None and self._stream is not stream:
            # CUDA forbids a dependency between a stream that is capturing and one that is not.
            with torch.cuda.stream(self._stream):
                may_depend = torch.cuda.is_current_stream_capturing() == capturing
            if may_depend:
                stream.wait_stream(self._stream)
        if self._stream is not stream:
            open_groups.set_stream(self.native, stream)
        self._stream, self.is_capturing = stream, capturing
        if capturing:
            self.has_captured = True
            self.native.mark_captured()
        if record is not None and record.stream != current:
            self.record_stream(record.handle)
        return current

    def record_stream(self, *tensors: torch.Tensor) -> None:
        """Tells torch's allocator that the stream of the latest call uses the tensors."""
        if self._stream is not None and not self.is_capturing:
            for tensor in tensors:
                tensor.record_stream(self._stream)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.device)

    def empty_in(
        self, storage: torch.UntypedStorage | None, offset: int, dtype: torch.dtype, *shape: int
    ) -> torch.Tensor:
        """A tensor at a byte offset in `storage`, or in new memory if that is None.

        The tensor is not a view, so autograd lets the caller change it in place.
        """
        if storage is None:
            return self.empty(dtype, *shape)
        return self.empty(dtype, 0).set_(storage, offset // dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]

    def take_segment(self) -> torch.UntypedStorage | None:
        """A free segment of a GPU's pool for the stream of the latest call, if there is one."""
        if not self._segment_bytes or self._stream is None or self.is_capturing:
            return None
        if self._pool is None:
            memory = torch.from_dlpack(self.native.take_from_pool(self._pool_bytes))
            self._pool = _pool.GpuPool(memory, self._segment_bytes)
            open_groups.keep_pool(self.native, self._pool)
        return self._pool.take(self._stream)

    def empty_results(self, record: DispatchRecord, width: int, dtype: torch.dtype) -> torch.Tensor:
        """A tensor for the experts' results. It comes from the pool if that saves a copy, and it fits."""
        nbytes, storage = record.rows * width * dtype.itemsize, None
        if record.exact and self.device.type == "cpu":
            storage = storage_of(self.native.take_from_pool(nbytes))
        elif record.exact and not record.routing.expand and 0 < nbytes <= self._segment_bytes:
            self.check()
            self.use_current_stream()  # Earlier calls may still be using a segment that is free again.
            storage = self.take_segment()
        return self.empty_in(storage, 0, dtype, record.rows, width)

    def _forget_calls(self) -> None:
        self.last_calls = deque([None, None], maxlen=2)

    def _cancel_if_closing(self) -> None:
        if self.native.is_close_pending():
            raise _native.Cancelled("the group was closed while this call was waiting")

    def _read_sizes(self) -> None:
        info = self.info()
        self._routings: dict[Routing, NativeRouting] = {}  # A handle's size depends on the nodes.
        self.num_ranks, self._pool_bytes = len(info["nodes"]), info["pool_bytes"]
        self.may_stream: bool = info["may_stream"]
        self._segment_bytes = info["segment_bytes"] if info["segment_bytes"] and _pool.is_supported() else 0
