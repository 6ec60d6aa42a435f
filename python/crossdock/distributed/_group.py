"""The process group that torch calls. It checks each call's arguments, and submits an operation."""

import math
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from crossdock._runtime.tensors import dtype_name
from crossdock.distributed._algorithms import Algorithms
from crossdock.distributed._errors import GroupError
from crossdock.distributed._membership import Membership
from crossdock.distributed._operation import ANY_RANK, Operation, Rounds
from crossdock.distributed._progress import ProgressEngine
from crossdock.distributed._reductions import Reduction
from crossdock.distributed._tensors import checked
from crossdock.distributed._work import Work

NAME = "crossdock"


def _unsupported(name: str) -> Callable[..., Any]:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"crossdock has no {name}")

    return refuse


def _single_tensor(call: str, tensors: Any) -> list[Tensor]:
    """Returns a list of one tensor. torch passes such a list, but a direct caller may pass a bare tensor."""
    if isinstance(tensors, Tensor):
        return [tensors]
    if len(tensors) != 1:
        raise NotImplementedError(f"crossdock has no {call} of {len(tensors)} tensors at once")
    return list(tensors)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel():,} x {dtype_name(tensor.dtype)}"


def _require_length(what: str, tensor: Tensor, length: int) -> None:
    if tensor.numel() != length:
        raise ValueError(f"{what} must have {length:,} elements, not {tensor.numel():,}")


def _split_lengths(what: str, tensor: Tensor, splits: Sequence[int] | None, size: int) -> list[int]:
    if tensor.ndim == 0:
        raise ValueError(f"the {what} of all_to_all_single needs an axis to split")
    rows = tensor.shape[0]
    if splits is None or len(splits) == 0:
        if rows % size:
            raise ValueError(f"the {what}'s {rows:,} rows don't split evenly among {size} ranks")
        splits = [rows // size] * size
    elif len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(f"the {what}'s splits must be {size} counts that add up to {rows:,}, not {splits}")
    return [int(split) * math.prod(tensor.shape[1:]) for split in splits]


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
        self._rank, self._size, self._timeout = rank, size, timeout.total_seconds()
        self._name = self._description = ""
        self._algorithms = Algorithms(rank, size)
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._kept: dict[Work, None] = {}
        self._batch: list[Operation] | None = None
        self._membership = Membership(store, rank, global_ranks or range(size), timeout)
        self._progress = ProgressEngine(self._membership)
        weakref.finalize(self, self._progress.close_soon)  # torch 2.6 never calls `shutdown`.
        try:
            try:
                self._join_barrier()  # After this barrier, every rank has read our ticket.
            finally:
                self._membership.remove_from_store(store)
            self._join_barrier()  # After this barrier, no rank's ticket is left in the store.
        except BaseException:
            self.shutdown()
            raise

    def _join_barrier(self) -> None:
        self._post("joining the group", self._algorithms.barrier(), [], []).wait()

    def _post(
        self,
        call: str,
        rounds: Rounds,
        inputs: list[Tensor],
        outputs: list[Tensor],
        options: Any = None,
        tag: int | None = None,
    ) -> Work:
        timeout = self._timeout
        if (given := getattr(options, "timeout", None)) and given > timedelta(0):
            timeout = given.total_seconds()
        tensors = inputs or outputs
        stream = self._stream_for(call, tensors[0].device) if tensors and tensors[0].is_cuda else None
        operation = Operation(call, rounds, inputs, outputs, timeout, tag, stream)
        self._progress.submit(operation, getattr(options, "asyncOp", False))
        # torch waits for a synchronous call, so its caller has no chance to free the storage.
        if getattr(options, "asyncOp", True):
            operation.hold_storages(self._membership.endpoint)
        if self._batch is not None:
            self._batch.append(operation)
        return Work(self._progress, [operation], self._kept)

    def _stream_for(self, call: str, device: torch.device) -> torch.cuda.Stream:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise NotImplementedError(f"crossdock can't capture {call} in a CUDA graph")
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        return self._streams[device]

    def _checked_rank(self, call: str, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"{call} names rank {rank} of a group of {self._size}")
        return rank

    def _root(self, call: str, options: Any) -> int:
        return self._checked_rank(call, getattr(options, "rootRank", options or 0))

    def _tensor_per_rank(self, call: str, lists: Any) -> list[Tensor]:
        tensors = lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists
        if len(tensors) != self._size:
            raise ValueError(f"{call} needs a tensor for each of {self._size} ranks, and has {len(tensors)}")
        return list(tensors)

    def _post_tagged(self, rounds: Rounds, tensor: Tensor, outputs: list[Tensor], tag: int) -> Work:
        if not isinstance(tag, int) or not -(2**63) <= tag < 2**63:
            raise ValueError(f"a tag must be a whole number of at most 63 bits, not {tag!r}")
        tag = int(tag)  # A bool would be encoded as another type.
        return self._post(f"send/recv({_describe(tensor)}, tag {tag})", rounds, [tensor], outputs, tag=tag)

    def send(self, tensors: Any, rank: int, tag: int = 0) -> Work:
        (tensor,), _ = checked("send", _single_tensor("send", tensors), [])
        return self._post_tagged(
            self._algorithms.send(tensor, self._checked_rank("send", rank)), tensor, [], tag
        )

    def recv(self, tensors: Any, rank: int, tag: int = 0) -> Work:
        return self._recv(tensors, self._checked_rank("recv", rank), tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._recv(tensors, ANY_RANK, tag)

    def _recv(self, tensors: Any, rank: int, tag: int) -> Work:
        _, (tensor,) = checked("recv", [], _single_tensor("recv", tensors))
        return self._post_tagged(self._algorithms.recv(tensor, rank), tensor, [tensor], tag)

    def barrier(self, opts: Any = None) -> Work:
        return self._post("barrier", self._algorithms.barrier(), [], [], opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        root, given = self._root("broadcast", opts), _single_tensor("broadcast", tensors)
        read, written = checked("broadcast", *((given, []) if root == self._rank else ([], given)))
        (tensor,) = read + written
        call = f"broadcast({_describe(tensor)}, from {self._membership.describe([root])})"
        return self._post(call, self._algorithms.broadcast(tensor, root), read, [tensor], opts)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        _, (tensor,) = checked("all_reduce", [], _single_tensor("all_reduce", tensors))
        reduction = Reduction("all_reduce", getattr(opts, "reduceOp", opts), tensor.dtype)
        call = f"all_reduce({_describe(tensor)}, {reduction.name})"
        return self._post(call, self._algorithms.all_reduce(tensor, reduction), [], [tensor], opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        (tensor,), outputs = checked(
            "all_gather",
            _single_tensor("all_gather", input_tensors),
            self._tensor_per_rank("all_gather", output_tensors),
        )
        _require_length("this rank's output of all_gather", outputs[self._rank], tensor.numel())
        call = f"all_gather({dtype_name(tensor.dtype)})"
        return self._post(call, self._algorithms.gather(outputs, tensor, None), [tensor], outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        (tensor,), (output,) = checked("all_gather_into_tensor", [input], [output])
        _require_length("the output of all_gather_into_tensor", output, self._size * tensor.numel())
        call = f"all_gather({dtype_name(tensor.dtype)})"
        return self._post(call, self._algorithms.all_gather_single(output, tensor), [tensor], [output], opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        root = self._root("gather", opts)
        given = self._tensor_per_rank("gather", output_tensors) if root == self._rank else []
        (tensor,), outputs = checked("gather", _single_tensor("gather", input_tensors), given)
        for output in outputs:
            _require_length("each output of gather", output, tensor.numel())
        call = f"gather({_describe(tensor)}, to {self._membership.describe([root])})"
        return self._post(call, self._algorithms.gather(outputs, tensor, root), [tensor], outputs, opts)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        root = self._root("scatter", opts)
        given = self._tensor_per_rank("scatter", input_tensors) if root == self._rank else []
        inputs, (output,) = checked("scatter", given, _single_tensor("scatter", output_tensors))
        for tensor in inputs:
            _require_length("each input of scatter", tensor, output.numel())
        call = f"scatter({_describe(output)}, from {self._membership.describe([root])})"
        return self._post(call, self._algorithms.scatter(output, inputs, root), inputs, [output], opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        name = "reduce_scatter"
        inputs, (output,) = checked(
            name, self._tensor_per_rank(name, input_tensors), _single_tensor(name, output_tensors)
        )
        _require_length("the output of reduce_scatter", output, inputs[self._rank].numel())
        reduction = Reduction(name, getattr(opts, "reduceOp", opts), output.dtype)
        call = f"reduce_scatter({dtype_name(output.dtype)}, {reduction.name})"
        return self._post(
            call, self._algorithms.reduce_scatter(output, inputs, reduction), inputs, [output], opts
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        (tensor,), (output,) = checked("reduce_scatter_tensor", [input], [output])
        _require_length("the input of reduce_scatter_tensor", tensor, self._size * output.numel())
        reduction = Reduction("reduce_scatter_tensor", getattr(opts, "reduceOp", opts), output.dtype)
        call = f"reduce_scatter({dtype_name(output.dtype)}, {reduction.name})"
        rounds = self._algorithms.reduce_scatter_single(output, tensor, reduction)
        return self._post(call, rounds, [tensor], [output], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int] | None,
        input_split_sizes: Sequence[int] | None,
        opts: Any = None,
    ) -> Work:
        (tensor,), (output,) = checked("all_to_all_single", [input], [output])
        recv_lengths = _split_lengths("output", output, output_split_sizes, self._size)
        send_lengths = _split_lengths("input", tensor, input_split_sizes, self._size)
        if recv_lengths[self._rank] != send_lengths[self._rank]:
            raise ValueError(
                f"in all_to_all_single, this rank sends itself {send_lengths[self._rank]:,} elements "
                f"and expects {recv_lengths[self._rank]:,}"
            )
        rounds = self._algorithms.all_to_all_single(output, tensor, recv_lengths, send_lengths)
        return self._post(f"all_to_all_single({dtype_name(tensor.dtype)})", rounds, [tensor], [output], opts)

    # torch 2.11 and earlier call the methods by these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    reduce = _unsupported("reduce")
    alltoall = _unsupported("all_to_all of lists; all_to_all_single takes uneven splits")
    allreduce_coalesced = _unsupported("all_reduce_coalesced")
    allgather_coalesced = _unsupported("all_gather_coalesced")
    all_gather_single_coalesced = _unsupported("all_gather_single_coalesced")
    allgather_into_tensor_coalesced = _unsupported("allgather_into_tensor_coalesced")
    reduce_scatter_single_coalesced = _unsupported("reduce_scatter_single_coalesced")
    reduce_scatter_tensor_coalesced = _unsupported("reduce_scatter_tensor_coalesced")
    monitored_barrier = _unsupported("monitored_barrier; barrier names the ranks that are missing")
    split_group = _unsupported("split_group; use new_group")
    merge_remote_group = _unsupported("merge_remote_group")

    def _start_coalescing(self, device: torch.device) -> None:
        """torch 2.6 calls this before a `batch_isend_irecv` of CUDA tensors, and `_end_coalescing` after."""
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or [], None
        return Work(self._progress, batch, self._kept)

    def _get_backend(self, device: torch.device) -> Any:
        """torch reads the `supports_` flags from the object that this returns."""
        return self

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def stats(self) -> dict[str, Any]:
        """Returns the statistics of the group's endpoint."""
        return self._membership.endpoint.stats()

    def shutdown(self) -> None:
        """Gives unfinished calls a second, fails the rest, and closes the endpoint."""
        self._progress.close()
        self._algorithms.scratch.clear()
        self._kept.clear()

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
    return ProcessGroup(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )
