"""Tokens that the caller has quantized: a pair of rows and their scales, which both travel as they are."""

from collections.abc import Sequence

import torch

from crossdock._runtime.tensors import require_tensor

Tokens = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

# The engine moves these as bytes. Older versions of torch lack some.
BYTE_DTYPES = tuple(
    getattr(torch, name)
    for name in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2", "uint8", "int8")
    if hasattr(torch, name)
)


def split_quantized(
    x: Sequence[torch.Tensor], device: torch.device | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Checks the pair, and returns the rows and their scales. Scales with one axis gain a second."""
    if len(x) != 2:
        raise ValueError(f"x must be a tensor, or a pair of rows and their scales, not {len(x)} items")
    rows, scales = require_tensor("x[0]", x[0], (None, None), BYTE_DTYPES, device), x[1]
    if isinstance(scales, torch.Tensor) and scales.ndim == 1:
        scales = require_tensor("x[1]", scales, (None,), None)[:, None]
    return rows, require_tensor("x[1]", scales, (len(rows), None), (torch.float32, torch.int32), rows.device)
