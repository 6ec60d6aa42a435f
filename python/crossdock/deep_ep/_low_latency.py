"""`Buffer`'s low-latency mode. Each expert gets a fixed slab of rows, so no call waits for the device."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from crossdock._runtime.devices import current_stream
from crossdock._runtime.tensors import check_tensor, require_tensor
from crossdock.deep_ep._arguments import with_scales
from crossdock.deep_ep._bootstrap import Bootstrap
from crossdock.deep_ep._nvfp4 import Nvfp4Rows
from crossdock.deep_ep._overlap import ResultWaiter, Signals
from crossdock.deep_ep._resizable import ResizableGroup
from crossdock.ep._lowlevel import (
    FLOAT_DTYPES,
    ID_DTYPES,
    Capacity,
    Dispatch,
    DispatchRecord,
    Fp8Mode,
    Routing,
    combine,
    sendable,
    stream_of,
)

Hook = Callable[[], None] | None


class Handle(tuple[Any, ...]):
    """DeepEP's tuple: src_info, layout_range, the most tokens of a rank, the hidden size and the experts."""

    record: DispatchRecord
    counts: torch.Tensor
    is_received = False


class LowLatencyMode:
    def __init__(self, group: ResizableGroup, bootstrap: Bootstrap) -> None:
        self._group, self._bootstrap = group, bootstrap
        # For zero_copy, two buffers of each shape take turns, and the next is first. None is ever freed,
        # since a CUDA graph may hold its address.
        self._results_buffers: dict[tuple[int, ...], deque[torch.Tensor | None]] = {}
        self._waiter: ResultWaiter | None = None

    def dispatch(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        topk_idx: torch.Tensor,
        max_tokens: int,
        experts: int,
        fp8: Fp8Mode,
        totals: torch.Tensor | None,
        wait_ns: torch.Tensor | None,
        use_hook: bool,
        nvfp4: Nvfp4Rows | None = None,
    ) -> tuple[tuple[Any, ...], list[Any]]:
        """With `nvfp4`, `x` is its packed rows."""
        if self._waiter:
            self._waiter.check()
        ranks, hidden = self._bootstrap.size, nvfp4.hidden if nvfp4 else x.shape[1]
        x, scales, pair = sendable(x, scales)
        top_k = require_tensor("topk_idx", topk_idx, (len(x), None), ID_DTYPES, x.device).shape[1]
        local, slab = experts // ranks, ranks * max_tokens
        if totals is not None:
            require_tensor("cumulative_local_expert_recv_stats", totals, (local,), [torch.int32], x.device)
        wait_ns = self._checked_wait_stats("dispatch_wait_recv_cost_stats", wait_ns, x.device)
        # Only the token's own rank will know the weights, so each of its top-k rows comes back by itself.
        capacity = Capacity.for_rows(x, scales, max_tokens * top_k, experts, slabs=True)
        if nvfp4:  # The results come back in two bytes a value.
            capacity = capacity._replace(row_bytes=2 * hidden)
        communicator = self._group.fit(capacity, x.device)
        source_ranges = communicator.empty(torch.int64, local, ranks)
        routing = Routing(experts, top_k, max_tokens, expand=True, slabs=True)
        sent = Dispatch(
            communicator,
            routing,
            x,
            topk_idx,
            None,
            exact=False,
            single_phase=not use_hook,
            fp8=fp8 if scales is None else Fp8Mode.NONE,
            input_scales=scales,
            rows=local * slab,
            source_tokens=True,
            source_ranges=source_ranges,
            wait_ns=wait_ns,
        )

        def receive() -> None:
            for tensor in filled:
                check_tensor(tensor, "an output of the dispatch")
            received = sent.receive()
            counts, handle.is_received = received.counts, True
            if nvfp4:
                nvfp4.unpack(received.tokens, counts)
            elif filled:
                filled[0].copy_(words)
            if totals is not None:
                totals.add_(counts)

        outputs = sent.preallocated
        assert outputs is not None
        assert outputs.source_tokens is not None
        rows: Any = outputs.tokens.view(local, slab, x.shape[1])
        filled: list[torch.Tensor] = []  # The outputs that the engine doesn't fill itself.
        if nvfp4:
            rows = nvfp4.allocate(local, slab)
            filled = [tensor for tensor in rows if tensor is not None]
        elif outputs.scales is not None:
            words = outputs.scales.view(local, outputs.scales.shape[1], slab).mT
            if (
                pair and pair.scales_dtype.itemsize != 4
            ):  # No strides describe such scales in columns of words.
                filled = [words.new_empty(words.shape)]
            rows = with_scales(rows, filled[0] if filled else words, pair)
        handle = Handle((outputs.source_tokens.view(local, slab), source_ranges, max_tokens, hidden, experts))
        handle.record, handle.counts = outputs.record, outputs.counts
        result = rows, outputs.counts, handle, _receive_or_hook(receive, use_hook, x.device)
        made = outputs.tokens, outputs.scales, outputs.counts, outputs.source_tokens, source_ranges
        return result, [*made, *filled]

    def combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Handle,
        zero_copy: bool,
        out: torch.Tensor | None,
        wait_ns: torch.Tensor | None,
        use_hook: bool,
        signals: Signals | None,
    ) -> tuple[tuple[torch.Tensor, Hook], list[Any]]:
        record = self._group.adopt(_record_of(handle))
        if not handle.is_received:
            raise ValueError("the dispatch's hook must be called before its combine")
        communicator = self._group.on(record.handle.device)
        hidden = require_tensor("x", x, (*handle[0].shape, None), FLOAT_DTYPES, communicator.device).shape[2]
        entries = record.tokens, record.routing.top_k
        experts = (
            require_tensor("topk_idx", topk_idx, entries, ID_DTYPES, communicator.device).long().contiguous()
        )
        weights = (
            require_tensor("topk_weights", topk_weights, entries, FLOAT_DTYPES, communicator.device)
            .float()
            .contiguous()
        )
        wait_ns = self._checked_wait_stats("combine_wait_recv_cost_stats", wait_ns, communicator.device)
        if zero_copy:
            buffers = self._results_buffers.get(x.shape)
            if buffers is None or buffers[0] is None:
                raise ValueError(
                    "with zero_copy, put the results in get_next_low_latency_combine_buffer(handle)"
                )
            x = require_tensor("the zero-copy buffer", buffers[0], x.shape, FLOAT_DTYPES, communicator.device)
        if out is None:
            out = communicator.empty(x.dtype, record.tokens, hidden)
        else:
            require_tensor(
                "out", out, (record.tokens, hidden), [x.dtype], communicator.device, contiguous=True
            )
        if hidden * x.dtype.itemsize > self._group.capacity.row_bytes:
            communicator = self._group.grow(Capacity(0, hidden * x.dtype.itemsize, 0), communicator.device)
            record = self._group.adopt(record)
        if signals:
            self._waiter = self._waiter or ResultWaiter(communicator.device)
            self._waiter.wait(communicator, x, handle.counts, signals)
            communicator.record_stream(handle.counts)
        if zero_copy:
            self._results_buffers[x.shape].rotate()
        receive = combine(
            communicator,
            x.flatten(0, 1),
            record,
            weighted=False,
            single_phase=not use_hook,
            per_expert_rows=True,
            experts=experts,
            weights=weights,
            out=out,
            wait_ns=wait_ns,
        )
        return (out, _receive_or_hook(receive, use_hook, communicator.device)), [out]

    def next_results_buffer(self, handle: Handle) -> torch.Tensor:
        device, hidden = _record_of(handle).handle.device, handle[3]
        shape = *handle[0].shape, hidden
        buffers = self._results_buffers.setdefault(shape, deque([None, None]))
        if (buffer := buffers[0]) is None:
            # The padding gives each row the stride that it has in DeepEP.
            padded = torch.empty(*shape[:2], hidden + hidden // 64, dtype=torch.bfloat16, device=device)
            buffer = buffers[0] = padded[..., :hidden]
        return buffer

    def _checked_wait_stats(
        self, name: str, wait_ns: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor | None:
        return (
            None
            if wait_ns is None
            else require_tensor(
                name, wait_ns, (self._bootstrap.size,), [torch.int64], device, contiguous=True
            )
        )


def _receive_or_hook(receive: Callable[[], object], use_hook: bool, device: torch.device) -> Hook:
    """Receives now, or returns a hook that receives later, on the stream that is current now."""
    if not use_hook:
        receive()
        return None
    stream = stream_of(device) if device.type == "cuda" else None

    def hook() -> None:
        if stream is None or stream.cuda_stream == current_stream(device.index):
            receive()
        else:
            with torch.cuda.stream(stream):
                receive()

    return hook


def _record_of(handle: Handle) -> DispatchRecord:
    if not isinstance(handle, Handle):
        raise TypeError("handle must be the one that low_latency_dispatch() returned")
    return handle.record
