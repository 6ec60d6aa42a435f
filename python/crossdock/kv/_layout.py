"""Layouts: which layers, heads and tokens one rank holds, and where each value lies in its memory."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec

from crossdock._runtime.messages import Count, Name, Positive
from crossdock.kv._errors import Mismatch

MAX_LAYERS = 1 << 12
MAX_PLANES = 16
MAX_INTERLEAVE = 1 << 30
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


def replicas_of(kv_heads: int, tp_rank: int, tp_size: int) -> range:
    """The ranks that hold the same heads as `tp_rank`, that rank included."""
    if tp_size <= kv_heads:
        return range(tp_rank, tp_rank + 1)
    head = heads_of(kv_heads, tp_rank, tp_size).start
    return range(-(-head * tp_size // kv_heads), -(-(head + 1) * tp_size // kv_heads))


def intersect(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class TokenShare(NamedTuple):
    """The tokens of a context-parallel rank: `size` ranks take runs of `interleave` tokens in turn.

    A rank packs its tokens into its blocks without gaps. A token's place among them is its *position*.
    """

    rank: int = 0
    size: int = 1
    interleave: int = 1

    def holds(self, tokens: Any) -> Any:
        return tokens // self.interleave % self.size == self.rank

    def position(self, token: int) -> int:
        """How many of the tokens before `token` this rank holds."""
        rounds, rest = divmod(token, self.interleave * self.size)
        return rounds * self.interleave + min(max(rest - self.rank * self.interleave, 0), self.interleave)

    def positions(self, tokens: range) -> range:
        return range(self.position(tokens.start), self.position(tokens.stop))

    def overlaps(self, other: "TokenShare") -> bool:
        """Whether some token of a long enough request is in both shares."""
        # The distances between a run of one share and a run of the other are all equal modulo `step`.
        step = math.gcd(self.interleave * self.size, other.interleave * other.size)
        distance = (other.rank * other.interleave - self.rank * self.interleave) % step
        return distance < self.interleave or step - distance < other.interleave


class Plane(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A layer's keys, its values, its latent, or a piece of its state. Strides are in bytes."""

    dtype: Name
    itemsize: Positive
    kv_heads: Positive  # Of the whole model.
    head_size: Positive
    block_stride: Count
    token_stride: Count
    head_stride: Count
    dim_stride: Count
    # A piece of a split State has one more axis, which stands for the slot's other axes.
    rows: Positive = 1
    row_stride: Count = 0
    # The shape of a State's slot, without its axes of size 1 and its split axis. It is empty for a Cache.
    slot_shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_SLOT_AXES)] = ()

    @property
    def head_bytes(self) -> int:
        return self.rows * self.head_size * self.itemsize


class LayerShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The planes of a layer. A layer that has no cache has none."""

    planes: tuple[Plane, ...]
    # The bytes from one plane to the next, if one tensor with a 'kv' axis is the whole layer. Otherwise 0.
    plane_stride: Count = 0

    def __post_init__(self) -> None:
        if len(self.planes) > MAX_PLANES:
            raise ValueError(f"a layer may have {MAX_PLANES} tensors or pieces, not {len(self.planes)}")


@dataclass(frozen=True)
class Layout:
    """One rank's share of one part. A State is laid out as a cache with one token in a block."""

    model: str
    opaque: bool  # True for a State.
    total_layers: int
    first_layer: int
    tp_rank: int
    tp_size: int
    tokens: TokenShare
    block_tokens: int
    shapes: tuple[LayerShape, ...]
    shape_indices: tuple[int, ...]  # For each layer that the rank holds, an index into `shapes`.

    def __post_init__(self) -> None:
        heads_of(1, self.tp_rank, self.tp_size)
        rank, size, interleave = self.tokens
        if not 0 <= rank < size <= MAX_RANKS // self.tp_size:
            raise ValueError(
                f"cp_rank must be from 0 to below cp_size, and that times tp_size at most {MAX_RANKS}, "
                f"but they are {rank} and {size}"
            )
        if not 0 < interleave <= MAX_INTERLEAVE:
            raise ValueError(f"cp_interleave must be from 1 to {MAX_INTERLEAVE:,}, not {interleave}")
        if not 0 <= self.layers.start < self.layers.stop <= self.total_layers <= MAX_LAYERS:
            raise ValueError(
                f"the layers {self.layers.start} to {self.layers.stop - 1} must be among total_layers, "
                f"which is {self.total_layers} and may be at most {MAX_LAYERS}"
            )
        if max(self.shape_indices) >= len(self.shapes):
            raise ValueError("the manifest is malformed: a layer has a shape that is not listed")

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + len(self.shape_indices))

    @property
    def rank(self) -> tuple[int, int]:
        """This rank's place among those that hold its layers."""
        return self.tp_rank, self.tokens.rank

    @property
    def grid(self) -> tuple[int, int, int]:
        """How the instance divides these layers among ranks."""
        return self.tp_size, self.tokens.size, self.tokens.interleave

    def shape(self, layer: int) -> LayerShape:
        return self.shapes[self.shape_indices[layer - self.first_layer]]

    def heads(self, plane: Plane) -> range:
        return heads_of(plane.kv_heads, self.tp_rank, self.tp_size)


def group_layers(one: Layout, other: Layout) -> list[list[int]]:
    """The layers that both hold, in groups within which each side has one shape."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for layer in intersect(one.layers, other.layers):
        shapes = one.shape_indices[layer - one.first_layer], other.shape_indices[layer - other.first_layer]
        groups.setdefault(shapes, []).append(layer)
    return list(groups.values())


def require_match(here: Layout, there: Layout, part: str, peer: str) -> None:
    """Raises Mismatch, naming the field, unless values can be handed from one layout to the other."""

    def require(field: str, ours: object, theirs: object, where: str = "") -> None:
        if ours != theirs:
            raise Mismatch(
                f"the {field} of part {part!r} is {ours!r} here, and {theirs!r} at {peer!r}{where}"
            )

    require("model", here.model, there.model)
    require("kind", *("State" if side.opaque else "Cache" for side in (here, there)))
    require("total_layers", here.total_layers, there.total_layers)
    fields = {
        "dtype": "dtype",
        "itemsize": "item size",
        "kv_heads": "tp_size (or replicated, or split)" if here.opaque else "kv_heads",
        "head_size": "slot size" if here.opaque else "head size",
        "rows": "size of the axes that are not split",
    }
    for layer, *_ in group_layers(here, there):
        ours, theirs, where = here.shape(layer).planes, there.shape(layer).planes, f", in layer {layer}"
        require("number of tensors in a layer", len(ours), len(theirs), where)
        for name, field in fields.items():
            require(field, [getattr(p, name) for p in ours], [getattr(p, name) for p in theirs], where)
        for one, other in zip(ours, theirs, strict=True):
            # A flat slot says nothing of its axes, so it matches any shape of its size.
            if min(len(one.slot_shape), len(other.slot_shape)) > 1:
                require("slot shape", list(one.slot_shape), list(other.slot_shape), where)
