"""Finding the planes in one tensor of a cache, from its shape and strides."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from crossdock._runtime.arguments import as_index
from crossdock._runtime.tensors import TensorInfo
from crossdock.kv._layout import Plane, heads_of

_AXES = "kv", "block", "token", "head", "dim"

# The count of an axis, and its stride in bytes.
_Axis = tuple[int, int]


class Planes(NamedTuple):
    planes: list[Plane]
    offsets: list[int]  # The byte of the tensor at which each plane starts.
    blocks: int
    block_tokens: int = 1
    plane_stride: int = 0  # The stride of the 'kv' axis.


def read_paged(info: TensorInfo, axes: str, kv_heads: int | None, tp_rank: int, tp_size: int) -> Planes:
    if not isinstance(axes, str):
        raise TypeError(f"axes must be text, such as {' '.join(_AXES)!r}, not {type(axes).__name__}")
    names = axes.split()
    if "block" not in names or not set(names) <= set(_AXES) or len(set(names)) < len(names):
        raise ValueError(
            f"axes must name 'block' and any others of {' '.join(_AXES)!r}, each once and with spaces "
            f"between them, not {axes!r}"
        )
    if len(info.shape) != len(names):
        raise ValueError(
            f"axes names {len(names)} axes, {axes!r}, but a tensor has the shape {list(info.shape)}"
        )
    found = dict.fromkeys(_AXES, (1, 0)) | dict(zip(names, _axes_of(info), strict=True))
    size, stride = ({name: axis[field] for name, axis in found.items()} for field in (0, 1))
    if size["kv"] > 2:
        raise ValueError(
            f"the 'kv' axis has {size['kv']} entries, not 2: do the axes {axes!r} fit {list(info.shape)}?"
        )
    if not size["dim"]:
        return Planes([], [], size["block"])
    if kv_heads is None and tp_size > 1 and "head" in names:
        raise ValueError("with tp_size above 1, give kv_heads: how many KV heads the whole model has")
    kv_heads = size["head"] if kv_heads is None else as_index(kv_heads, "kv_heads")
    if (held := len(heads_of(kv_heads, tp_rank, tp_size))) != size["head"]:
        raise ValueError(
            f"rank {tp_rank} of {tp_size} holds {held} of {kv_heads} kv_heads, "
            f"but its tensors have {size['head']}"
        )
    strides = stride["block"], stride["token"], stride["head"], stride["dim"]
    plane = Plane(info.dtype, info.itemsize, kv_heads, size["dim"], *strides)
    offsets = [index * stride["kv"] for index in range(size["kv"])]
    return Planes([plane] * size["kv"], offsets, size["block"], size["token"], stride["kv"])


def read_slots(info: TensorInfo, copies: int) -> Planes:
    """A slot that moves whole is one head. The ranks hold `copies` different ones between them."""
    (slots, slot_stride), inner = _slot_axes(info)
    if 0 in info.shape[1:]:
        return Planes([], [], slots)
    size, stride = _merge(inner)
    plane = Plane(
        info.dtype, info.itemsize, copies, size, slot_stride, 0, 0, stride, slot_shape=_shape(inner)
    )
    return Planes([plane], [0], slots)


def read_split(
    info: TensorInfo, axis: int, pieces: Sequence[tuple[int, int]], tp_rank: int, tp_size: int
) -> Planes:
    """Each piece is a plane."""
    (slots, slot_stride), inner = _slot_axes(info)
    axis = as_index(axis, "a split's axis")
    if not 0 < abs(axis) <= len(inner):
        raise ValueError(f"a split's axis must be one of the slot's, not {axis} of {list(info.shape)}")
    index = axis % len(info.shape) - 1
    before, (entries, stride), after = inner[:index], inner[index], inner[index + 1 :]
    if 0 in info.shape[1:]:
        return Planes([], [], slots)
    # The other axes are the plane's rows, on whichever side of the split axis they lie, so a slot matches its
    # transpose. If there are some on both sides, the later ones are part of a head.
    rows, within_head = (before, after) if _shape(before) and _shape(after) else (before + after, [])
    planes, offsets, start = [], [], 0
    for piece in pieces:
        heads, width = (as_index(number, "a piece's heads or size") for number in piece)
        if min(heads, width) < 1:
            raise ValueError(f"a piece's heads and size must be positive, not {heads} and {width}")
        size, dim_stride = _merge([(width, stride), *within_head])
        strides = slot_stride, 0, width * stride, dim_stride
        shape = _shape(before + after)
        planes.append(Plane(info.dtype, info.itemsize, heads, size, *strides, *_merge(rows), shape))
        offsets.append(start * stride)
        start += len(heads_of(heads, tp_rank, tp_size)) * width
    if start != entries:
        raise ValueError(
            f"rank {tp_rank} of {tp_size} holds {start} entries of the pieces {list(pieces)}, "
            f"but axis {axis} of its tensor has {entries}"
        )
    return Planes(planes, offsets, slots)


def _axes_of(info: TensorInfo) -> list[_Axis]:
    # The stride of an axis with one entry means nothing, and may be anything.
    return [(count, stride * (count > 1)) for count, stride in zip(info.shape, info.strides, strict=True)]


def _slot_axes(info: TensorInfo) -> tuple[_Axis, list[_Axis]]:
    if not info.shape:
        raise ValueError("a state's first axis must be its slots, and each slot contiguous")
    slots, *inner = _axes_of(info)
    return slots, inner


def _shape(axes: list[_Axis]) -> tuple[int, ...]:
    return tuple(count for count, _ in axes if count > 1)


def _merge(axes: list[_Axis]) -> _Axis:
    """One axis that runs through the entries of several, in order."""
    real = [axis for axis in axes if axis[0] > 1]
    if any(outer != count * inner for (_, outer), (count, inner) in itertools.pairwise(real)):
        raise ValueError("a state's first axis must be its slots, and each slot contiguous")
    return math.prod(count for count, _ in real), real[-1][1] if real else 0
