"""The `torch.distributed` backend "crossdock". Importing this package registers the backend.

docs/distributed.md is the user's guide, and docs/internals/distributed.md explains the modules.
"""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "torch"):
    import torch.distributed as dist

from crossdock.distributed._errors import GroupError, Mismatch, RankLost, RankTimeout
from crossdock.distributed._group import NAME, create

__all__ = ["GroupError", "Mismatch", "RankLost", "RankTimeout"]

dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
