"""DeepEP's `ElasticBuffer`, the interface of its second version."""

from typing import Any, NoReturn

import torch

from crossdock._runtime.tensors import require_tensor
from crossdock.deep_ep._arguments import (
    Bias,
    bias_list,
    checked_biases,
    refuse_unimplemented,
    round_up,
    split_tokens,
    with_scales,
)
from crossdock.deep_ep._bootstrap import Bootstrap
from crossdock.deep_ep._config import NOMINAL_BYTES
from crossdock.deep_ep._handle import EPHandle
from crossdock.deep_ep._resizable import ResizableGroup
from crossdock.deep_ep._streams import CommStreams, PreviousEvent
from crossdock.deep_ep.utils import EventHandle, EventOverlap
from crossdock.ep._lowlevel import (
    FLOAT_DTYPES,
    ID_DTYPES,
    Capacity,
    Dispatch,
    Received,
    Routing,
    Tokens,
    barrier,
    combine,
    device_of,
    sendable,
)

_SMS_BESIDE_COMPUTE = 24  # The default for a buffer that prefers to overlap with computation.


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Rows are ordered by source rank, whatever its node, so all ranks count as one scale-up domain."""
    return 1, Bootstrap(group).size


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Returns the number of nodes, and of ranks on each. All ranks must call this together."""
    bootstrap = Bootstrap(group)
    group = ResizableGroup(bootstrap)
    try:
        nodes = max(group.grow(Capacity(1, 2, bootstrap.size), device_of()).info()["nodes"]) + 1
    finally:
        group.destroy()
    return nodes, bootstrap.size // nodes


class ElasticBuffer:
    """Rows always arrive in DeepEP's deterministic order, and their padding is always zero."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        refuse_unimplemented(num_cpu_bytes=num_cpu_bytes)
        self._bootstrap = bootstrap = Bootstrap(group)
        self.group, self.rank_idx, self.num_ranks = group, bootstrap.rank, bootstrap.size
        self.num_bytes = num_bytes or self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden)
        self.num_max_tokens_per_rank, self.num_allocated_qps = num_max_tokens_per_rank, num_allocated_qps or 1
        self.num_scaleout_ranks, self.num_scaleup_ranks = get_logical_domain_size(group)
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, bootstrap.rank
        self.num_rdma_ranks, self.num_nvlink_ranks = get_physical_domain_size(group)
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self._streams = CommStreams()
        self._group = ResizableGroup(bootstrap, num_gpu_timeout_secs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ElasticBuffer":
        """A copy of a module shares the buffer."""
        return self

    def destroy(self) -> None:
        self._group.destroy()

    def __getattr__(self, name: str) -> Any:
        def refused(*arguments: Any, **options: Any) -> NoReturn:
            raise NotImplementedError(f"crossdock.deep_ep doesn't implement {name}")

        if name == "all_gather" or {"engram", "pp", "agrs"} & set(name.split("_")):
            return refused
        raise AttributeError(f"'ElasticBuffer' object has no attribute {name!r}")

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Roughly the bytes that the buffer's calls will allocate, not counting their results."""
        return int(
            round_up(4 * Bootstrap(group).size * num_max_tokens_per_rank * 2 * hidden + 1, NOMINAL_BYTES)
        )

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The most SMs that a call takes by default."""
        device = device_of()
        if device.type != "cuda":
            return _SMS_BESIDE_COMPUTE
        whole = int(torch.cuda.get_device_properties(device).multi_processor_count) // 2 * 2
        return min(_SMS_BESIDE_COMPUTE, whole) if self.prefer_overlap_with_compute else whole

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return self.num_allocated_qps

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._streams.comm(device_of())

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Makes the current stream wait for every rank. Before the first dispatch, the host waits instead."""
        communicator = self._group.communicator
        device = device_of() if communicator is None else communicator.device
        if communicator is None:
            self._bootstrap.exchange(None, device)
        else:
            barrier(communicator, torch.bfloat16, exact=False)
        if with_cpu_sync and device.type == "cuda":
            torch.cuda.synchronize(device)

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Any = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: PreviousEvent = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Returns the rows; their ids and weights; the handle; and the event."""
        rows, scales = split_tokens(x)
        if use_tma_aligned_col_major_sf and scales is not None and scales.itemsize != 4:
            raise ValueError("use_tma_aligned_col_major_sf needs scales of four bytes each")
        totals = cumulative_local_expert_recv_stats
        if handle is None:
            if num_experts is None:
                raise ValueError("give num_experts, or a handle")
            top_k = require_tensor("topk_idx", topk_idx, (len(rows), None), ID_DTYPES, rows.device).shape[1]
            align = 1 if expert_alignment is None else expert_alignment
            if align < 1:
                raise ValueError(f"expert_alignment must be positive, not {align}")
            tokens = num_max_tokens_per_rank or self.num_max_tokens_per_rank
            routing = Routing(num_experts, top_k, tokens, bool(do_expand), align if do_expand else 1)
        else:
            routing = _checked(handle)._record.routing
            if topk_idx is not None or do_cpu_sync:
                raise ValueError("with a handle, topk_idx must be None, and do_cpu_sync not true")
            given = {
                "do_expand": bool(do_expand),
                "num_experts": num_experts,
                "expert_alignment": expert_alignment,
            }
            for name, value in (given | {"num_max_tokens_per_rank": num_max_tokens_per_rank}).items():
                if value not in (None, getattr(handle, name)):
                    raise ValueError(f"{name} is {value}, and {getattr(handle, name)} in the handle")
        if topk_weights is not None:
            require_tensor(
                "topk_weights", topk_weights, (len(rows), routing.top_k), [torch.float32], rows.device
            )
        if totals is not None:
            local = routing.num_experts // self.num_ranks
            require_tensor("cumulative_local_expert_recv_stats", totals, (local,), [torch.int32], rows.device)
        sms = num_sms or (
            handle.num_sms if handle else self.get_theoretical_num_sms(routing.num_experts, routing.top_k)
        )

        def call() -> tuple[tuple[Any, Any, Any, EPHandle], list[Any]]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            sent, words, pair = sendable(rows, scales)
            if handle is None:
                received = self._send(
                    routing, sent, words, topk_idx, topk_weights, do_cpu_sync is not False, sms
                )
                kept = topk_idx.clone() if do_handle_copy else topk_idx
                result_handle = EPHandle(self._group.on(rows.device), received, kept, align, sms)
            else:
                received = self._group.dispatch_again(handle._record, sent, words, topk_weights, sms)
                result_handle = handle
            if totals is not None:
                totals.add_(received.counts)
            received_scales = (
                _column_major(received.scales) if use_tma_aligned_col_major_sf else received.scales
            )
            weights = None if topk_weights is None else received.topk_weights
            result = (
                with_scales(received.tokens, received_scales, pair),
                received.topk_idx,
                weights,
                result_handle,
            )
            return result, [
                *vars(received).values(),
                *vars(result_handle).values(),
                result_handle._record.handle,
                received_scales,
            ]

        inputs = rows, scales, topk_idx, topk_weights, totals
        result, event = self._streams.run(
            call, rows.device, inputs, previous_event, async_with_compute_stream
        )
        return *result, event

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: PreviousEvent = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum; each entry's weight, from its expert's rank; the event."""
        record = _checked(handle)._record
        require_tensor("x", x, (record.rows, None), FLOAT_DTYPES, record.handle.device)
        if topk_weights is not None:
            shape = (record.rows,) if handle.do_expand else (record.rows, record.routing.top_k)
            require_tensor("topk_weights", topk_weights, shape, [torch.float32], x.device)

        def call() -> tuple[tuple[Any, Any], tuple[Any, Any]]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            biases, per_expert_rows = (
                checked_biases(bias, x, record.tokens),
                not self.allow_multiple_reduction,
            )
            communicator = self._group.fit(Capacity.for_rows(x), x.device)
            adopted, sms = self._group.adopt(record), num_sms or handle.num_sms
            tokens = combine(
                communicator,
                x,
                adopted,
                weighted=False,
                single_phase=True,
                per_expert_rows=per_expert_rows,
                order_by_last_entry=True,
                biases=biases,
                sms=sms,
            )()
            weights = None
            if topk_weights is not None:
                weights = combine(
                    communicator,
                    handle._weights_by_entry(topk_weights),
                    adopted,
                    weighted=False,
                    single_phase=True,
                    sms=sms,
                )()
            return (tokens, weights), (tokens, weights)

        inputs = x, topk_weights, *bias_list(bias)
        result, event = self._streams.run(call, x.device, inputs, previous_event, async_with_compute_stream)
        return *result, event

    def _send(
        self,
        routing: Routing,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        topk_idx: torch.Tensor,
        weights: torch.Tensor | None,
        exact: bool,
        sms: int,
    ) -> Received:
        tokens = max(routing.max_tokens, self.num_max_tokens_per_rank)
        rows_per_token = routing.top_k if routing.expand else min(routing.top_k, self.num_ranks)
        capacity = Capacity.for_rows(
            rows,
            scales,
            tokens * (routing.top_k if routing.expand and not self.allow_multiple_reduction else 1),
            routing.num_experts,
            tokens * rows_per_token,  # This must not depend on `exact`, in which ranks may differ.
        )
        return Dispatch(
            self._group.fit(capacity, rows.device),
            routing,
            rows,
            topk_idx,
            weights,
            exact=exact,
            single_phase=True,
            input_scales=scales,
            row_weights=weights is not None,
            keep_remote_weights=True,
            sms=sms,
        ).receive()


def _checked(handle: EPHandle) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise TypeError(f"handle must be the one that dispatch() returned, not a {type(handle).__name__}")
    return handle


def _column_major(scales: torch.Tensor | None) -> torch.Tensor | None:
    """Copies the scales into column-major order, with columns aligned to 16 bytes, as TMA needs."""
    if scales is None:
        return None
    rows, words = scales.shape
    return scales.new_empty(words, round_up(rows, 4)).T[:rows].copy_(scales)
