"""The internal interface on which `crossdock.deep_ep` is built. That package uses no other part of this one.

`ExpertGroup` fixes one shape for all its calls. Here a communicator is sized by a `Capacity` in bytes, and
each call brings its own routing, row width and dtype.
"""

from typing import NamedTuple

import torch

from crossdock import _native
from crossdock._native import MAX_EXPERTS, MAX_TOP_K, Fp8Mode
from crossdock._runtime.devices import current_stream
from crossdock.ep._calls import Dispatch, Received, combine
from crossdock.ep._communicator import Communicator
from crossdock.ep._devices import device_of, stream_of
from crossdock.ep._exchange import FLOAT_DTYPES, ID_DTYPES
from crossdock.ep._handle import DispatchRecord, Routing
from crossdock.ep._kernels import NVFP4_CHANNELS, await_results, nvfp4_row_bytes, quantize_nvfp4, unpack_nvfp4
from crossdock.ep._lifetime import keep_past_exit
from crossdock.ep._process_group import AllGather, all_gather_of, is_timeout_set, timeout_of, wait_until
from crossdock.ep._quantized import PairFormat, Tokens, bytes_of, sendable, split_quantized
from crossdock.ep._torch_modes import outside_modes

__all__ = [
    "FLOAT_DTYPES",
    "ID_DTYPES",
    "MAX_TOP_K",
    "NVFP4_CHANNELS",
    "AllGather",
    "Capacity",
    "Communicator",
    "Dispatch",
    "DispatchRecord",
    "Fp8Mode",
    "PairFormat",
    "Received",
    "Routing",
    "Tokens",
    "all_gather_of",
    "await_results",
    "barrier",
    "bytes_of",
    "combine",
    "device_of",
    "dispatch_layout",
    "is_timeout_set",
    "keep_past_exit",
    "nvfp4_row_bytes",
    "options_for",
    "outside_modes",
    "quantize_nvfp4",
    "sendable",
    "split_quantized",
    "stream_of",
    "timeout_of",
    "unpack_nvfp4",
    "wait_until",
]


class Capacity(NamedTuple):
    """The most that a communicator's calls may have. Their top-k may be anything up to MAX_TOP_K."""

    tokens: int
    row_bytes: int
    experts: int
    pool_bytes: int = 0
    slab_tokens: int = 0

    @staticmethod
    def for_rows(
        x: torch.Tensor,
        scales: torch.Tensor | None = None,
        tokens: int = 0,
        experts: int = 0,
        pooled_rows: int = 0,
        slabs: bool = False,
    ) -> "Capacity":
        """The capacity for rows like those of `x`. `pooled_rows` is how many one dispatch receives."""
        # The results of FP8 rows come back in at least two bytes a value. A row also has to be long enough
        # for its scales: the engine allows one for each SCALE_CHANNELS two-byte values, and one more.
        scale_words = 0 if scales is None else scales.shape[1]
        row_bytes = max(x.shape[1] * max(x.dtype.itemsize, 2), 2 * _native.SCALE_CHANNELS * (scale_words - 1))
        # The pool holds this round's rows, the last round's, and those that a stream is still reading.
        pool_bytes = 3 * (pooled_rows + pooled_rows // 8 + 1) * row_bytes if pooled_rows else 0
        return Capacity(tokens, row_bytes, experts, pool_bytes, tokens if slabs else 0)


def options_for(
    capacity: Capacity,
    rank: int,
    device: torch.device,
    *,
    mask_failures: bool,
    timeout: float | None,
    late_timeout: float | None,
) -> _native.ExpertOptions:
    """The options with which a `Communicator` of that capacity is made, or rejoins."""
    options = _native.ExpertOptions()
    options.rank, options.mask_failures, options.top_k = rank, mask_failures, MAX_TOP_K
    options.max_tokens, options.row_bytes, options.num_experts, options.pool_bytes, options.slab_tokens = (
        capacity
    )
    options.set_endpoint(device, None, None, timeout)
    if late_timeout is not None:
        options.set_late_timeout(late_timeout)
    return options


@outside_modes
def barrier(communicator: Communicator, dtype: torch.dtype, exact: bool) -> None:
    """Dispatches no tokens. A rank that makes any other call, or gives another dtype, fails the group.

    With `exact` the host waits for the other ranks. Otherwise only the current stream does.
    """
    nothing = communicator.empty(dtype, 0, 1)
    routing = Routing(communicator.num_ranks, 1, 1, expand=False)
    Dispatch(communicator, routing, nothing, nothing, None, exact=exact, single_phase=True, sms=1).receive()


def dispatch_layout(
    topk_idx: torch.Tensor, num_experts: int, num_ranks: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Counts where this rank's tokens are going, with no communication.

    Returns `in_rank`, `per_rank`, `per_expert` and `valid_experts` of engine/ep/protocol/dispatch_layout.h.
    """
    if not 1 <= num_experts <= MAX_EXPERTS:  # The engine checks this too, but it sizes a tensor first.
        raise ValueError(f"num_experts must be from 1 to {MAX_EXPERTS}, not {num_experts}")
    ids, device = topk_idx.long().contiguous(), topk_idx.device
    tokens, top_k = ids.shape
    per_rank = torch.empty(num_ranks, dtype=torch.int32, device=device)
    per_expert = torch.empty(num_experts, dtype=torch.int32, device=device)
    with torch.inference_mode(False):  # Only a normal tensor has a version, by which the caller sees an edit.
        in_rank = torch.empty(tokens, num_ranks, dtype=torch.bool, device=device)
    valid_ids = torch.empty_like(ids)
    outputs = in_rank.data_ptr(), per_rank.data_ptr(), per_expert.data_ptr(), valid_ids.data_ptr()
    stream = current_stream(device.index) if ids.is_cuda else 0
    _native.compute_dispatch_layout(
        ids.data_ptr(), tokens, top_k, num_experts, num_ranks, *outputs, ids.get_device(), stream
    )
    return in_rank, per_rank, per_expert, valid_ids
