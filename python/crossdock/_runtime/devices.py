"""Device names and CUDA streams. This module never imports torch, and never initializes CUDA."""

import re
import sys
from typing import Any

# The values of MemoryKind in engine/include/crossdock/memory.h.
HOST, PINNED, CUDA = range(3)


def torch_with_cuda() -> Any:
    """The torch module if it has been imported and has initialized CUDA, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def current_stream(device: int) -> int:
    """The handle of torch's current stream on a GPU. Without torch, it is that of CUDA's default stream."""
    torch = torch_with_cuda()
    if torch is None:
        return 0
    # The public call builds a Stream object, which takes a quarter of a small transfer's time.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(device) if raw else torch.cuda.current_stream(device).cuda_stream)


def parse_device(device: Any) -> tuple[int, int]:
    """The memory kind and GPU index of a device name or a `torch.device`."""
    name = str(device)
    if name in ("cpu", "cpu:0", "pinned"):
        return PINNED if name == "pinned" else HOST, 0
    if match := re.fullmatch(r"cuda:([0-9]{1,4})", name):
        return CUDA, int(match[1])
    if name == "cuda":
        torch = torch_with_cuda()
        return CUDA, torch.cuda.current_device() if torch else 0
    raise ValueError(f"device must be 'cpu', 'pinned', 'cuda' or 'cuda:N', not {name!r}")
