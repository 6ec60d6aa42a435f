"""For layers that copy a torch tensor's values where they can't move its bytes. It needs torch."""

from contextlib import AbstractContextManager
from typing import cast

import torch

from crossdock._tensors import check_tensor

# torch can't copy every dtype, but it can copy an integer of the same width.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_copyable(tensor: torch.Tensor, what: str) -> None:
    """As `check_tensor`, but a lazy view passes if the memory under it does."""
    if isinstance(tensor, torch.Tensor):
        if tensor.is_conj():
            tensor = tensor.conj()
        if tensor.is_neg():
            tensor = torch._neg_view(tensor)
    check_tensor(tensor, what)


def outside_dispatch_modes() -> AbstractContextManager[None]:
    """A caller's mode, as of selective checkpointing or fake tensors, may replay or fake a scratch tensor."""
    return cast(AbstractContextManager[None], torch._C._DisableTorchDispatch())


def is_lazy(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def copy(source: torch.Tensor, target: torch.Tensor) -> None:
    """Between tensors of as many elements. If their shapes differ, the source is contiguous."""
    if source.shape != target.shape:
        source = source.view(target.shape)
    if (integer := _INTEGERS.get(source.itemsize)) and not (is_lazy(source) or is_lazy(target)):
        source, target = source.view(integer), target.view(integer)
    target.copy_(source)
