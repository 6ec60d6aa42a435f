"""A tensor's values at the moment when Ray is given it."""

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from crossdock._runtime.copies import copy


class Snapshot:
    """Contiguous, and on the tensor's device if there is room. On a GPU it is taken on the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        try:
            raw = torch.empty(tensor.nbytes, dtype=torch.uint8, device=tensor.device)
        except torch.OutOfMemoryError:
            raw = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
        copy(tensor.detach(), raw.view(tensor.dtype).view(tensor.shape))
        # An alias with a storage of its own, since taking the address of `raw` would soon copy it.
        self.exported: torch.Tensor = from_dlpack(to_dlpack(raw))
        # For a reader in this process. It is copied on write, so changing it changes nothing for the others.
        self.local = torch._lazy_clone(raw).view(tensor.dtype).view(tensor.shape)
