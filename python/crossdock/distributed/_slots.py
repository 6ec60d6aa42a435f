"""Slots: buffers that a rank sets aside for a neighbour on its host, so that small tensors need no tickets.

A sender writes a tensor to a slot that is free, and then names the slot in a message. The owner releases the
slot once it has read the tensor. The mailbox keeps track of which slots are free.
"""

import contextlib
import math
from collections.abc import Sequence

import torch

import crossdock
from crossdock.distributed._errors import GroupError
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import SLOT_BYTES, SLOTS_OF_A_KIND, Offer
from crossdock.distributed._operation import Slot
from crossdock.distributed._tensors import CPU

# This bounds the memory of a rank that has many neighbours on its host. The others go on using tickets.
_MAX_SENDERS = 8
_MAX_VIEWS = 256


class OwnSlots:
    """The slots to which other ranks write. One thread at a time may use them."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._gpu: int | None = None
        # The key is a sender, and whether the buffer is on a GPU. None stands for one that was refused.
        self._buffers: dict[tuple[int, bool], torch.Tensor | None] = {}
        self._views: dict[tuple[Slot, torch.dtype, Sequence[int]], torch.Tensor] = {}

    def may_be_on(self, device: int) -> bool:
        """All slots on a GPU are on one, which is the first that this method is asked about."""
        if device != CPU and self._gpu is None:
            self._gpu = device
        return device in (CPU, self._gpu)

    def offer(self, sender: int, device: int) -> None:
        """Offers slots to a sender that shares this host, unless it has had that kind or was refused it."""
        membership, on_gpu = self._membership, device != CPU
        if (sender, on_gpu) in self._buffers or not (membership.is_local(sender) and self.may_be_on(device)):
            return
        self._buffers[sender, on_gpu] = None
        if sum(kind == on_gpu for _, kind in self._buffers) > _MAX_SENDERS:
            return
        place = f"cuda:{device}" if on_gpu else "cpu"
        try:
            region = membership.endpoint.allocate(SLOTS_OF_A_KIND * SLOT_BYTES, place)
        except (crossdock.Error, MemoryError):  # Tickets need no memory, so the calls still succeed.
            return
        self._buffers[sender, on_gpu] = torch.from_dlpack(region)
        membership.mailbox.set_own_slots(membership.rings[sender], on_gpu, region)
        membership.send(sender, Offer(membership.rank, on_gpu, membership.export_until_leaving(region)))

    def view(self, slot: Slot, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        """Views the start of a slot as a tensor, which must fit."""
        key = slot, dtype, shape
        if (view := self._views.get(key)) is None:
            on_gpu, index = divmod(slot.number, SLOTS_OF_A_KIND)
            if (buffer := self._buffers.get((slot.sender, bool(on_gpu)))) is None:
                raise GroupError("a message of the group names a slot that was never offered")
            if len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            data = buffer.narrow(0, index * SLOT_BYTES, math.prod(shape) * dtype.itemsize)
            view = self._views[key] = data.view(dtype).view(shape)
        return view

    def release(self, slots: Sequence[Slot]) -> None:
        """Lets their senders write to slots again. Nothing may still read them."""
        for sender, number in slots:
            self._membership.mailbox.release_slot(self._membership.rings[sender], number)

    def close(self) -> None:
        for sender, on_gpu in self._buffers:
            self._membership.mailbox.set_own_slots(self._membership.rings[sender], on_gpu, None)
        self._views.clear()
        self._buffers.clear()


class PeerSlots:
    """The slots that other ranks have offered to this one. One thread at a time may use them."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._mailbox, self._rings = membership, membership.mailbox, membership.rings
        self._remotes: list[crossdock.Remote] = []

    def accept(self, offer: Offer) -> None:
        if offer.sender not in self._rings:
            raise GroupError("a rank that is no neighbour has offered slots")
        self._remotes.append(remote := self._membership.endpoint.open(offer.ticket))
        self._mailbox.add_slots(self._rings[offer.sender], offer.on_gpu, remote)

    def has_room(self, rank: int, tensor: torch.Tensor) -> bool:
        return (
            tensor.nbytes <= SLOT_BYTES
            and rank in self._rings
            and self._mailbox.has_free_slot(self._rings[rank], tensor.is_cuda)
        )

    def write(self, rank: int, tensor: torch.Tensor) -> tuple[int, crossdock.Transfer]:
        """Writes to a slot, after the current stream's work. Returns the slot's number and the write."""
        number, target = self._mailbox.claim_slot(self._rings[rank], tensor.is_cuda, tensor.nbytes)
        return number, self._membership.track(self._membership.endpoint.write(tensor, target))

    def close(self) -> None:
        """Cancels the writes, and returns once none can read its tensor."""
        for remote in self._remotes:
            with contextlib.suppress(ValueError):  # The endpoint may have closed.
                remote.close()
        self._remotes.clear()
