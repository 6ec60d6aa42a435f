"""How a caller says which part of a whole tensor a rank holds."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the part of a whole tensor of `shape` that starts at the index `offset`.

    By default the shard is the whole tensor. `tensor` may lack leading axes of length 1, as one expert of a
    stack does.
    """

    tensor: Any
    shape: Sequence[int] | None = None
    offset: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Fp8Shard(Shard):
    """A sink's shard in FP8, with one of `scales` for each `block` of its last two axes.

    The values arrive as `source_dtype`, which is bfloat16 by default, and the sink quantizes them.
    """

    _: KW_ONLY
    scales: Any
    block: tuple[int, int] = (128, 128)
    source_dtype: Any = None
