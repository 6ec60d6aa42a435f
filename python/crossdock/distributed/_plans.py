"""Plans: the commonest small calls, worked out once for each shape, so that native code can run their round.

A plan sends just what the first and only round of its call's algorithm would. So the ranks need not agree on
who uses a plan, and a round that a plan has begun can be finished the usual way.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from crossdock import _native
from crossdock._runtime.tensors import check_tensor, may_overlap
from crossdock.distributed._calls import Calls
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import SLOT_BYTES, blank_in_slot
from crossdock.distributed._operation import Call, Slot
from crossdock.distributed._reductions import reduction_for
from crossdock.distributed._scheduler import Scheduler
from crossdock.distributed._slots import OwnSlots
from crossdock.distributed._tensors import as_bytes, empty_like, fill_from

_MAX_PLANS = 512
_MAX_SLOT_CHOICES = 32


class Plan:
    """One call on contiguous tensors of given shapes. A subclass describes the round, and what follows it.

    The call reads `source` and writes `output`, which are one tensor or do not overlap. `detail` is its root,
    op, or rank and tag. A plan keeps none of the caller's tensors.
    """

    exchange: _native.Exchange
    is_collective = True
    reads_slots = False

    def __init__(self, calls: Calls, membership: Membership, own_slots: OwnSlots, detail: Any) -> None:
        self._calls, self._own_slots, self._detail = calls, own_slots, detail
        self._rank, self._size = membership.rank, membership.size
        self._others = [rank for rank in range(self._size) if rank != self._rank]
        # The bytes for and from each rank. A send is an offset in the source, and a length.
        self.sends: Mapping[int, tuple[int, int]] = {}
        self.receives: Mapping[int, int] = {}
        self._dtype = torch.uint8
        self._shape: Sequence[int] = ()
        self._views: dict[bytes, list[Tensor]] = {}

    def call(self, output: Tensor, source: Tensor) -> Call:
        raise NotImplementedError

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        """Sets `sends` and `receives` for a call that has been checked. Returns whether a plan suits it."""
        raise NotImplementedError

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        """Makes the output from the data that has come, which is in rank order."""
        raise NotImplementedError

    def _expect(self, senders: Sequence[int], dtype: torch.dtype, shape: Sequence[int]) -> None:
        nbytes = math.prod(shape) * dtype.itemsize
        self.receives = {**self.receives, **dict.fromkeys(senders, nbytes)}
        self._dtype, self._shape, self.reads_slots = dtype, shape, nbytes > 0

    def read_slots(self, slots: bytes, output: Tensor, source: Tensor) -> None:
        """`slots` has the slot of each receive."""
        if (views := self._views.get(slots)) is None:
            if len(self._views) >= _MAX_SLOT_CHOICES:
                self._views.clear()
            views = self._views[slots] = [
                self._own_slots.view(Slot(rank, number), self._dtype, self._shape)
                for (rank, nbytes), number in zip(self.receives.items(), slots, strict=True)
                if nbytes
            ]
        self._combine(views.copy(), output, source)


class Barrier(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.barrier()

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        self.sends, self.receives = dict.fromkeys(self._others, (0, 0)), dict.fromkeys(self._others, 0)
        return True


class Broadcast(Barrier):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.broadcast(source, self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        super().describe_round(output, source)
        if self._detail == self._rank:
            self.sends = dict.fromkeys(self._others, (0, source.nbytes))
        else:
            self._expect([self._detail], source.dtype, source.shape)
        return True

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        fill_from(output, arrived[0])


class Send(Plan):
    is_collective = False

    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.send(source, *self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        self.sends = {self._detail[0]: (0, source.nbytes)}
        return source.nbytes > 0  # Only the slots bound the messages that a rank has not received.


class Receive(Plan):
    is_collective = False

    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.recv(output, *self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        self._expect(self._detail[:1], output.dtype, output.shape)
        return output.nbytes > 0

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        fill_from(output, arrived[0])


class AllGather(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.all_gather_single(output, source)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        self.sends = dict.fromkeys(self._others, (0, source.nbytes))
        self._expect(self._others, torch.uint8, (source.nbytes,))
        return output is not source and source.nbytes > 0

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        arrived.insert(self._rank, as_bytes(source))
        torch.cat(arrived, out=as_bytes(output))


class AllToAll(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.all_to_all_single(output, source, None, None)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        block = source.nbytes // self._size
        self.sends = {rank: (rank * block, block) for rank in self._others}
        self._expect(self._others, torch.uint8, (block,))
        return output is not source and block > 0

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        (block,) = self._shape
        arrived.insert(self._rank, as_bytes(source).narrow(0, self._rank * block, block))
        torch.cat(arrived, out=as_bytes(output))


class AllReduce(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.all_reduce(source, self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        self.sends = dict.fromkeys(self._others, (0, source.nbytes))
        return self._expect_terms(output) and self._calls.algorithms.is_small(source)

    def _expect_terms(self, output: Tensor) -> bool:
        self._expect(self._others, output.dtype, output.shape)
        self._reduction = reduction_for("a reduction", self._detail, output.dtype)
        self._needs_spare = self._reduction.needs_spare(self._size)
        return output.nbytes > 0

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        arrived.insert(self._rank, source)
        self._reduction.reduce(arrived, self._rank, output, empty_like(output) if self._needs_spare else None)


class ReduceScatter(AllReduce):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.reduce_scatter_single(output, source, self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        self.sends = {rank: (rank * output.nbytes, output.nbytes) for rank in self._others}
        return self._expect_terms(output)

    def _combine(self, arrived: list[Tensor], output: Tensor, source: Tensor) -> None:
        super()._combine(arrived, output, source.view(self._size, *self._shape)[self._rank])


class Plans:
    """A group's plans. Any thread may find one, but only the thread that has the scheduler may run it."""

    def __init__(self, calls: Calls, membership: Membership, scheduler: Scheduler) -> None:
        self._calls, self._membership, self._scheduler = calls, membership, scheduler
        self._plans: dict[tuple[object, ...], Plan | None] = {}

    def find(self, kind: type[Plan], output: Any, source: Any, detail: Hashable) -> Plan | None:
        """Returns None unless the tensors are plain, and a plan can make the call. A bad call may raise."""
        try:
            check_tensor(source, "")
            device = source.get_device()
            if output is not source:
                check_tensor(output, "")
                if output.dtype != source.dtype or output.get_device() != device:
                    return None
                if not output.is_contiguous() or may_overlap(output, source):
                    return None
        except (TypeError, ValueError):  # The usual path has other rules, and better words.
            return None
        if not source.is_contiguous():
            return None
        key = kind, detail, device, source.dtype, source.shape, output is source or output.shape
        try:
            return self._plans[key]
        except KeyError:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
        plan = self._plans[key] = self._make(kind, output, source, detail)
        return plan

    def _make(self, kind: type[Plan], output: Tensor, source: Tensor, detail: Hashable) -> Plan | None:
        membership, own_slots, rings = (
            self._membership,
            self._scheduler.eager.own_slots,
            self._membership.rings,
        )
        if not rings or (kind.is_collective and self._calls.algorithms.routing.relays):
            return None
        plan = kind(self._calls, membership, own_slots, detail)
        call = plan.call(output, source)
        if not plan.describe_round(output, source) or not rings.keys() >= {*plan.sends, *plan.receives}:
            return None
        largest = max([*plan.receives.values(), *(nbytes for _, nbytes in plan.sends.values())])
        if largest > SLOT_BYTES or not own_slots.may_be_on(source.get_device()):
            return None
        sends = [
            (rings[rank], rank, offset, nbytes, blank_in_slot(membership.rank, call.tag, call.text, nbytes))
            for rank, (offset, nbytes) in plan.sends.items()
        ]
        receives = [
            (rings[rank], rank, 0, nbytes, blank_in_slot(rank, call.tag, call.text, nbytes))
            for rank, nbytes in plan.receives.items()
        ]
        counts = self._scheduler.messenger.sent, self._scheduler.messenger.received
        plan.exchange = _native.Exchange(membership.mailbox, source.get_device(), sends, receives, *counts)
        return plan

    def clear(self) -> None:
        self._plans.clear()
