"""The masks of `Buffer`'s low-latency mode, which may be set before its group exists or has grown."""

import torch

from crossdock._runtime.tensors import require_tensor
from crossdock.deep_ep._resizable import ResizableGroup
from crossdock.ep._lowlevel import Communicator, stream_of, wait_until


class Masks:
    def __init__(self, group: ResizableGroup, ranks: int) -> None:
        self._group, self._ranks = group, ranks
        self._requested: set[int] = set()  # A new communicator starts with these ranks masked.
        group.after_growth = self._apply

    def mask(self, rank: int) -> None:
        self._requested.add(rank)
        if communicator := self._group.communicator:
            communicator.set_mask(rank, True)

    def read(self, status: torch.Tensor) -> None:
        communicator = self._group.communicator
        require_tensor(
            "mask_status",
            status,
            (self._ranks,),
            [torch.int32],
            communicator.device if communicator else None,
            contiguous=True,
        )
        if communicator:
            communicator.read_masks(status)
        else:
            status.copy_(torch.tensor([rank in self._requested for rank in range(len(status))]))

    def unmask(self, rank: int) -> None:
        if (communicator := self._group.communicator) and rank in self._lift(rank, communicator):
            raise ValueError(
                f"calls have gone on without rank {rank}, so the ranks are out of step: "
                "call low_latency_clean_mask_buffer() on every rank"
            )
        self._requested.discard(rank)

    def clean(self) -> None:
        """Collective among the ranks that are still there. It doesn't use the process group."""
        if communicator := self._group.communicator:
            communicator.regroup(self._requested)
            for rank in self._requested:
                communicator.set_mask(rank, False)
        self._requested.clear()

    @staticmethod
    def _lift(rank: int, communicator: Communicator) -> list[int]:
        """Lifts that mask. Returns the ranks that stay masked, since calls have gone on without them."""
        communicator.set_mask(rank, False)
        if communicator.device.type == "cuda":
            wait_until(stream_of(communicator.device).query)
            torch.cuda.synchronize(communicator.device)
        return list(communicator.info()["masked"])

    def _apply(self, communicator: Communicator) -> None:
        for rank in self._requested:
            communicator.set_mask(rank, True)
