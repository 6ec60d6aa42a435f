"""DeepEP's forms of arguments and results.

The checks run before anything is sent, so a buffer stays usable after one has raised.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from crossdock._runtime.tensors import require_tensor
from crossdock.ep._lowlevel import FLOAT_DTYPES, PairFormat, Tokens, split_quantized

Bias = torch.Tensor | Sequence[torch.Tensor | None] | None


def split_tokens(x: Tokens) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Checks a tensor or a pair of tensors, and returns the rows and their scales, if any."""
    if not isinstance(x, tuple | list):
        return require_tensor("x", x, (None, None), FLOAT_DTYPES), None
    return split_quantized(x)


def with_scales(rows: torch.Tensor, scales: torch.Tensor | None, pair: PairFormat | None) -> Any:
    """The inverse of `sendable` and `split_tokens`."""
    if scales is None:
        return rows
    return (rows, scales) if pair is None else pair.restore(rows, scales)


def round_up(value: Any, unit: int) -> Any:
    """Rounds a number, or each element of a tensor, up to a multiple of `unit`."""
    return value if unit == 1 else (value + unit - 1) // unit * unit


def bias_list(bias: Bias) -> list[Any]:
    return [one for one in (bias if isinstance(bias, tuple | list) else [bias]) if one is not None]


def checked_biases(bias: Bias, like: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    given = bias_list(bias)
    if len(given) > 2:
        raise ValueError(f"bias must be a tensor or a pair, not {len(given)} tensors")
    return [
        require_tensor("bias", one, (tokens, like.shape[1]), [like.dtype], like.device).contiguous()
        for one in given
    ]


def refuse_unimplemented(**switches: Any) -> None:
    """Raises NotImplementedError if any of these options is switched on."""
    for name, value in switches.items():
        if value is not None and (isinstance(value, torch.Tensor) or value):
            raise NotImplementedError(f"crossdock.deep_ep doesn't implement {name}")


def check_fork_options(
    call: str, given: Mapping[str, Any], switches: Collection[str], tunings: Collection[str] = ()
) -> None:
    """Checks the options that only DeepEP's forks have. `switches` must be off; `tunings` are ignored."""
    for name, value in given.items():
        if name in switches:
            refuse_unimplemented(**{name: value})
        elif name not in tunings:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")
