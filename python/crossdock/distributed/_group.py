"""The process group that torch calls. It takes a call in any of torch's forms, and dispatches it."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from crossdock.distributed import _plans
from crossdock.distributed._calls import Calls, coalesced
from crossdock.distributed._dispatcher import Dispatcher
from crossdock.distributed._errors import GroupError
from crossdock.distributed._functional import register_kernel
from crossdock.distributed._membership import Membership
from crossdock.distributed._progress import ProgressEngine
from crossdock.distributed._reductions import code_of
from crossdock.distributed._tracing import hidden_from_dynamo
from crossdock.distributed._work import Work

NAME = "crossdock"


def _unsupported(name: str) -> Callable[..., Any]:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"crossdock has no {name}")

    return refuse


def _single(call: str, tensors: Any) -> Tensor:
    """torch passes a list of one tensor, but a direct caller may pass a bare tensor."""
    if type(tensors) is not list and isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise NotImplementedError(f"crossdock has no {call} of {len(tensors)} tensors at once")
    return tensors[0]  # type: ignore[no-any-return]


def _per_rank(lists: Any) -> Sequence[Tensor]:
    """torch passes a list of one list, but a direct caller may pass the inner list."""
    return lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists  # type: ignore[no-any-return]


def _pairs(call: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"a coalesced {call} has {len(inputs)} inputs and {len(outputs)} outputs")
    return list(zip(outputs, inputs, strict=True))


def _root(options: Any) -> int:
    """A direct caller may pass the root in place of the options."""
    return getattr(options, "rootRank", options or 0)


def _op(options: Any) -> Any:
    """A direct caller may pass the reduce op in place of the options."""
    return getattr(options, "reduceOp", options)


@hidden_from_dynamo
class ProcessGroup(dist.ProcessGroup):
    """A process group with an endpoint of its own. Errors name its ranks by their `global_ranks`."""

    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta = timedelta(minutes=30),
        global_ranks: Sequence[int] = (),
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._name = self._description = ""
        self._membership = Membership(store, rank, global_ranks or range(size), timeout)
        self._calls = Calls(rank, size, self._membership.describe)
        self._progress = ProgressEngine(self._membership)
        weakref.finalize(self, self._progress.close_soon)  # torch 2.6 never calls `shutdown`.
        self._dispatcher = Dispatcher(self._calls, self._membership, self._progress, timeout.total_seconds())
        self._run_plan, self._post = self._dispatcher.run_plan, self._dispatcher.post
        try:
            try:
                self._join_barrier()  # After this barrier, every rank has read our ticket.
            finally:
                self._membership.remove_from_store(store)
            self._join_barrier()  # After this barrier, no rank's ticket is left in the store.
        except BaseException:
            self.shutdown()
            raise
        self._set_sequence_number_for_group()

    def _join_barrier(self) -> None:
        self._post(self._calls.barrier("joining the group")).wait()

    def send(self, tensors: Any, rank: int, tag: int = 0) -> Work:
        tensor = _single("send", tensors)
        work = type(rank) is type(tag) is int and self._run_plan(_plans.Send, tensor, tensor, (rank, tag))
        return work or self._post(self._calls.send(tensor, rank, tag))

    def recv(self, tensors: Any, rank: int, tag: int = 0) -> Work:
        tensor = _single("recv", tensors)
        work = type(rank) is type(tag) is int and self._run_plan(_plans.Receive, tensor, tensor, (rank, tag))
        return work or self._post(self._calls.recv(tensor, rank, tag))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._post(self._calls.recv(_single("recv", tensors), None, tag))

    def barrier(self, opts: Any = None) -> Work:
        nothing = self._dispatcher.no_tensor
        work = self._run_plan(_plans.Barrier, nothing, nothing, None, opts)
        return work or self._post(self._calls.barrier(), opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier whose error names the ranks that did not reach it. It always names them all."""
        seconds = self._dispatcher.timeout if timeout is None else timeout.total_seconds()
        if self.rank() and self._calls.algorithms.routing.relays:
            seconds *= 2  # Only rank 0 can name the missing ranks, so its error must come first.
        self._post(self._calls.monitored_barrier(), timeout=seconds).wait()

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensor, root = _single("broadcast", tensors), _root(opts)
        work = self._run_plan(_plans.Broadcast, tensor, tensor, root, opts)
        return work or self._post(self._calls.broadcast(tensor, root), opts)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:  # type: ignore[override]
        op = getattr(opts, "reduceOp", op)
        return self._post(self._calls.reduce(_single("reduce", tensors), _root(opts), op), opts)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensor, op = _single("all_reduce", tensors), code_of(_op(opts))
        if work := self._run_plan(_plans.AllReduce, tensor, tensor, op, opts):
            return work
        make = (
            self._calls.sparse_all_reduce if getattr(tensor, "is_sparse", False) else self._calls.all_reduce
        )
        return self._post(make(tensor, op), opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        return self._post(self._calls.all_reduce_coalesced(tensors, _op(opts)), opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, tensor = _per_rank(output_tensors), _single("all_gather", input_tensors)
        work = self._run_plan(_plans.AllGatherToList, outputs, tensor, None, opts)
        return work or self._post(self._calls.all_gather(outputs, tensor), opts)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any = None) -> Work:
        return self._post(self._calls.all_gather_coalesced(output_lists, input_list), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        work = self._run_plan(_plans.AllGather, output, input, None, opts)
        return work or self._post(self._calls.all_gather_single(output, input), opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        calls = [self._calls.all_gather_single(*pair) for pair in _pairs("all_gather", outputs, inputs)]
        return self._post(coalesced("all_gather", calls), opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensor = _single("gather", input_tensors)
        return self._post(self._calls.gather(_per_rank(output_tensors), tensor, _root(opts)), opts)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        output = _single("scatter", output_tensors)
        return self._post(self._calls.scatter(output, _per_rank(input_tensors), _root(opts)), opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        output = _single("reduce_scatter", output_tensors)
        return self._post(self._calls.reduce_scatter(output, _per_rank(input_tensors), _op(opts)), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        op = code_of(_op(opts))
        work = self._run_plan(_plans.ReduceScatter, output, input, op, opts)
        return work or self._post(self._calls.reduce_scatter_single(output, input, op), opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = _pairs("reduce_scatter", outputs, inputs)
        calls = [self._calls.reduce_scatter_single(*pair, _op(opts)) for pair in pairs]
        return self._post(coalesced("reduce_scatter", calls), opts)

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        return self._post(self._calls.all_to_all(output_tensors, input_tensors), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int] | None,
        input_split_sizes: Sequence[int] | None,
        opts: Any = None,
    ) -> Work:
        is_even = all(splits is None or not len(splits) for splits in (output_split_sizes, input_split_sizes))
        if is_even and (work := self._run_plan(_plans.AllToAll, output, input, None, opts)):
            return work
        call = self._calls.all_to_all_single(output, input, output_split_sizes, input_split_sizes)
        return self._post(call, opts)

    # torch 2.11 and earlier call the methods by these names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    split_group = _unsupported("split_group; use new_group")
    merge_remote_group = _unsupported("merge_remote_group")

    def _start_coalescing(self, device: torch.device) -> None:
        """A coalescing manager with a device calls this, as torch 2.6 does in `batch_isend_irecv`."""
        self._dispatcher.begin_batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._dispatcher.end_batch()

    def _get_backend(self, device: torch.device) -> Any:
        """torch reads the `supports_` flags from the object that this returns."""
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _set_sequence_number_for_group(self) -> None:
        self._dispatcher.reset_sequence_number()

    def _get_sequence_number_for_group(self) -> int:
        """Returns how many collectives this rank has called."""
        return self._dispatcher.sequence_number

    def get_group_store(self) -> Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._dispatcher.timeout = timeout.total_seconds()

    def stats(self) -> dict[str, Any]:
        """Returns the statistics of the group's endpoint."""
        return self._membership.endpoint.stats()

    def shutdown(self) -> None:
        """Gives unfinished calls a second, fails the rest, and closes the endpoint."""
        self._progress.close()
        self._calls.algorithms.scratch.clear()
        self._dispatcher.clear()

    def abort(self) -> None:
        self._progress.fail(GroupError("the process group was aborted"))
        self.shutdown()

    # torch's C++ code calls the methods below by name.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(options: Any, backend_options: Any) -> ProcessGroup:
    """The factory that torch calls for each new group."""
    register_kernel(ProcessGroup)
    return ProcessGroup(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )
