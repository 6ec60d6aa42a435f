"""One rank's engine: its membership, its streams and its memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from crossdock import _native
from crossdock._tensors import current_stream
from crossdock.ep._engines import engines

AllGather = Callable[[bytes], list[bytes]]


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


@dataclass(frozen=True)
class Route:
    """What the combines of one dispatch need."""

    routing: Routing
    handle: torch.Tensor
    tokens: int
    rows: int
    exact: bool
    membership: object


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
        return self._entries()[..., 0].where(live[..., None], -1)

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


def all_gather_of(process_group: Any, device: torch.device) -> AllGather:
    where = device if process_group.name() == "nccl" else torch.device("cpu")

    def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor, device=where) for _ in range(process_group.size())]
        process_group.allgather([parts], [tensor.to(where)]).wait()
        return [part.cpu() for part in parts]

    def all_gather(ours: bytes) -> list[bytes]:
        lengths = [int(length) for length in gather(torch.tensor([len(ours)], device="cpu"))]
        padded = torch.frombuffer(bytearray(ours.ljust(max(lengths))), dtype=torch.uint8)
        return [part.numpy().tobytes()[:length] for part, length in zip(gather(padded), lengths, strict=True)]

    return all_gather


class Rank:
    def __init__(self, all_gather: AllGather, options: _native.ExpertOptions, device: torch.device) -> None:
        dropped = engines.dropped()
        engines.leave(*dropped)
        self.native = _native.ExpertGroup(options, all_gather)
        engines.close(*dropped)
        self.device, self.index, self.ranks = device, options.rank, len(self.native.facts()["nodes"])
        self.masks = options.mask_failures
        self.captured = False
        # Sees each block of the pool before it is given out, and may put another tensor of it in its place.
        self.lend: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._prepared: dict[Routing, Prepared] = {}
        self.membership = object()
        self._stream: torch.cuda.Stream | None = None
        engines.add(self.native, self, device)

    def leave(self) -> None:
        engines.leave(self.native)

    def close(self) -> None:
        engines.close(self.native)

    def rejoin(self, all_gather: AllGather) -> None:
        self.leave()
        self.membership = object()
        self.native.rejoin(all_gather)

    def prepare(self, routing: Routing) -> Prepared:
        if routing not in self._prepared:
            native = _native.ExpertRouting(*routing)
            self._prepared[routing] = Prepared(native, *self.native.handle_size(native))
        return self._prepared[routing]

    def enter(self, handle: torch.Tensor | None = None, synchronises: bool = False) -> int:
        """The current stream, ordered after that of the last call."""
        if self.device.type != "cuda":
            return 0
        stream, capturing = stream_of(self.device), torch.cuda.is_current_stream_capturing()
        if capturing and synchronises:
            raise ValueError("a dispatch in a CUDA graph needs exact=False: exact sizes wait for the device")
        if self._stream is not None and self._stream is not stream:
            with torch.cuda.stream(self._stream):
                same_world = torch.cuda.is_current_stream_capturing() == capturing
            if same_world:
                stream.wait_stream(self._stream)
        self._stream = stream
        if capturing:
            self.captured = True
            self.native.note_capture()
        elif handle is not None:
            handle.record_stream(stream)
        return int(stream.cuda_stream)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.device)

    def carve(self, block: torch.Tensor | None, offset: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """A tensor of its own, not a view, so that autograd lets it be changed in place."""
        if block is None:
            return self.empty(dtype, *shape)
        return self.empty(dtype, 0).set_(block.untyped_storage(), offset // dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]

    def pooled(self, capsule: Any) -> torch.Tensor | None:
        if capsule is None:
            return None
        block = torch.from_dlpack(capsule)
        return self.lend(block) if self.lend else block

    def mapped_rows(self, route: Route, width: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory that peers can read in place, where that saves a copy and there is room."""
        wanted = route.exact and (not route.routing.expand or self.device.type == "cpu")
        self.enter()  # earlier calls may still be using what the pool has taken back
        capsule = self.native.take_from_pool(route.rows * width * dtype.itemsize) if wanted else None
        return self.carve(self.pooled(capsule), 0, dtype, route.rows, width)

    def table(self, route: Route) -> Table:
        shape = self.ranks, route.routing.max_tokens, route.routing.top_k, 3
        return Table(route.handle, self.prepare(route.routing).entries_at, shape)
