"""One rank's engine, in terms of tensors that have been checked. It knows nothing of autograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from crossdock import _native
from crossdock.ep._engines import engines

SCALE_CHANNELS = 128


@dataclass(frozen=True)
class Route:
    """What the combines of one dispatch need."""

    handle: torch.Tensor
    tokens: int
    rows: int
    exact: bool
    membership: object


@dataclass(frozen=True)
class Arrival:
    route: Route
    tokens: torch.Tensor
    scales: torch.Tensor | None
    counts: torch.Tensor
    offsets: torch.Tensor
    topk_idx: torch.Tensor | None
    topk_weights: torch.Tensor | None


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _all_gather(process_group: Any, device: torch.device) -> Callable[[bytes], list[bytes]]:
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


class _Flight:
    """A call between its halves. If it is interrupted or dropped there, the group fails on every rank."""

    def __init__(self, rank: "Rank") -> None:
        self.rank, self.membership, self.open = rank, rank.membership, False

    @contextmanager
    def half(self, last: bool) -> Iterator[None]:
        if self.membership is not self.rank.membership:
            raise ValueError("this call is stale: it was sent before rejoin()")
        if last and not self.open:
            raise ValueError("this call is over: its wait() has raised before")
        self.open = True
        try:
            yield
        except (ValueError, _native.Error):  # nothing has been done, or the group has failed already
            self.open = last
            raise
        except BaseException:
            self.abandon()
            raise
        self.open = not last

    def abandon(self) -> None:
        if self.open and self.membership is self.rank.membership:
            self.open = False
            with suppress(_native.Error):
                self.rank.native.abandon(self.rank.enter())

    __del__ = abandon


class Rank:
    def __init__(self, process_group: Any, options: _native.ExpertOptions, device: torch.device) -> None:
        dropped = engines.dropped()
        engines.leave(*dropped)
        self.native = _native.ExpertGroup(options, _all_gather(process_group, device))
        engines.close(*dropped)
        self.device, self.index, self.ranks = device, options.rank, int(process_group.size())
        self.top_k, self.max_tokens, self.expand = options.top_k, options.max_tokens, options.expand
        self.local_experts, self.masks = options.num_experts // self.ranks, options.mask_failures
        facts = self.native.facts()
        self._handle_words, self._entries_at = facts["handle_words"], facts["entries_at"]
        self.membership = object()
        self._stream: torch.cuda.Stream | None = None
        engines.add(self.native, self, device)

    def leave(self) -> None:
        engines.leave(self.native)

    def close(self) -> None:
        engines.close(self.native)

    def rejoin(self, process_group: Any) -> None:
        if (process_group.rank(), process_group.size()) != (self.index, self.ranks):
            raise ValueError(
                f"in the new process group this must be rank {self.index} of {self.ranks}, as before"
            )
        self.leave()
        self.membership = object()
        self.native.rejoin(_all_gather(process_group, self.device))

    def enter(self, handle: torch.Tensor | None = None, synchronises: bool = False) -> int:
        """The current stream, ordered after that of the last call."""
        if self.device.type != "cuda":
            return 0
        stream, capturing = torch.cuda.current_stream(self.device), torch.cuda.is_current_stream_capturing()
        if capturing and synchronises:
            raise ValueError("a dispatch in a CUDA graph needs exact=False: exact sizes wait for the device")
        if self._stream is not None and self._stream != stream:
            with torch.cuda.stream(self._stream):
                same_world = torch.cuda.is_current_stream_capturing() == capturing
            if same_world:
                stream.wait_stream(self._stream)
        self._stream = stream
        if capturing:
            self.native.note_capture()
        elif handle is not None:
            handle.record_stream(stream)
        return int(stream.cuda_stream)

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _carve(
        self, block: torch.Tensor | None, offset: int, dtype: torch.dtype, *shape: int
    ) -> torch.Tensor:
        """A tensor of its own, not a view, so that autograd lets it be changed in place."""
        if block is None:
            return self._empty(dtype, *shape)
        return self._empty(dtype, 0).set_(block.untyped_storage(), offset // dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]

    def mapped_rows(self, route: Route, width: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory that peers can read in place, where that saves a copy and there is room."""
        wanted = route.exact and (not self.expand or self.device.type == "cpu")
        self.enter()  # earlier calls may still be using what the pool has taken back
        capsule = self.native.take_from_pool(route.rows * width * dtype.itemsize) if wanted else None
        return self._carve(capsule and torch.from_dlpack(capsule), 0, dtype, route.rows, width)

    def dispatch(
        self,
        x: torch.Tensor,
        experts: torch.Tensor,
        weights: torch.Tensor,
        quantize: bool,
        exact: bool,
        fused: bool,
    ) -> Callable[[], Arrival]:
        """Sends, and returns the function that receives."""
        x, experts, weights = x.contiguous(), experts.long().contiguous(), weights.float().contiguous()
        (count, width), dtype = x.shape, torch.float8_e4m3fn if quantize else x.dtype
        handle, counts = (
            self._empty(torch.int32, self._handle_words),
            self._empty(torch.int32, self.local_experts),
        )
        offsets = self._empty(torch.int32, (self.local_experts if self.expand else self.ranks) + 1)
        flight = _Flight(self)
        with flight.half(last=False):
            inputs = x.data_ptr(), count, experts.data_ptr(), weights.data_ptr()
            outputs = handle.data_ptr(), counts.data_ptr(), offsets.data_ptr()
            lane = self.native.send_tokens(
                *inputs, quantize, exact, *outputs, fused, self.enter(handle, exact)
            )

        def receive() -> Arrival:
            with flight.half(last=True):
                stream = self.enter(handle, exact)
                rows, capsule, scales_at = self.native.await_tokens(lane, stream)
                block, groups = capsule and torch.from_dlpack(capsule), -(-width // SCALE_CHANNELS)
                tokens = self._carve(block, 0, dtype, rows, width)
                scales = self._carve(block, scales_at, torch.float32, rows, groups) if quantize else None
                topk_idx = None if self.expand else self._empty(torch.int64, rows, self.top_k)
                topk_weights = None if self.expand else self._empty(torch.float32, rows, self.top_k)
                extras = _address(scales), _address(topk_idx), _address(topk_weights)
                self.native.place_tokens(lane, tokens.data_ptr(), *extras, stream)
            route = Route(handle, count, rows, exact, self.membership)
            return Arrival(route, tokens, scales, counts, offsets, topk_idx, topk_weights)

        return receive

    def combine(
        self, results: torch.Tensor, route: Route, weighted: bool, fused: bool
    ) -> Callable[[], torch.Tensor]:
        """Sends, and returns the function that receives."""
        if route.membership is not self.membership:
            raise ValueError("`routed` is stale: it comes from another group, or from before rejoin()")
        results = results.contiguous()
        width, dtype, flight = results.shape[1], results.dtype, _Flight(self)
        with flight.half(last=False):
            rows = results.data_ptr(), route.rows, width, name_of(dtype)
            lane = self.native.send_results(
                *rows, weighted, route.handle.data_ptr(), route.tokens, fused, self.enter(route.handle)
            )

        def receive(still_read: torch.Tensor | None = results if fused else None) -> torch.Tensor:
            with flight.half(last=True):
                output = self._empty(dtype, route.tokens, width)
                self.native.sum_results(lane, output.data_ptr(), self.enter(route.handle))
            return output

        return receive

    def entries(self, route: Route) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """By source rank, token and k: the expert or -1, the row if it is local, and the weight."""
        table = route.handle[self._entries_at :].view(self.ranks, self.max_tokens, self.top_k, 3)
        sent = torch.arange(self.max_tokens, device=self.device) < route.handle[1 : 1 + self.ranks, None]
        return table[..., 0].where(sent[..., None], -1), table[..., 1], table.view(torch.float32)[..., 2]
