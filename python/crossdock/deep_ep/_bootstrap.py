"""The channel through which the ranks of a buffer find each other. No token travels through it."""

import json
from typing import Any

import torch

from crossdock.ep._lowlevel import AllGather, all_gather_of, timeout_of


class Bootstrap:
    """Wraps a torch process group or, if that is None, an mpi4py communicator."""

    def __init__(self, group: Any, comm: Any = None) -> None:
        if not hasattr(comm if group is None else group, "allgather"):
            raise ValueError("give a torch.distributed process group, or an mpi4py communicator as `comm`")
        self._group, self._comm = group, comm
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        self.size: int = comm.Get_size() if group is None else group.size()

    def all_gather(self, device: torch.device) -> AllGather:
        gather: AllGather = (
            self._comm.allgather if self._group is None else all_gather_of(self._group, device)
        )
        return gather

    def timeout(self, device: torch.device) -> float:
        return timeout_of(self._group, device)

    def exchange(self, value: Any, device: torch.device) -> list[Any]:
        """Gives every rank a value that JSON can encode, and returns every rank's."""
        return [json.loads(one) for one in self.all_gather(device)(json.dumps(value).encode())]
