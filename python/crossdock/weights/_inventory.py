"""A rank's shards: checked, sorted by name, and given a place in the bytes that the rank offers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from crossdock._runtime.arguments import as_index, check_name
from crossdock._runtime.devices import CUDA, PINNED, parse_device
from crossdock._runtime.tensors import TensorInfo, describe, dtype_name, is_torch_tensor
from crossdock.weights._arrays import ALIGNMENT, Array, Integers, Memory, library_of
from crossdock.weights._dtensors import is_dtensor, local_parts
from crossdock.weights._fp8 import checked_source_dtype
from crossdock.weights._offer import MAX_AXES, MAX_BOXES, Contents, Tensor
from crossdock.weights._shards import Fp8Shard, Shard
from crossdock.weights._tiles import Box, tile_shape

# No product of a box's sizes and strides can then overflow 64 bits.
_MAX_ELEMENTS = 1 << 48


@dataclass
class Slot:
    """One box of a whole tensor, and the caller's tensor that holds it."""

    name: str
    shape: tuple[int, ...]  # Of the whole tensor. A scalar has one axis here.
    box: Box
    dtype: Any  # Of the values as they travel.
    given: Any  # The caller's own object, so that a parameter is followed when its `data` is replaced.
    index: tuple[slice, ...]  # Where the box lies in a DTensor's local tensor.
    info: TensorInfo
    fp8: Fp8Shard | None = None
    start: int = 0
    first_tile: int = 0

    @cached_property
    def size(self) -> tuple[int, ...]:
        return self.box.size

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.size) * int(self.dtype.itemsize)

    @property
    def tile(self) -> tuple[int, ...]:
        return tile_shape(self.shape)

    def view_in(self, memory: Memory, start: int) -> Array:
        return memory.view(start, self.nbytes, self.dtype, self.size)

    def current(self) -> tuple[Array, TensorInfo]:
        """The caller's tensor as it is now, with the box's axes."""
        tensor, info = _resolve(self.given, self.index, len(self.shape), repr(self.name))
        before, now = ((each.dtype, list(each.shape), each.device) for each in (self.info, info))
        if now != before:
            raise ValueError(f"{self.name!r} has changed from {before} to {now}; make a new source or sink")
        if self.fp8:
            checked_source_dtype(self.fp8, repr(self.name))
        return tensor, info


class Inventory:
    """`slots` have bytes of their own. Each of `tied` is the same memory as a slot, under another name."""

    def __init__(self, tensors: Mapping[str, Any], dtype: Any = None) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"the tensors must be a mapping from names, not {type(tensors).__name__}")
        self.slots: list[Slot] = []
        self.tied: list[tuple[Slot, Slot]] = []
        self.tensors: dict[str, Tensor] = {}
        firsts: dict[object, Slot] = {}
        for name, value in tensors.items():
            for slot in _slots_of(check_name("a tensor's name", name, 1), value, dtype):
                tensor = Tensor(name, dtype_name(slot.dtype), slot.shape)
                if self.tensors.setdefault(name, tensor) != tensor:
                    raise ValueError(f"the shards of {name!r} differ in their dtype or their whole shape")
                if slot.nbytes:
                    first = firsts.setdefault(_identity(slot), slot)
                    self.slots.append(slot) if first is slot else self.tied.append((slot, first))
        if len(self.slots) + len(self.tied) > MAX_BOXES or len(self.tensors) > MAX_BOXES:
            raise ValueError(f"a rank may have at most {MAX_BOXES:,} shards")
        # Every sink fetches in this order, so a relay has first what its own readers need first.
        self.slots.sort(key=lambda slot: (slot.name, slot.box.low))
        self.numbers = {name: number for number, name in enumerate(sorted(self.tensors))}
        self.axes = max((len(tensor.shape) for tensor in self.tensors.values()), default=1)
        self.devices = sorted({slot.info.device for slot in self.slots})
        self.nbytes = self.tiles = 0
        for slot in self.slots:
            slot.start, slot.first_tile = self.nbytes, self.tiles
            self.nbytes += slot.nbytes + -slot.nbytes % ALIGNMENT
            self.tiles += math.prod(slot.box.tiles(slot.tile).size)

    def device_for_copies(self, device: Any) -> str:
        """Checks the caller's choice. The default is the tensors' GPU, if they have one."""
        only_torch = all(is_torch_tensor(slot.given) for slot in self.slots)
        if device is None:
            return self.devices[-1] if only_torch and self.slots else "cpu"
        kind, index = parse_device(device)
        if kind == CUDA and not (only_torch and self.slots):
            raise ValueError("only torch tensors can be copied to a GPU")
        return {CUDA: f"cuda:{index}", PINNED: "pinned"}.get(kind, "cpu")

    def current(self) -> list[tuple[Array, TensorInfo]]:
        """Checks that the caller's tensors still fit their slots, and returns them."""
        for slot, first in self.tied:
            if slot.current()[1] != first.current()[1]:
                raise ValueError(
                    f"{slot.name!r} is no longer tied to {first.name!r}; make a new source or sink"
                )
        return [slot.current() for slot in self.slots]

    def columns(self, rows: Sequence[Sequence[int]], fill: int) -> Integers:
        """Turns indices or sizes into the columns of a matrix, with `fill` for the axes that they lack."""
        padded = [(fill,) * (self.axes - len(row)) + tuple(row) for row in rows]
        return np.ascontiguousarray(np.array(padded, np.int64).reshape(-1, self.axes).T)

    def contents(self, *, with_tied: bool) -> Contents:
        pairs = [(slot, slot) for slot in self.slots] + (self.tied if with_tied else [])
        # A name stays even if its shard is empty, so that the ranks of one trainer have equal catalogs.
        names = sorted(self.tensors if with_tied else {slot.name for slot in self.slots})
        numbers = {name: number for number, name in enumerate(names)}
        places = [(numbers[slot.name], first.start, first.first_tile) for slot, first in pairs]
        table = [
            np.array(places, np.int64).reshape(-1, 3).T,
            self.columns([slot.box.low for slot, _ in pairs], 0),
            self.columns([slot.size for slot, _ in pairs], 1),
        ]
        return Contents.of(self.nbytes, [self.tensors[name] for name in names], np.concatenate(table))


def _identity(slot: Slot) -> object:
    scales = slot.fp8 and (describe(slot.fp8.scales, "the scales"), tuple(slot.fp8.block))
    return slot.info, slot.shape, slot.box, dtype_name(slot.dtype), scales


def _slots_of(name: str, value: Any, dtype: Any) -> Iterator[Slot]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _slots_of(name, each, dtype)
    elif is_dtensor(value):
        for index, offset in local_parts(value, repr(name)):
            yield _slot(name, Shard(value, value.shape, offset), index, dtype)
    elif isinstance(value, Shard) and is_dtensor(value.tensor):
        raise TypeError(f"the shard of {name!r} holds a DTensor; pass the DTensor itself, or its to_local()")
    else:
        yield _slot(name, value if isinstance(value, Shard) else Shard(value), (), dtype)


def _slot(name: str, shard: Shard, index: tuple[slice, ...], dtype: Any) -> Slot:
    what = repr(name)
    if shard.shape is None and shard.offset is not None:
        raise ValueError(f"the shard of {what} has an offset, so it needs the whole tensor's shape")
    whole = describe(shard.tensor, what).shape if shard.shape is None else shard.shape
    shape = tuple(as_index(size, f"the shape of {what}") for size in whole) or (1,)
    offset = () if shard.offset is None else shard.offset
    low = tuple(as_index(at, f"the offset of {what}") for at in offset) or (0,) * len(shape)
    if len(shape) > MAX_AXES or math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise ValueError(f"{what} has more than {MAX_AXES} axes, or more than 2**48 elements")
    tensor, info = _resolve(shard.tensor, index, len(shape), what)
    if not len(low) == len(info.shape) == len(shape) or not all(
        0 <= at <= whole_size - size for at, size, whole_size in zip(low, info.shape, shape, strict=True)
    ):
        raise ValueError(
            f"a shard of {list(info.shape)} at {list(low)} does not lie within {what}, of shape {list(shape)}"
        )
    box = Box(low, tuple(at + size for at, size in zip(low, info.shape, strict=True)))
    if isinstance(shard, Fp8Shard):
        return Slot(name, shape, box, checked_source_dtype(shard, what), shard.tensor, index, info, shard)
    return Slot(name, shape, box, _travelling_dtype(tensor, dtype, what), shard.tensor, index, info)


def _resolve(given: Any, index: tuple[slice, ...], axes: int, what: str) -> tuple[Array, TensorInfo]:
    tensor = given.to_local()[index] if is_dtensor(given) else given
    info = describe(tensor, what)
    tensor = tensor.detach() if is_torch_tensor(tensor) else np.asarray(tensor)
    if (missing := axes - len(info.shape)) > 0:
        tensor = tensor[(None,) * missing]
        info = describe(tensor, what)
    return tensor, info


def _travelling_dtype(tensor: Array, wanted: Any, what: str) -> Any:
    """Only floating-point tensors take the source's dtype. FP8 does not, as its values need their scales."""
    dtype = tensor.dtype
    if wanted is not None and is_floating(dtype) and dtype.itemsize > 1:
        if isinstance(wanted, str):
            wanted = getattr(library_of(tensor), wanted) if is_torch_tensor(tensor) else np.dtype(wanted)
        if isinstance(wanted, np.dtype) != isinstance(dtype, np.dtype):
            raise TypeError(f"{what} and the dtype must both be torch's, or both be numpy's")
        dtype = wanted
    if dtype.itemsize not in (1, 2, 4, 8):
        raise ValueError(f"{what} has elements of {dtype.itemsize} bytes, and not of 1, 2, 4 or 8")
    return dtype


def is_floating(dtype: Any) -> bool:
    return dtype_name(dtype).startswith(("float", "bfloat"))
