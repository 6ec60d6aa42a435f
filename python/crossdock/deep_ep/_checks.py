"""Checks on arguments. They come before anything is sent, so the buffer stays usable."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from crossdock.ep._checks import require

FLOATS = torch.bfloat16, torch.float16, torch.float32
IDS = torch.int64, torch.int32
Tokens = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias = torch.Tensor | Sequence[torch.Tensor | None] | None


def split_tokens(x: Tokens) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The rows, and their scales if they have any."""
    if not isinstance(x, tuple | list):
        return require("x", x, (None, None), FLOATS), None
    if len(x) != 2:
        raise ValueError(f"x must be a tensor, or a pair of rows and their scales, not {len(x)} items")
    rows = require("x[0]", x[0], (None, None), (torch.float8_e4m3fn, torch.uint8))
    scales = x[1]
    if isinstance(scales, torch.Tensor) and scales.ndim == 1:
        scales = require("x[1]", scales, (None,), None)[:, None]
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
