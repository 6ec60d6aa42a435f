"""DeepEP's `Buffer`: its signatures and streams. _normal.py and _low_latency.py implement its two modes."""

from typing import Any

import torch

from crossdock._runtime.tensors import require_tensor
from crossdock.deep_ep._arguments import (
    Bias,
    bias_list,
    check_fork_options,
    refuse_unimplemented,
    split_tokens,
)
from crossdock.deep_ep._bootstrap import Bootstrap
from crossdock.deep_ep._config import Config
from crossdock.deep_ep._low_latency import Hook, LowLatencyMode
from crossdock.deep_ep._masks import Masks
from crossdock.deep_ep._normal import NormalMode, layout_ids
from crossdock.deep_ep._nvfp4 import Nvfp4Rows
from crossdock.deep_ep._overlap import Signals
from crossdock.deep_ep._resizable import ResizableGroup
from crossdock.deep_ep._streams import CommStreams, PreviousEvent
from crossdock.deep_ep.utils import EventHandle, EventOverlap
from crossdock.ep._lowlevel import FLOAT_DTYPES, ID_DTYPES, Fp8Mode, Tokens, device_of, outside_modes


class Buffer:
    """A buffer allocates what its calls need, when they first need it. It ignores the sizes it is given."""

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        **forks: Any,
    ) -> None:
        check_fork_options("Buffer", forks, (), ["use_fabric"])
        bootstrap = Bootstrap(group, comm)
        self.group, self.rank, self.group_size = group, bootstrap.rank, bootstrap.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        self._streams = CommStreams()
        normal = ResizableGroup(bootstrap)
        low_latency = ResizableGroup(bootstrap, mask_failures=bool(enable_shrink))
        self.runtime: tuple[ResizableGroup, ...] | None = normal, low_latency
        self._normal = NormalMode(normal, bootstrap)
        self._low_latency = LowLatencyMode(low_latency, bootstrap)
        self._masks = Masks(low_latency, bootstrap.size)
        self._scratch: dict[bool, torch.Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Buffer":
        """A copy of a module shares the buffer."""
        return self

    def destroy(self) -> None:
        groups, self.runtime = self.runtime or (), None
        for group in groups:
            group.destroy()

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        if new_num_sms < 0 or new_num_sms % 2:
            raise ValueError(f"the number of SMs must be even, not {new_num_sms}")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Roughly the bytes that low-latency calls will allocate, assuming a top-k of 8."""
        return 4 * num_ranks * 8 * num_max_dispatch_tokens_per_rank * 2 * hidden

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._streams.comm(device_of())

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """Scratch memory of the size that the constructor was given. No call reads it."""
        if use_rdma_buffer not in self._scratch:
            nbytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
            self._scratch[use_rdma_buffer] = torch.zeros(nbytes, dtype=torch.uint8, device=device_of())
        scratch = self._scratch[use_rdma_buffer]
        items = scratch[: len(scratch) // dtype.itemsize * dtype.itemsize].view(dtype)[offset:]
        return items if size is None else items[: torch.Size(size).numel()].view(size)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: PreviousEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns the token counts for each rank, node and expert; `is_token_in_rank`; and the event."""

        def call() -> tuple[tuple[Any, ...], tuple[Any, ...]]:
            layout = self._normal.layout(topk_idx, num_experts)
            return layout, (*layout, layout_ids(layout[3]))

        device = require_tensor("topk_idx", topk_idx, (None, None), ID_DTYPES).device
        layout, event = self._streams.run(call, device, [topk_idx], previous_event, async_finish)
        return *layout, event

    def dispatch(
        self,
        x: Tokens,
        handle: Any = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: PreviousEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns the rows; their ids and weights; a list of the experts' counts; the handle; the event."""
        if handle is not None and (topk_idx is not None or topk_weights is not None):
            raise ValueError("with a handle, topk_idx and topk_weights must be None")
        routing, sms = (is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights), _sms_of(config)

        def call() -> tuple[tuple[Any, ...], list[Any]]:
            if handle is not None:
                return self._normal.dispatch_again(x, handle, sms)
            return self._normal.dispatch(x, *routing, expert_alignment, num_worst_tokens, sms)

        rows, scales = split_tokens(x)
        result, event = self._streams.run(
            call, rows.device, (rows, scales, *routing), previous_event, async_finish
        )
        return *result, event

    def combine(
        self,
        x: torch.Tensor,
        handle: Any,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: PreviousEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns each token's unweighted sum; the sums of `topk_weights`; and the event."""
        result, event = self._streams.run(
            lambda: self._normal.combine(x, handle, topk_weights, bias, _sms_of(config)),
            require_tensor("x", x, (None, None), FLOAT_DTYPES).device,
            (x, topk_weights, *bias_list(bias)),
            previous_event,
            async_finish,
        )
        return *result, event

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The modes share no memory, so there is nothing to clean."""

    def low_latency_dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
        **forks: Any,
    ) -> tuple[Any, ...]:
        """Returns the rows; each expert's count; the handle; the event; and the hook."""
        check_fork_options("low_latency_dispatch", forks, ["use_ue8m0_for_sf"])
        _refuse_async_with_hook(async_finish, return_recv_hook)
        fp8 = _fp8_mode(use_fp8, round_scale, use_ue8m0)
        stats = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        rows, scales = split_tokens(x)
        sizes = num_max_dispatch_tokens_per_rank, num_experts
        if use_nvfp4 and (use_fp8 or scales is not None):
            raise ValueError("use_nvfp4 needs use_fp8=False, and an x that is not quantized already")

        def call() -> tuple[tuple[Any, ...], list[Any]]:
            nvfp4 = Nvfp4Rows.cast(rows, x_global_scale) if use_nvfp4 else None
            return self._low_latency.dispatch(
                nvfp4.packed if nvfp4 else rows,
                scales,
                topk_idx,
                *sizes,
                fp8,
                *stats,
                return_recv_hook,
                nvfp4,
            )

        inputs = rows, scales, topk_idx, x_global_scale if use_nvfp4 else None, *stats
        (*result, hook), event = self._streams.run(call, rows.device, inputs, asynchronous=async_finish)
        return *result, event, hook

    def low_latency_dispatch_fp4(
        self,
        x: torch.Tensor,
        x_scales: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: torch.Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[Any, ...]:
        """As `low_latency_dispatch`, for NVFP4 tokens. The rows are their values and both kinds of scales."""
        _refuse_async_with_hook(async_finish, return_recv_hook)
        sizes = num_max_dispatch_tokens_per_rank, num_experts

        def call() -> tuple[tuple[Any, ...], list[Any]]:
            nvfp4 = Nvfp4Rows.pack(x, x_scales, per_token_scale, swizzle_scales)
            return self._low_latency.dispatch(
                nvfp4.packed, None, topk_idx, *sizes, Fp8Mode.NONE, None, None, return_recv_hook, nvfp4
            )

        device, inputs = (
            require_tensor("x", x, (None, None), None).device,
            (x, x_scales, per_token_scale, topk_idx),
        )
        (*result, hook), event = self._streams.run(call, device, inputs, asynchronous=async_finish)
        return *result, event, hook

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        **forks: Any,
    ) -> tuple[torch.Tensor, EventOverlap, Hook]:
        """Returns each token's weighted sum; the event; and the hook."""
        refuse_unimplemented(use_logfmt=use_logfmt)
        check_fork_options("low_latency_combine", forks, (), ["packed_recv_count", "num_sms"])
        _refuse_async_with_hook(async_finish, return_recv_hook)
        wait_ns, signals = combine_wait_recv_cost_stats, None
        if overlap:
            signals = Signals.given(src_signals, src_signal_expect_value, comp_signal, block_m, threshold)
        (tokens, hook), event = self._streams.run(
            lambda: self._low_latency.combine(
                x, topk_idx, topk_weights, handle, zero_copy, out, wait_ns, return_recv_hook, signals
            ),
            require_tensor("x", x, (None, None, None), FLOAT_DTYPES).device,
            (x, topk_idx, topk_weights, out, wait_ns, signals and signals.tensor),
            asynchronous=async_finish,
        )
        return tokens, event, hook

    @outside_modes
    def get_next_low_latency_combine_buffer(self, handle: Any) -> torch.Tensor:
        return self._low_latency.next_results_buffer(handle)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._require_shrink()
        if not 0 <= rank_to_mask < self.group_size:
            raise ValueError(f"rank_to_mask must be from 0 to {self.group_size - 1}, not {rank_to_mask}")
        self._masks.mask(rank_to_mask) if mask else self._masks.unmask(rank_to_mask)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        self._require_shrink()
        self._masks.read(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        self._require_shrink()
        self._masks.clean()

    def _require_shrink(self) -> None:
        if not self.enable_shrink:
            raise ValueError("masks need a buffer that was made with enable_shrink=True")


def _sms_of(config: Config | None) -> int:
    return Buffer.num_sms if config is None else config.num_sms


def _fp8_mode(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> Fp8Mode:
    if not use_fp8:
        return Fp8Mode.NONE
    if round_scale:
        return Fp8Mode.UE8M0_SCALES if use_ue8m0 else Fp8Mode.POWER_OF_TWO_SCALES
    if use_ue8m0:
        raise ValueError("use_ue8m0 needs round_scale")
    return Fp8Mode.FLOAT_SCALES


def _refuse_async_with_hook(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook exclude each other")
