"""Importing this registers the `torch.distributed` backend "crossdock". See docs/distributed.md."""

try:
    import torch.distributed as dist
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "crossdock.distributed needs torch: pip install 'crossdock[torch]'", name=error.name
    ) from error

from crossdock.distributed._errors import GroupError, Mismatch, RankLost, RankTimeout
from crossdock.distributed._group import NAME, ProcessGroup, create

__all__ = ["GroupError", "Mismatch", "ProcessGroup", "RankLost", "RankTimeout"]

dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
