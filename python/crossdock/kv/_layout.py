"""Layouts: which layers and heads of a model one rank holds, and where each value lies in its memory."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from crossdock._runtime.messages import Count, Name
from crossdock.kv._errors import Mismatch

MAX_LAYERS = 1 << 12
MAX_PLANES = 16
MAX_RANKS = 1 << 12
MAX_SLOT_AXES = 64


def heads_of(kv_heads: int, tp_rank: int, tp_size: int) -> range:
    """The KV heads that a tensor-parallel rank holds.

    Heads are divided among ranks in order. If ranks outnumber heads, adjacent ranks hold the same head.
    """
    if not 0 <= tp_rank < tp_size <= MAX_RANKS:
        raise ValueError(
            f"tp_rank must be from 0 to below tp_size, and that at most {MAX_RANKS}, "
            f"but they are {tp_rank} and {tp_size}"
        )
    if kv_heads < 1:
        raise ValueError(f"kv_heads must be positive, not {kv_heads}")
    first = tp_rank * kv_heads // tp_size
    return range(first, max(first + 1, (tp_rank + 1) * kv_heads // tp_size))


class Plane(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of a layer, or its values, or its latent. Strides are in bytes. It is part of a manifest."""

    dtype: Name
    itemsize: Count
    head_size: Count
    block_stride: Count
    token_stride: Count
    head_stride: Count
    dim_stride: Count
    # The shape of a State's slot, without its axes of size 1. It is empty for a Cache.
    slot_shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_SLOT_AXES)] = ()


@dataclass(frozen=True)
class Layout:
    """One rank's share of one part. A State is laid out as a cache with one token in a block."""

    model: str
    opaque: bool  # True for a State.
    total_layers: int
    layers: range
    kv_heads: int
    tp_rank: int
    tp_size: int
    block_tokens: int
    planes: tuple[Plane, ...]
    plane_stride: int  # The bytes from one plane to the next, or 0 if each plane is a tensor of its own.

    def __post_init__(self) -> None:
        heads_of(self.kv_heads, self.tp_rank, self.tp_size)
        if not 0 <= self.layers.start < self.layers.stop <= self.total_layers <= MAX_LAYERS:
            raise ValueError(
                f"the layers {self.layers.start} to {self.layers.stop - 1} must be among total_layers, "
                f"which is {self.total_layers} and may be at most {MAX_LAYERS}"
            )
        if not 0 < len(self.planes) <= MAX_PLANES:
            raise ValueError(f"a layer must have from 1 to {MAX_PLANES} tensors, not {len(self.planes)}")

    @property
    def heads(self) -> range:
        return heads_of(self.kv_heads, self.tp_rank, self.tp_size)

    @property
    def replicas(self) -> range:
        """The ranks that hold the same heads as this rank, this rank included."""
        if self.tp_size <= self.kv_heads:
            return range(self.tp_rank, self.tp_rank + 1)
        first, stop = (
            -(-head * self.tp_size // self.kv_heads) for head in (self.heads.start, self.heads.stop)
        )
        return range(first, stop)

    def shared_fields(self) -> dict[str, object]:
        """The fields on which both sides must agree, under the names that errors give them."""
        return {
            "model": self.model,
            "kind": "State" if self.opaque else "Cache",
            "total_layers": self.total_layers,
            "number of tensors in a layer": len(self.planes),
            "dtype": [plane.dtype for plane in self.planes],
            "item size": [plane.itemsize for plane in self.planes],
            "tp_size (or replicated)" if self.opaque else "kv_heads": self.kv_heads,
            "slot size" if self.opaque else "head size": [plane.head_size for plane in self.planes],
        }


def require_match(here: Layout, there: Layout, part: str, peer: str) -> None:
    """Raises Mismatch, naming the field, unless values can be handed from one layout to the other."""
    theirs = there.shared_fields()
    for field, ours in here.shared_fields().items():
        if theirs[field] != ours:
            raise Mismatch(
                f"the {field} of part {part!r} is {ours!r} here, and {theirs[field]!r} at {peer!r}"
            )
    for shapes in zip(*([plane.slot_shape for plane in side.planes] for side in (here, there)), strict=True):
        # A flat slot says nothing of its axes, so it matches any shape of its size.
        if shapes[0] != shapes[1] and min(map(len, shapes)) > 1:
            raise Mismatch(
                f"the slot shape of part {part!r} is {list(shapes[0])} here, "
                f"and {list(shapes[1])} at {peer!r}"
            )
