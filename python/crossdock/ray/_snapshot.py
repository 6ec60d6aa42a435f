"""A copy of a tensor's values at the moment when Ray is given the tensor."""

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from crossdock._runtime.copies import copy


class Snapshot:
    """A contiguous copy, on the tensor's device if that has room. A GPU copies on the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        try:
            raw = torch.empty(tensor.nbytes, dtype=torch.uint8, device=tensor.device)
        except torch.OutOfMemoryError:
            raw = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
        copy(tensor.detach(), raw.view(tensor.dtype).view(tensor.shape))
        # `raw` is about to become copy-on-write, and taking its address would then copy it. This alias has a
        # storage of its own, so the endpoint can take its address.
        self.exported: torch.Tensor = from_dlpack(to_dlpack(raw))
        # Readers in this process get a copy-on-write view, so what they change stays their own.
        self.local = torch._lazy_clone(raw).view(tensor.dtype).view(tensor.shape)
