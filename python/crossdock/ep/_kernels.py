"""The kernels of engine/ep/standalone.h, on tensors that the caller has checked."""

import torch

from crossdock import _native
from crossdock._runtime.devices import current_stream

NVFP4_CHANNELS = 16


def _place(tensor: torch.Tensor) -> tuple[int, int]:
    """The last two arguments of each kernel: the device, and its current stream."""
    device = tensor.get_device()
    return device, current_stream(device) if device >= 0 else 0


def map_to_slots(topk_idx: torch.Tensor, table: torch.Tensor, num_experts: int, rank: int) -> torch.Tensor:
    ids = topk_idx.long().contiguous()
    slots = torch.empty_like(ids)
    sizes = ids.numel(), ids.shape[1]
    _native.map_to_slots(
        ids.data_ptr(), *sizes, table.data_ptr(), num_experts, rank, slots.data_ptr(), *_place(ids)
    )
    return slots


def nvfp4_row_bytes(hidden: int) -> int:
    """The size of a packed row of engine/ep/protocol/nvfp4.h. A multiple of 16 is the quickest to copy."""
    nbytes = hidden // 2 + hidden // NVFP4_CHANNELS + 4
    return nbytes + -nbytes % 16


def quantize_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Returns packed rows."""
    is_float = x.dtype is not torch.bfloat16
    x = (x.float() if is_float else x).contiguous()
    packed = x.new_empty(len(x), nvfp4_row_bytes(x.shape[1]), dtype=torch.uint8)
    output = packed.data_ptr(), packed.shape[1]
    _native.quantize_nvfp4(x.data_ptr(), is_float, *x.shape, global_scale.data_ptr(), *output, *_place(x))
    return packed


def unpack_nvfp4(
    packed: torch.Tensor,
    counts: torch.Tensor,
    swizzled: bool,
    values: torch.Tensor,
    scales: torch.Tensor,
    token_scales: torch.Tensor | None,
) -> None:
    """`values` is `[experts, slab rows, hidden / 2]`, and sizes the rest."""
    experts, slab_rows, value_bytes = values.shape
    source = packed.data_ptr(), packed.shape[-1] // 4, counts.data_ptr()
    outputs = values.data_ptr(), scales.data_ptr(), 0 if token_scales is None else token_scales.data_ptr()
    _native.unpack_nvfp4(*source, experts, slab_rows, 2 * value_bytes, swizzled, *outputs, *_place(packed))


def await_results(
    results: torch.Tensor,
    counts: torch.Tensor,
    signals: torch.Tensor,
    threshold: int,
    block_rows: int,
    timeout: float,
    timed_out: torch.Tensor,
) -> None:
    """`results` is `[experts, slab rows, width]`. For a GPU, `timed_out` must be in pinned memory."""
    experts, slab_rows, width = results.shape
    sizes = experts, slab_rows, block_rows
    deadline = min(int(timeout * 1e9), 2**63), timed_out.data_ptr()
    rows = (count * results.itemsize for count in (results.stride(0), results.stride(1), width))
    awaited = signals.data_ptr(), threshold, counts.data_ptr()
    _native.await_results(*awaited, *sizes, *deadline, results.data_ptr(), *rows, *_place(results))
