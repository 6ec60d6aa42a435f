"""Quantizes a shard to FP8, with one scale for each block."""

import itertools
import sys
from typing import Any

from crossdock._runtime.arguments import as_index
from crossdock._runtime.tensors import check_strides, describe, dtype_name, is_torch_tensor, require_tensor
from crossdock.weights._arrays import Array
from crossdock.weights._shards import Fp8Shard

_FORMATS = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
# This many elements are widened to float32 at a time.
_STEP_ELEMENTS = 1 << 22


def checked_source_dtype(shard: Fp8Shard, what: str) -> Any:
    """Checks the shard's format, block and scales. Returns the dtype in which its values arrive."""
    tensor = shard.tensor
    if not is_torch_tensor(tensor) or dtype_name(tensor.dtype) not in _FORMATS or tensor.ndim < 2:
        raise ValueError(f"{what} must be a torch tensor of FP8 values, with at least two axes")
    block = [as_index(size, f"the block of {what}") for size in shard.block]
    if len(block) != 2 or min(block) < 1:
        raise ValueError(f"the block of {what} must be two positive sizes, not {block}")
    torch: Any = sys.modules["torch"]
    counts = (-(-size // edge) for size, edge in zip(tensor.shape[-2:], block, strict=True))
    scales = f"the scales of {what}"
    require_tensor(scales, shard.scales, [*tensor.shape[:-2], *counts], [torch.float32], tensor.device)
    if tensor.numel():
        check_strides(describe(shard.scales, scales), scales)
    dtype = torch.bfloat16 if shard.source_dtype is None else shard.source_dtype
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"the source_dtype of {what} must be bfloat16, float16 or float32, not {dtype}")
    return dtype


def quantize(values: Array, shard: Fp8Shard) -> None:
    """Fills the shard and its scales, so that an element times its block's scale is close to its value."""
    torch: Any = sys.modules["torch"]
    target, scales, (rows, columns) = shard.tensor.detach(), shard.scales.detach(), shard.block
    values = values.reshape(target.shape)
    largest, least_scale = torch.finfo(target.dtype).max, torch.finfo(torch.float32).tiny
    height, width = target.shape[-2:]
    # A block that is larger than the shard must not be padded to its full size.
    rows, columns = min(rows, height), min(columns, width)
    step = max(1, _STEP_ELEMENTS // (rows * width)) * rows
    for *matrix, top in itertools.product(*map(range, target.shape[:-2]), range(0, height, step)):
        band = (*matrix, slice(top, top + step))
        part = values[band].to(target.device).float()
        padded = torch.nn.functional.pad(part, (0, -width % columns, 0, -len(part) % rows))
        blocks = padded.reshape(len(padded) // rows, rows, -1, columns)
        scale = (blocks.abs().amax(dim=(1, 3), keepdim=True) / largest).clamp(min=least_scale)
        target[band] = (blocks / scale).clamp(-largest, largest).view(padded.shape)[: len(part), :width]
        scales[(*matrix, slice(top // rows, (top + step) // rows))] = scale[:, 0, :, 0]
