"""Plans: the commonest small calls, worked out once for each shape, so that native code can run their round.

A plan sends just what the first and only round of its call's algorithm would. So the ranks need not agree on
who uses a plan, and a round that a plan has begun can be finished the usual way.
"""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

from torch import Tensor

from crossdock import _native
from crossdock._runtime.tensors import check_tensor, may_overlap
from crossdock.distributed._calls import Calls
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import SLOT_BYTES, blank_in_slot
from crossdock.distributed._operation import Call, Rounds, Slot
from crossdock.distributed._reductions import reduction_for
from crossdock.distributed._slots import OwnSlots
from crossdock.distributed._tensors import empty_like

_MAX_PLANS = 512
_MAX_SLOT_CHOICES = 32


def _no_rounds() -> Rounds:
    yield from ()


class Plan:
    """One call on contiguous tensors of given shapes. A subclass describes the round and the output.

    The call reads `source` and writes `output`, which are one tensor or do not overlap. `detail` is its root,
    op, or rank and tag. A plan keeps none of the caller's tensors.
    """

    exchange: _native.SlotExchange
    is_collective = True
    _without_tensors: Call
    _has_output: bool

    def __init__(self, calls: Calls, membership: Membership, own_slots: OwnSlots, detail: Any) -> None:
        self._calls, self._own_slots, self._detail = calls, own_slots, detail
        self._rank, self._size = membership.rank, membership.size
        self._others = [rank for rank in range(self._size) if rank != self._rank]
        # The bytes for and from each rank. A send is an offset in the source, and a length.
        self.sends: dict[int, tuple[int, int]] = {}
        self.receives: dict[int, int] = {}
        # How native code makes the output. By default it copies the one block that is received.
        self.output: _native.ExchangeOutput | None = _native.ExchangeOutput(None, None)

    @staticmethod
    def shape_of(output: Any, source: Tensor) -> Hashable:
        """Returns the shape of an output that is not the source, or None if no plan can write to it."""
        check_tensor(output, "")
        is_alike = output.dtype == source.dtype and output.get_device() == source.get_device()
        return (
            output.shape if is_alike and output.is_contiguous() and not may_overlap(output, source) else None
        )

    @staticmethod
    def addresses_of(output: Any) -> tuple[int, ...]:
        return (output.data_ptr(),)

    def call(self, output: Any, source: Tensor) -> Call:
        raise NotImplementedError

    def remember(self, call: Call) -> None:
        """Keeps what `finished_call` needs of a call, which is none of its tensors."""
        # The call's own rounds refer to its tensors, in Python 3.12 even once they are closed.
        self._without_tensors = call._replace(rounds=_no_rounds(), inputs=[], outputs=[])
        self._has_output = bool(call.outputs)

    def finished_call(self, output: Any) -> Call:
        """Returns a call that this plan has made, in less time than `call` takes to check it again."""
        outputs = [output] if isinstance(output, Tensor) else output
        return self._without_tensors._replace(
            outputs=[each.data for each in outputs] if self._has_output else []
        )

    def describe_round(self, output: Any, source: Tensor) -> bool:
        """Describes a call that has been checked. Returns whether a plan suits it."""
        raise NotImplementedError

    def read_slots(self, slots: bytes, output: Tensor, source: Tensor) -> None:
        """Makes the output if native code can't. `slots` has the slot of each receive."""
        raise NotImplementedError

    def _swap_blocks(self, nbytes: int, stride: int, kernel: _native.ReductionKernel | None = None) -> bool:
        """Gives each rank a block of the source, `stride` bytes after the last rank's, and gets one back."""
        self.sends = {rank: (rank * stride, nbytes) for rank in self._others}
        self.receives = dict.fromkeys(self._others, nbytes)
        self.output = _native.ExchangeOutput((self._rank, self._rank * stride), kernel)
        return nbytes > 0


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
            self.receives[self._detail] = source.nbytes
        return True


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
        self.receives = {self._detail[0]: output.nbytes}
        return output.nbytes > 0


class AllGather(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.all_gather_single(output, source)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        return self._swap_blocks(source.nbytes, 0)


class AllGatherToList(AllGather):
    """The output is a list of tensors, each of the source's shape."""

    @staticmethod
    def shape_of(output: Any, source: Tensor) -> Hashable:
        if any(Plan.shape_of(each, source) != source.shape for each in output):
            return None
        starts = sorted(each.data_ptr() for each in output)
        return len(output) if all(b - a >= source.nbytes for a, b in pairwise(starts)) else None

    @staticmethod
    def addresses_of(output: Any) -> tuple[int, ...]:
        return tuple([each.data_ptr() for each in output])

    def call(self, output: Any, source: Tensor) -> Call:
        return self._calls.all_gather(output, source)


class AllToAll(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.all_to_all_single(output, source, None, None)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        block = source.nbytes // self._size
        return output is not source and self._swap_blocks(block, block)


class AllReduce(Plan):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.all_reduce(source, self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        return self._swap_terms(output, 0) and self._calls.algorithms.is_small(source)

    def _swap_terms(self, output: Tensor, stride: int) -> bool:
        self._reduction = reduction_for("a reduction", self._detail, output.dtype)
        self._needs_spare = self._reduction.needs_spare(self._size, output)
        self._views: dict[bytes, list[Tensor]] = {}
        kernel = self._reduction.kernel_for(self._size, output)
        suits = self._swap_blocks(output.nbytes, stride, kernel)
        if not kernel:
            self.output = None
        return suits

    def read_slots(self, slots: bytes, output: Tensor, source: Tensor) -> None:
        if (views := self._views.get(slots)) is None:
            if len(self._views) >= _MAX_SLOT_CHOICES:
                self._views.clear()
            views = self._views[slots] = [
                self._own_slots.view(Slot(rank, number), output.dtype, output.shape)
                for rank, number in zip(self._others, slots, strict=True)
            ]
        # Autograd does not watch the alias.
        terms, output = views.copy(), output.data
        terms.insert(self._rank, self._own_term(output, source))
        self._reduction.reduce(terms, self._rank, output, empty_like(output) if self._needs_spare else None)

    def _own_term(self, output: Tensor, source: Tensor) -> Tensor:
        return output


class ReduceScatter(AllReduce):
    def call(self, output: Tensor, source: Tensor) -> Call:
        return self._calls.reduce_scatter_single(output, source, self._detail)

    def describe_round(self, output: Tensor, source: Tensor) -> bool:
        return self._swap_terms(output, output.nbytes)

    def _own_term(self, output: Tensor, source: Tensor) -> Tensor:
        return source.view(self._size, *output.shape)[self._rank]


class Plans:
    """A group's plans. Any thread may find one, but only the thread that has the scheduler may run it."""

    def __init__(self, calls: Calls, membership: Membership, own_slots: OwnSlots) -> None:
        self._calls, self._membership, self._own_slots = calls, membership, own_slots
        self._plans: dict[tuple[object, ...], Plan | None] = {}

    def find(self, kind: type[Plan], output: Any, source: Any, detail: Hashable) -> Plan | None:
        """Returns None unless the tensors are plain, and a plan can make the call. A bad call may raise."""
        try:
            check_tensor(source, "")
            output_shape = output is source or kind.shape_of(output, source)
        except (TypeError, ValueError):  # The usual path has other rules, and better words.
            return None
        if output_shape is None or not source.is_contiguous():
            return None
        key = kind, detail, source.get_device(), source.dtype, source.shape, output_shape
        try:
            return self._plans[key]
        except KeyError:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
        plan = self._plans[key] = self._make(kind, output, source, detail)
        return plan

    def _make(self, kind: type[Plan], output: Any, source: Tensor, detail: Hashable) -> Plan | None:
        membership, own_slots, rings = self._membership, self._own_slots, self._membership.rings
        if not rings or (kind.is_collective and self._calls.algorithms.routing.relays):
            return None
        plan = kind(self._calls, membership, own_slots, detail)
        plan.remember(call := plan.call(output, source))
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
        plan.exchange = _native.SlotExchange(
            membership.mailbox, source.get_device(), sends, receives, plan.output
        )
        return plan

    def clear(self) -> None:
        self._plans.clear()
