"""Which part of a model's cache one rank holds, and where each value lies. It knows nothing of tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from crossdock.kv._errors import Mismatch

MAX_LAYERS = 1 << 12
MAX_PLANES = 16
MAX_RANKS = 1 << 12
MAX_SLOT_AXES = 64


def heads_of(kv_heads: int, tp_rank: int, tp_size: int) -> range:
    """The heads that a rank holds. They go in order; if ranks outnumber them, neighbours hold the same."""
    if not 0 <= tp_rank < tp_size <= MAX_RANKS:
        raise ValueError(
            f"tp_rank must be from 0 to below tp_size, and that at most {MAX_RANKS}, "
            f"but they are {tp_rank} and {tp_size}"
        )
    if kv_heads < 1:
        raise ValueError(f"kv_heads must be positive, not {kv_heads}")
    first = tp_rank * kv_heads // tp_size
    return range(first, max(first + 1, (tp_rank + 1) * kv_heads // tp_size))


class Plane(NamedTuple):
    """A layer's keys, its values, or its latent. Strides are in bytes."""

    dtype: str
    itemsize: int
    head_size: int
    block_stride: int
    token_stride: int
    head_stride: int
    dim_stride: int
    slot_shape: tuple[int, ...] = ()  # of a State, without its axes of one entry


@dataclass(frozen=True)
class Layout:
    model: str
    opaque: bool
    total_layers: int
    layers: range
    kv_heads: int
    tp_rank: int
    tp_size: int
    block_tokens: int
    planes: tuple[Plane, ...]
    plane_stride: int  # 0 if each plane is a tensor of its own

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
        """The ranks that hold the same heads as this one."""
        if self.tp_size <= self.kv_heads:
            return range(self.tp_rank, self.tp_rank + 1)
        first, stop = (
            -(-head * self.tp_size // self.kv_heads) for head in (self.heads.start, self.heads.stop)
        )
        return range(first, stop)

    def identity(self) -> dict[str, object]:
        """What both sides must agree on, by the names that users know."""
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
    theirs = there.identity()
    for field, ours in here.identity().items():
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
