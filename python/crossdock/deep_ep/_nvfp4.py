"""NVFP4 in low-latency mode, as DeepEP's forks have it.

A token's values and scales travel as one row of bytes, so the buffer needs no more room than for a combine.
"""

from dataclasses import dataclass
from typing import Any

import torch

from crossdock._runtime.tensors import require_tensor
from crossdock.ep._lowlevel import NVFP4_CHANNELS, bytes_of, nvfp4_row_bytes, quantize_nvfp4, unpack_nvfp4

_SCALE_DTYPES = torch.uint8, torch.float8_e4m3fn
_VALUE_DTYPES = torch.uint8, getattr(torch, "float4_e2m1fn_x2", torch.uint8)
_TILE_ROWS, _TILE_SCALES = 128, 4


@dataclass
class Nvfp4Rows:
    """The packed rows of one dispatch, and the form in which they are to arrive."""

    packed: torch.Tensor
    hidden: int
    swizzled: bool
    dtypes: tuple[torch.dtype, torch.dtype]  # Of the values, and of the scales.
    has_token_scales: bool = False
    is_cast: bool = False  # `low_latency_dispatch` made the rows, and returns another form.

    @staticmethod
    def cast(x: torch.Tensor, global_scale: Any) -> "Nvfp4Rows":
        hidden = _checked_hidden(x.shape[1])
        if global_scale is None:
            raise ValueError("use_nvfp4 needs x_global_scale")
        shape = getattr(global_scale, "shape", ())
        if require_tensor("x_global_scale", global_scale, shape, [torch.float32], x.device).numel() == 0:
            raise ValueError("x_global_scale is empty")
        dtypes = torch.uint8, torch.float8_e4m3fn
        return Nvfp4Rows(quantize_nvfp4(x, global_scale), hidden, True, dtypes, is_cast=True)

    @staticmethod
    def pack(x: Any, scales: Any, token_scales: Any, swizzled: bool) -> "Nvfp4Rows":
        tokens, value_bytes = require_tensor("x", x, (None, None), _VALUE_DTYPES).shape
        hidden = _checked_hidden(2 * value_bytes)
        require_tensor("x_scales", scales, (tokens, hidden // NVFP4_CHANNELS), _SCALE_DTYPES, x.device)
        parts = [x, scales]
        if token_scales is not None:
            parts.append(
                require_tensor("per_token_scale", token_scales, (tokens,), [torch.float32], x.device)[:, None]
            )
        parts = [bytes_of(part) for part in parts]
        padding = nvfp4_row_bytes(hidden) - sum(part.shape[1] for part in parts)
        packed = torch.cat([*parts, parts[0].new_empty(tokens, padding)], 1)
        return Nvfp4Rows(packed, hidden, bool(swizzled), (x.dtype, scales.dtype), token_scales is not None)

    def allocate(self, experts: int, slab: int) -> tuple[torch.Tensor | None, ...]:
        """Returns the outputs as the caller gets them. `unpack` fills them."""
        empty, count = self.packed.new_empty, self.hidden // NVFP4_CHANNELS
        values = empty(experts, slab, self.hidden // 2, dtype=self.dtypes[0])
        tiles = -(-slab // _TILE_ROWS), count // _TILE_SCALES, 32, _TILE_ROWS // 32, _TILE_SCALES
        scales = empty(experts, *(tiles if self.swizzled else (slab, count)), dtype=self.dtypes[1])
        token_scales = empty(experts, slab, dtype=torch.float32) if self.has_token_scales else None
        self.outputs = values, scales, token_scales
        shown = scales.permute(3, 4, 1, 5, 2, 0) if self.swizzled else scales
        return (values.permute(1, 2, 0), shown) if self.is_cast else (values, shown, token_scales)

    def unpack(self, arrived: torch.Tensor, counts: torch.Tensor) -> None:
        unpack_nvfp4(arrived, counts, self.swizzled, *self.outputs)


def _checked_hidden(hidden: int) -> int:
    unit = NVFP4_CHANNELS * _TILE_SCALES
    if hidden == 0 or hidden % unit:
        raise ValueError(f"NVFP4 needs a hidden size that is a multiple of {unit}, not {hidden}")
    return hidden
