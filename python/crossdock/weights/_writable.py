"""Checks that each element of a sink's tensors has writable bytes of its own."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from crossdock._runtime.tensors import TensorInfo, check_strides, describe
from crossdock.weights._inventory import Slot


def require_writable(slots: list[Slot], infos: list[TensorInfo]) -> None:
    """`infos` describe the slots' tensors. Views of one fused tensor may interleave, but not overlap."""
    tensors = []
    for slot, info in zip(slots, infos, strict=True):
        check_strides(info, repr(slot.name))
        if isinstance(slot.given, np.ndarray) and not slot.given.flags.writeable:
            raise ValueError(f"{slot.name!r} is read-only")
        tensors.append((info, repr(slot.name)))
        if slot.fp8:
            what = f"the scales of {slot.name!r}"
            tensors.append((describe(slot.fp8.scales, what), what))
    earlier: list[tuple[TensorInfo, str]] = []
    for info, what in sorted(tensors):
        earlier = [each for each in earlier if each[0].address + each[0].extent > info.address]
        for other, other_what in earlier:
            if np.shares_memory(_addresses_of(info), _addresses_of(other)):
                raise ValueError(f"{other_what} and {what} overlap in this sink's memory")
        earlier.append((info, what))


def _addresses_of(info: TensorInfo) -> Any:
    """An array at the tensor's addresses. It must never be read, because those may be a GPU's."""
    interface = {
        "version": 3,
        "data": (info.address, True),
        "typestr": f"|V{info.itemsize}",
        "shape": info.shape,
        "strides": info.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
