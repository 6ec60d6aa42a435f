"""How users describe their memory, and a request's place in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crossdock._runtime.arguments import as_index, as_int64, check_name
from crossdock.kv._arrays import Array, describe
from crossdock.kv._layout import Layout, Plane
from crossdock.kv._plan import Table

_AXES = "kv", "block", "token", "head", "dim"


@dataclass(frozen=True)
class Blocks:
    """A request's place in one part.

    `ids` is its block table, from its first token on. The tokens from `start` up to `tokens` are handed over;
    by default, all that the blocks hold. The ids of other blocks are ignored.
    """

    ids: ArrayLike
    tokens: int | None = None
    start: int = 0


class Cache:
    """One rank's paged cache: a tensor for each layer, or a tuple of them, such as keys and values.

    `axes` names the axes of each tensor in order: `block`, and any of `kv`, `token`, `head` and `dim`.
    """

    _opaque = False

    def __init__(
        self,
        layers: Sequence[Any],
        axes: str,
        *,
        model: str,
        kv_heads: int | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        check_name("model", model)
        self._arrays = _describe_layers(layers)
        sizes, planes, plane_stride = _read_axes(self._arrays[0], axes, self._opaque)
        tp_rank, tp_size = as_index(tp_rank, "tp_rank"), as_index(tp_size, "tp_size")
        first_layer = as_index(first_layer, "first_layer")
        if kv_heads is None and tp_size > 1 and "head" in axes.split():
            raise ValueError("with tp_size above 1, give kv_heads: how many KV heads the whole model has")
        stop = first_layer + len(self._arrays)
        self._blocks = sizes["block"]
        self._device = self._arrays[0][0].device
        self._layout = Layout(
            model=model,
            opaque=self._opaque,
            total_layers=stop if total_layers is None else as_index(total_layers, "total_layers"),
            layers=range(first_layer, stop),
            kv_heads=sizes["head"] if kv_heads is None else as_index(kv_heads, "kv_heads"),
            tp_rank=tp_rank,
            tp_size=tp_size,
            block_tokens=sizes["token"],
            planes=planes,
            plane_stride=plane_stride,
        )
        if len(self.heads) != sizes["head"]:
            raise ValueError(
                f"rank {tp_rank} of {tp_size} holds {len(self.heads)} of {self._layout.kv_heads} kv_heads, "
                f"but its tensors have {sizes['head']}"
            )

    @property
    def heads(self) -> range:
        """The model's KV heads that this rank is taken to hold."""
        return self._layout.heads

    @property
    def layers(self) -> range:
        """The model's layers that this rank holds."""
        return self._layout.layers


class State(Cache):
    """Opaque state for each request: tensors whose first axis is the slot. Slots move whole.

    Each rank's goes to the same rank of the other side, unless all ranks hold the same: `replicated`.
    """

    _opaque = True

    def __init__(
        self,
        layers: Sequence[Any],
        *,
        model: str,
        replicated: bool = False,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        super().__init__(
            layers,
            "block dim",
            model=model,
            kv_heads=1 if replicated else tp_size,
            tp_rank=tp_rank,
            tp_size=tp_size,
            first_layer=first_layer,
            total_layers=total_layers,
        )


def _describe_layers(layers: Sequence[Any]) -> list[list[Array]]:
    arrays = [
        [
            describe(tensor, f"layer {index}")
            for tensor in (layer if isinstance(layer, list | tuple) else [layer])
        ]
        for index, layer in enumerate(layers)
    ]
    if not arrays or not arrays[0]:
        raise ValueError("a cache needs at least one layer, with at least one tensor")
    for index, layer in enumerate(arrays):
        for field in ("dtype", "shape", "strides", "device"):
            found, wanted = ([getattr(array, field) for array in some] for some in (layer, arrays[0]))
            if found != wanted or (field == "device" and len(set(found)) > 1):
                raise ValueError(
                    f"layer {index} has the {field} {found}, and layer 0 has {wanted}; "
                    "tensors that differ belong in parts of their own"
                )
    return arrays


def _read_axes(layer: list[Array], axes: str, opaque: bool) -> tuple[dict[str, int], tuple[Plane, ...], int]:
    """Returns the sizes that all planes share, the planes, and the stride between them."""
    if not isinstance(axes, str):
        raise TypeError(f"axes must be text, such as {' '.join(_AXES)!r}, not {type(axes).__name__}")
    names = axes.split()
    if "block" not in names or not set(names) <= set(_AXES) or len(set(names)) < len(names):
        raise ValueError(f"axes must name 'block' and any of {', '.join(_AXES)}, each once, not {axes!r}")
    if "kv" in names and len(layer) > 1:
        raise ValueError("a layer has either a 'kv' axis or several tensors, not both")
    shared: list[dict[str, int]] = []
    planes: list[Plane] = []
    for array in layer:
        shape, steps = _flatten_slot(array) if opaque else (array.shape, array.strides)
        if len(shape) != len(names):
            raise ValueError(
                f"axes names {len(names)} axes, {axes!r}, but a tensor has the shape {list(shape)}"
            )
        size = dict.fromkeys(_AXES, 1) | dict(zip(names, shape, strict=True))
        # The stride of an axis with one entry means nothing, and may be anything.
        stride = {name: steps[names.index(name)] if size[name] > 1 else 0 for name in _AXES}
        if size["kv"] > 2:
            raise ValueError(
                f"the 'kv' axis has {size['kv']} entries, not 2: do the axes {axes!r} fit {list(shape)}?"
            )
        plane = Plane(
            array.dtype,
            array.itemsize,
            head_size=size["dim"],
            block_stride=stride["block"],
            token_stride=stride["token"],
            head_stride=stride["head"],
            dim_stride=stride["dim"],
            slot_shape=tuple(count for count in array.shape[1:] if count > 1) if opaque else (),
        )
        planes += size["kv"] * [plane]
        shared.append({name: size[name] for name in ("block", "token", "head")})
    if any(sizes != shared[0] for sizes in shared):
        raise ValueError(f"the tensors of a layer may differ only in 'dim', but they have {shared}")
    return shared[0], tuple(planes), stride["kv"]


def _flatten_slot(array: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    inner = array.shape[1:]
    dense = all(
        count == 1 or stride == math.prod(inner[axis + 1 :]) * array.itemsize
        for axis, (count, stride) in enumerate(zip(inner, array.strides[1:], strict=True))
    )
    if not array.shape or not dense:
        raise ValueError("a state's first axis must be its slots, and each slot contiguous")
    return (array.shape[0], math.prod(inner)), (array.strides[0], array.itemsize)


def place(cache: Cache, blocks: Blocks, part: str) -> tuple[Table, range]:
    """Checks a request's blocks. Returns a copy of its table, and its tokens."""
    if not isinstance(blocks, Blocks):
        raise TypeError(f"the blocks of part {part!r} must be a kv.Blocks, not {type(blocks).__name__}")
    table, size = as_int64(blocks.ids, f"ids of part {part!r}").copy(), cache._layout.block_tokens
    stop = len(table) * size if blocks.tokens is None else as_index(blocks.tokens, "tokens")
    tokens = range(as_index(blocks.start, "start"), stop)
    if not 0 <= tokens.start <= stop <= len(table) * size:
        raise ValueError(
            f"part {part!r} has {len(table)} blocks of {size} tokens, "
            f"which don't hold the tokens from {tokens.start} up to {stop}"
        )
    first = tokens.start // size
    used = table[first : -(-stop // size) if tokens else first]
    if (outside := np.flatnonzero((used < 0) | (used >= cache._blocks))).size:
        raise ValueError(
            f"block {first + outside[0]} of part {part!r} has the id {used[outside[0]]}, "
            f"but the cache has {cache._blocks:,} blocks"
        )
    ordered = np.sort(used)
    if (twice := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise ValueError(f"part {part!r} names the block {twice[0]} twice")
    return table, tokens
