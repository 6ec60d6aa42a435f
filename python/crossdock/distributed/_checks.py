"""Checks the tensors and other arguments of a call. A function that raises has changed nothing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crossdock._runtime.tensors import check_copyable, dtype_name, is_expanded


def checked(
    call: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Checks a call's tensors, and returns aliases of them.

    Autograd does not watch the aliases, and an assignment to `.data` can't redirect them.
    """
    tensors = [*inputs, *outputs]
    first = tensors[0]
    for tensor in tensors:
        _check(call, tensor)
        if tensor is not first and (tensor.dtype != first.dtype or tensor.device != first.device):
            raise ValueError(
                f"{call} needs one dtype and device, and has {dtype_name(first.dtype)} on {first.device} "
                f"and {dtype_name(tensor.dtype)} on {tensor.device}"
            )
    for tensor in outputs:
        if is_expanded(tensor):
            raise ValueError(f"{call} can't write to an expanded tensor, whose elements share memory")
    return [tensor.data for tensor in inputs], [tensor.data for tensor in outputs]


def _check(call: str, tensor: Tensor) -> None:
    try:
        check_copyable(tensor, f"a tensor of {call}")
    except ValueError as error:
        # Other backends accept these tensors, so the argument is valid and the feature is missing.
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError(
                f"crossdock has no {call} of sparse, quantized or nested tensors"
            ) from error
        if tensor.is_meta:
            return
        if not (tensor.is_cpu or tensor.is_cuda):
            raise NotImplementedError(f"crossdock has no {call} of tensors on {tensor.device}") from error
        raise


def require_length(what: str, tensor: Tensor, length: int) -> None:
    if tensor.numel() != length:
        raise ValueError(f"{what} must have {length:,} elements, not {tensor.numel():,}")


def split_lengths(what: str, tensor: Tensor, splits: Sequence[int] | None, size: int) -> list[int]:
    if tensor.ndim == 0:
        raise ValueError(f"the {what} of all_to_all_single needs an axis to split")
    rows = tensor.shape[0]
    if splits is None or len(splits) == 0:
        if rows % size:
            raise ValueError(f"the {what}'s {rows:,} rows don't split evenly among {size} ranks")
        splits = [rows // size] * size
    elif len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(f"the {what}'s splits must be {size} counts that add up to {rows:,}, not {splits}")
    return [int(split) * math.prod(tensor.shape[1:]) for split in splits]


def require_own_block(call: str, sent: int, expected: int) -> None:
    if sent != expected:
        raise ValueError(f"in {call}, this rank sends itself {sent:,} elements and expects {expected:,}")


def checked_tag(tag: int) -> int:
    if not isinstance(tag, int) or not -(2**63) <= tag < 2**63:
        raise ValueError(f"a tag must be a whole number of at most 63 bits, not {tag!r}")
    return int(tag)  # A bool would be encoded as another type.
