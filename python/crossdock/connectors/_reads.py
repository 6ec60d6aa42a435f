"""Which part of each tensor a server's own loaders read on one rank. No server has a call that says so.

The loaders get whole tensors, and take views of them. A dispatch mode sees each view that is then read.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Box = tuple[slice, ...]
# The dtype and the shape of each whole tensor.
Catalog = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_of(view: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Box:
    """A box that holds every element of a view of a contiguous tensor."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def index_of(offset: int) -> list[int]:
        return [
            offset // steps[0],
            *(offset // step % size for step, size in zip(steps[1:], shape[1:], strict=True)),
        ]

    first = last = index_of(int(view.storage_offset()))
    for size, stride in zip(view.shape, view.stride(), strict=True):
        last = [at + (size - 1) * step for at, step in zip(last, index_of(stride), strict=True)]
    # A view that runs over the end of a row is no box.
    if view.dtype != dtype or any(at >= size for at, size in zip(last, shape, strict=True)):
        return whole_box(shape)
    return tuple(slice(start, stop + 1) for start, stop in zip(first, last, strict=True))


def union(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple(slice(min(each.start, its.start), max(each.stop, its.stop)) for each, its in pairs)


class Reads(TorchDispatchMode):
    """Collects in `boxes` what is read of the tensors from `tensors`.

    In a `dry_run`, nothing is written but meta tensors.
    """

    def __init__(self, catalog: Catalog, *, dry_run: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.boxes: dict[str, Box] = {}
        self._catalog, self._dry_run = catalog, dry_run
        self._names: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self._written: WeakSet[torch.UntypedStorage] = WeakSet()

    def tensors(
        self, names: Sequence[str], make: Callable[[str], torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name in names:
            tensor = make(name)
            self._names[tensor.untyped_storage()] = name
            yield name, tensor

    def meta_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        def make(name: str) -> torch.Tensor:
            dtype, shape = self._catalog[name]
            return torch.empty(shape, dtype=dtype, device="meta")

        return self.tensors(list(self._catalog), make)

    def writes(self, tensor: torch.Tensor) -> bool:
        """Whether the loaders write to this real tensor's storage. A dry run only notes that they would."""
        return tensor.untyped_storage() in self._written

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not getattr(func, "is_view", False):
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, torch.Tensor) and each.layout is torch.strided and each.numel():
                    self._note(each)
            target = kwargs.get("out", args[0]) if func._schema.is_mutable and args else None
            if target is not None and not getattr(target, "is_meta", False):
                if isinstance(target, torch.Tensor) and target.layout is torch.strided:
                    self._written.add(target.untyped_storage())
                if self._dry_run:
                    if func is torch.ops.aten.copy_.default:
                        args[1].expand_as(target)  # This raises if the shapes don't fit.
                    return target
        return func(*args, **kwargs)

    def _note(self, view: torch.Tensor) -> None:
        if (name := self._names.get(view.untyped_storage())) is not None:
            box = box_of(view, *self._catalog[name])
            self.boxes[name] = union(self.boxes.get(name, box), box)
