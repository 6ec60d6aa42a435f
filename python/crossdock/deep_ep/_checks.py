"""Checks on arguments. They come before anything is sent, so the buffer stays usable."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from crossdock.ep._rank import name_of

FLOATS = torch.bfloat16, torch.float16, torch.float32
IDS = torch.int64, torch.int32
Tokens = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias = torch.Tensor | Sequence[torch.Tensor | None] | None


def require(
    name: str,
    tensor: Any,
    shape: Sequence[int | None],
    dtypes: Collection[torch.dtype] | None,
    device: torch.device | None = None,
    written: bool = False,
) -> torch.Tensor:
    """`None` in the shape is any size."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} must be of dtype {' or '.join(map(name_of, dtypes))}, not {name_of(tensor.dtype)}"
        )
    if tensor.ndim != len(shape) or any(
        size not in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")
    if (
        tensor.layout != torch.strided
        or not (tensor.is_cuda or tensor.is_cpu)
        or device not in (None, tensor.device)
    ):
        raise ValueError(
            f"{name} must be dense and on {device or 'the CPU or a GPU'}, not on {tensor.device}"
        )
    if written and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return tensor


def split_tokens(x: Tokens) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The rows, and their scales if they have any."""
    if not isinstance(x, tuple | list):
        return require("x", x, (None, None), FLOATS), None
    if len(x) != 2:
        raise ValueError(f"x must be a tensor, or a pair of rows and their scales, not {len(x)} items")
    rows = require("x[0]", x[0], (None, None), (torch.float8_e4m3fn, torch.uint8))
    scales = x[1][:, None] if isinstance(x[1], torch.Tensor) and x[1].ndim == 1 else x[1]
    return rows, require("x[1]", scales, (len(rows), None), (torch.float32, torch.int32), rows.device)


def biases_of(bias: Bias, like: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    given = [one for one in (bias if isinstance(bias, tuple | list) else [bias]) if one is not None]
    if len(given) > 2:
        raise ValueError(f"bias must be a tensor or a pair, not {len(given)} tensors")
    return [
        require("bias", one, (tokens, like.shape[1]), [like.dtype], like.device).contiguous() for one in given
    ]


def refuse(**switches: Any) -> None:
    for name, value in switches.items():
        if value is not None and (isinstance(value, torch.Tensor) or value):
            raise NotImplementedError(f"crossdock.deep_ep doesn't implement {name}")


def refuse_forks(
    call: str, given: Mapping[str, Any], switches: Collection[str], tunings: Collection[str] = ()
) -> None:
    """For the arguments that only forks of DeepEP have."""
    for name, value in given.items():
        if name in switches:
            refuse(**{name: value})
        elif name not in tunings:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")
