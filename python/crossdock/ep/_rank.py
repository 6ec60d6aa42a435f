"""One rank's engine: its membership, its streams and its memory."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from crossdock import _native
from crossdock._runtime.devices import current_stream
from crossdock.ep import _pool
from crossdock.ep._engines import engines
from crossdock.ep._process_group import AllGather, exchange_check


class Routing(NamedTuple):
    """Of one dispatch and its combines. The engine's options are the most that it may have."""

    num_experts: int
    top_k: int
    max_tokens: int
    expand: bool
    align: int = 1
    slabs: bool = False


class Prepared(NamedTuple):
    native: _native.ExpertRouting
    handle_words: int
    entries_at: int


@dataclass
class Route:
    """What the combines of one dispatch need."""

    routing: Routing
    handle: torch.Tensor
    tokens: int
    rows: int
    exact: bool
    membership: object
    stream: int  # for which `handle` was allocated


class Table:
    """Views of a handle's entries, by source rank, token and k."""

    def __init__(self, handle: torch.Tensor, entries_at: int, shape: tuple[int, int, int, int]) -> None:
        self._handle, self._entries_at, self._shape = handle, entries_at, shape

    @property
    def sent(self) -> torch.Tensor:
        """How many tokens each source has."""
        return self._handle[1 : 1 + self._shape[0]]

    @property
    def rows(self) -> torch.Tensor:
        """Of the entries for this rank's experts."""
        return self._entries()[..., 1]

    @property
    def weights(self) -> torch.Tensor:
        return self._entries().view(torch.float32)[..., 2]

    def live_experts(self) -> torch.Tensor:
        """-1 past a source's tokens."""
        live = torch.arange(self._shape[1], device=self._handle.device) < self.sent[:, None]
        return self._entries().view(torch.int16)[..., 0].where(live[..., None], -1)

    def is_local(self, rank: int, route: Route) -> torch.Tensor:
        """Whether each entry is for one of that rank's experts."""
        local = route.routing.num_experts // self._shape[0]
        return self.live_experts().div(local, rounding_mode="floor") == rank

    def entries_by_row(self, rank: int, route: Route) -> torch.Tensor:
        """For each of the rank's rows and each k: whether its token's kth entry is one that it serves."""
        local, top_k = self.is_local(rank, route), route.routing.top_k
        # Other ranks' entries all go to one row more, which is dropped.
        cells = self.rows.long().where(local, route.rows) * top_k + torch.arange(top_k, device=local.device)
        return (
            local.new_zeros((route.rows + 1) * top_k).scatter_(0, cells.flatten(), True).view(-1, top_k)[:-1]
        )

    def _entries(self) -> torch.Tensor:
        return self._handle[self._entries_at :].view(self._shape)


def device_of(device: torch.device | str | None = None) -> torch.device:
    """By default the current GPU, if there is one."""
    found = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if found.type != "cuda":
        return torch.device(found.type)
    if not torch.cuda.is_available():
        raise ValueError("device is a GPU, and torch sees none")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def stream_of(device: torch.device) -> torch.cuda.Stream:
    """The current one, as the same object each time: torch takes microseconds to make one."""
    return _stream_object(device.index, current_stream(device.index))


@functools.lru_cache(256)
def _stream_object(index: int, current: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(index)


def storage_of(capsule: Any) -> torch.UntypedStorage | None:
    return None if capsule is None else torch.from_dlpack(capsule).untyped_storage()


class Rank:
    def __init__(self, all_gather: AllGather, options: _native.ExpertOptions, device: torch.device) -> None:
        dropped = engines.dropped()
        engines.leave(*dropped)
        self.native = _native.ExpertGroup(options, all_gather)
        engines.close(*dropped)
        self.device, self.index, self.masks = device, options.rank, options.mask_failures
        self.captured = self.capturing = False
        self._prepared: dict[Routing, Prepared] = {}
        self.membership = object()
        self._stream: torch.cuda.Stream | None = None
        self._pool: _pool.GpuPool | None = None
        engines.add(self.native, self, device)
        self._read_facts()

    def leave(self) -> None:
        self._pool = None
        engines.leave(self.native)

    def close(self) -> None:
        self._pool = None
        if engines.close(self.native, timed=True):
            raise _native.Cancelled(
                "the group was closed while a call on the GPU was waiting for a rank, so its outputs are NaN"
            )

    def finish_close(self) -> None:
        """After a wait has raised, since a signal handler within it can only begin to close."""
        if engines.is_closing(self.native):
            engines.close(self.native)

    def rejoin(self, all_gather: AllGather, options: _native.ExpertOptions) -> None:
        token = exchange_check.set(self._heed_close)
        try:
            self.leave()
            self.membership = object()
            self.native.rejoin(options, all_gather)
        finally:
            exchange_check.reset(token)
            self.finish_close()
        self._read_facts()

    def _heed_close(self) -> None:
        if self.native.ends_calls():
            raise _native.Cancelled("the group was closed while this call was waiting")

    def _read_facts(self) -> None:
        facts = self.native.facts()
        self.ranks, self._pool_bytes = len(facts["nodes"]), facts["pool_bytes"]
        # Otherwise no peer would store or read rows in place.
        is_direct = max(facts["nodes"]) == 0 and not self.masks
        self._segment_bytes = facts["segment_bytes"] if is_direct else 0
        if self._segment_bytes and not _pool.is_supported():
            self._segment_bytes = 0

    def prepare(self, routing: Routing) -> Prepared:
        if routing not in self._prepared:
            native = _native.ExpertRouting(*routing)
            self._prepared[routing] = Prepared(native, *self.native.handle_size(native))
        return self._prepared[routing]

    def enter(self, route: Route | None = None, synchronises: bool = False) -> int:
        """The current stream, ordered after that of the last call. It is about to read the route's handle."""
        if self.device.type != "cuda":
            return 0
        current = current_stream(self.device.index)
        stream, capturing = (
            _stream_object(self.device.index, current),
            torch.cuda.is_current_stream_capturing(),
        )
        if capturing and synchronises:
            raise ValueError("a dispatch in a CUDA graph needs exact=False: exact sizes wait for the device")
        if self._stream is not None and self._stream is not stream:
            with torch.cuda.stream(self._stream):
                same_world = torch.cuda.is_current_stream_capturing() == capturing
            if same_world:
                stream.wait_stream(self._stream)
        if self._stream is not stream:
            engines.note_stream(self.native, stream)
        self._stream, self.capturing = stream, capturing
        if capturing:
            self.captured = True
            self.native.note_capture()
        if route is not None and route.stream != current:
            self.record_use(route.handle)
        return current

    def record_use(self, *tensors: torch.Tensor) -> None:
        """By the stream of the last `enter`."""
        if self._stream is not None and not self.capturing:
            for tensor in tensors:
                tensor.record_stream(self._stream)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.device)

    def carve(
        self, block: torch.UntypedStorage | None, offset: int, dtype: torch.dtype, *shape: int
    ) -> torch.Tensor:
        """A tensor of its own, not a view, so that autograd lets it be changed in place."""
        if block is None:
            return self.empty(dtype, *shape)
        return self.empty(dtype, 0).set_(block, offset // dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]

    def take_segment(self) -> torch.UntypedStorage | None:
        """Of a GPU's pool, for the stream of the last `enter`."""
        if not self._segment_bytes or self._stream is None or self.capturing:
            return None
        if self._pool is None:
            memory = torch.from_dlpack(self.native.take_from_pool(self._pool_bytes))
            self._pool = _pool.GpuPool(memory, self._segment_bytes)
            engines.keep_pool(self.native, self._pool)
        return self._pool.take(self._stream)

    def mapped_rows(self, route: Route, width: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory that peers can read in place, where that saves a copy and there is room."""
        nbytes, block = route.rows * width * dtype.itemsize, None
        if route.exact and self.device.type == "cpu":
            block = storage_of(self.native.take_from_pool(nbytes))
        elif route.exact and not route.routing.expand and 0 < nbytes <= self._segment_bytes:
            self.native.check()
            self.enter()  # earlier calls may still be using what the pool has taken back
            block = self.take_segment()
        return self.carve(block, 0, dtype, route.rows, width)

    def table(self, route: Route) -> Table:
        shape = self.ranks, route.routing.max_tokens, route.routing.top_k, 3
        return Table(route.handle, self.prepare(route.routing).entries_at, shape)
