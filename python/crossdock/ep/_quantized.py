"""Tokens that the caller has quantized: a pair of rows and their scales, which both travel as they are."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from crossdock._native import SCALE_CHANNELS
from crossdock._runtime.tensors import dtype_name, require_tensor

Tokens = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

# The engine moves these as bytes. Older versions of torch lack some.
BYTE_DTYPES = tuple(
    getattr(torch, name)
    for name in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2", "uint8", "int8")
    if hasattr(torch, name)
)
_WORD_DTYPES = torch.float32, torch.int32


def split_quantized(
    x: Sequence[torch.Tensor], device: torch.device | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Checks the pair, and returns the rows and their scales. Scales with one axis gain a second."""
    if len(x) != 2:
        raise ValueError(f"x must be a tensor, or a pair of rows and their scales, not {len(x)} items")
    rows, scales = require_tensor("x[0]", x[0], (None, None), None, device), x[1]
    if isinstance(scales, torch.Tensor) and scales.ndim == 1:
        scales = require_tensor("x[1]", scales, (None,), None)[:, None]
    if require_tensor("x[1]", scales, (len(rows), None), None, rows.device).itemsize > 4:
        raise TypeError(f"x[1] must be of a dtype of at most four bytes, not {dtype_name(scales.dtype)}")
    return rows, scales


def sendable(
    rows: torch.Tensor, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, "PairFormat | None"]:
    """Returns the tokens as the engine takes them, and the pair's format if that has changed it."""
    if scales is None or (rows.dtype in BYTE_DTYPES and scales.dtype in _WORD_DTYPES):
        return rows, scales, None
    return *_as_bytes_and_words(rows, scales), PairFormat.of(rows, scales)


def _as_bytes_and_words(rows: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows as bytes, and the scales as whole 32-bit words."""
    scales = bytes_of(scales)
    if scales.shape[1] % 4 or scales.storage_offset() % 4 or scales.stride(0) % 4:
        padded = scales.new_zeros(len(scales), scales.shape[1] + -scales.shape[1] % 4)
        padded[:, : scales.shape[1]] = scales
        scales = padded
    return bytes_of(rows), scales.view(torch.int32)


def bytes_of(matrix: torch.Tensor) -> torch.Tensor:
    matrix = matrix.detach()
    if matrix.stride(-1) != 1:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    return matrix.view(torch.uint8)


class PairFormat(NamedTuple):
    """What it takes to give a pair its dtypes and widths back, once it has arrived."""

    rows_dtype: torch.dtype
    width: int
    scales_dtype: torch.dtype
    scale_count: int

    @staticmethod
    def of(rows: torch.Tensor, scales: torch.Tensor) -> "PairFormat":
        return PairFormat(rows.dtype, rows.shape[1], scales.dtype, scales.shape[1])

    def restore(self, rows: torch.Tensor, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The inverse of `sendable`. It returns views."""
        return rows.view(self.rows_dtype), words.view(self.scales_dtype)[..., : self.scale_count]

    def split(self, joined: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies the pair out of rows of bytes in which the scales follow the values."""
        rows = joined.new_empty(len(joined), self.width, dtype=self.rows_dtype)
        scales = joined.new_empty(len(joined), self.scale_count, dtype=self.scales_dtype)
        row_bytes = self.width * rows.itemsize
        rows.view(torch.uint8).copy_(joined[:, :row_bytes])
        scales.view(torch.uint8).copy_(joined[:, row_bytes:])
        return rows, scales


def dequantized(rows: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values of FP8 rows. Each dtype holds FP8 exactly, so only the product, in fp32, is rounded."""
    values = rows.to(dtype)
    groups = rows.shape[1] // SCALE_CHANNELS
    whole, rest = values.tensor_split([groups * SCALE_CHANNELS], 1)
    whole.view(len(rows), groups, SCALE_CHANNELS).mul_(scales[:, :groups, None])
    rest.mul_(scales[:, -1:])
    return values
