"""Copying a torch tensor's values, for layers that can't move its bytes as they lie. Imports torch."""

from contextlib import AbstractContextManager
from typing import cast

import torch

from crossdock._runtime.tensors import is_lazy

# torch can't copy every dtype, but it can copy an integer of the same width.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def outside_dispatch_modes() -> AbstractContextManager[None]:
    """Suspends the caller's dispatch modes.

    Selective checkpointing would otherwise replay a scratch tensor, and fake tensor mode would fake one.
    """
    return cast(AbstractContextManager[None], torch._C._DisableTorchDispatch())


def copy(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies between tensors of as many elements. If their shapes differ, the source must be contiguous."""
    if source.shape != target.shape:
        source = source.view(target.shape)
    if (integer := _INTEGERS.get(source.itemsize)) and not (is_lazy(source) or is_lazy(target)):
        source, target = source.view(integer), target.view(integer)
    target.copy_(source)
