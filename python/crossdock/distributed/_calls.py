"""Checks the arguments of each call, and pairs the call's description with its algorithm."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from crossdock._runtime.tensors import dtype_name
from crossdock.distributed._algorithms import Algorithms
from crossdock.distributed._checks import (
    checked,
    checked_tag,
    require_length,
    require_own_block,
    split_lengths,
)
from crossdock.distributed._operation import ANY_RANK, Call, Rounds
from crossdock.distributed._reductions import reduction_for
from crossdock.distributed._sparse import all_reduce_sparse

# In a coalesced all_reduce, tensors of up to this size are packed into one, which saves them their messages.
_PACKED_BYTES = 256 << 10


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel():,} x {dtype_name(tensor.dtype)}"


def _describe_tagged(tensor: Tensor, tag: int) -> str:
    """The description that a send and its receive share."""
    return f"send/recv({_describe(tensor)}, tag {tag})"


def _digest(value: object) -> str:
    """Stands in a description for a list that may be long."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _describe_each(tensors: Sequence[Tensor]) -> str:
    """Describes a tensor for each rank. A rank that relays blocks must agree on the size of each."""
    lengths = [tensor.numel() for tensor in tensors]
    if min(lengths) == max(lengths):
        return _describe(tensors[0])
    return f"{dtype_name(tensors[0].dtype)}, uneven lengths {_digest(lengths)}"


def _in_turn(algorithms: Iterable[Rounds]) -> Rounds:
    for rounds in algorithms:
        yield from rounds


def coalesced(name: str, calls: Sequence[Call], algorithms: Iterable[Rounds] | None = None) -> Call:
    """Makes one call of several. It runs their algorithms in turn, or else those that are given."""
    inputs = [tensor for call in calls for tensor in call.inputs]
    outputs = [tensor for call in calls for tensor in call.outputs]
    if len(devices := {str(tensor.device) for tensor in outputs}) > 1:
        raise ValueError(f"a coalesced {name} needs one device, and has {' and '.join(sorted(devices))}")
    texts = [call.text for call in calls]
    text = texts[0] if len(texts) == 1 else f"coalesced {name}({len(texts)} tensors, {_digest(texts)})"
    return Call(name, text, _in_turn(algorithms or [call.rounds for call in calls]), inputs, outputs)


class Calls:
    """Makes the calls of one rank. A method that raises has changed nothing."""

    def __init__(self, rank: int, size: int, name_ranks: Callable[[Iterable[int]], str]) -> None:
        self._rank, self._size, self._name_ranks = rank, size, name_ranks
        self.algorithms = Algorithms(rank, size)

    def _require_rank(self, call: str, rank: int) -> None:
        if not 0 <= rank < self._size:
            raise ValueError(f"{call} names rank {rank} of a group of {self._size}")

    def _require_each(self, call: str, tensors: Sequence[Any]) -> None:
        if len(tensors) != self._size:
            raise ValueError(f"{call} needs a tensor for each of {self._size} ranks, and has {len(tensors)}")

    def send(self, tensor: Tensor, rank: int, tag: int) -> Call:
        self._require_rank("send", rank)
        inputs, _ = checked("send", (tensor,), ())
        text = _describe_tagged(tensor, tag := checked_tag(tag))
        return Call("send", text, self.algorithms.send(inputs[0], rank), inputs, [], tag)

    def recv(self, tensor: Tensor, rank: int | None, tag: int) -> Call:
        """With no rank, the call receives from any."""
        if rank is None:
            rank = ANY_RANK
        else:
            self._require_rank("recv", rank)
        _, outputs = checked("recv", (), (tensor,))
        text = _describe_tagged(tensor, tag := checked_tag(tag))
        return Call("recv", text, self.algorithms.recv(outputs[0], rank), [], outputs, tag)

    def barrier(self, text: str = "barrier") -> Call:
        return Call("barrier", text, self.algorithms.routing.barrier(), [], [])

    def monitored_barrier(self) -> Call:
        name = "monitored_barrier"
        return Call(name, name, self.algorithms.routing.monitored_barrier(), [], [])

    def _at_root(
        self, call: str, tensor: Tensor, root: int, root_writes: bool
    ) -> tuple[list[Tensor], Tensor]:
        """Checks a tensor that either the root or the others write to. Returns the inputs and the tensor."""
        self._require_rank(call, root)
        if (root == self._rank) == root_writes:
            return [], checked(call, [], [tensor])[1][0]
        inputs, _ = checked(call, [tensor], [])
        return inputs, inputs[0]

    def broadcast(self, tensor: Tensor, root: int) -> Call:
        inputs, tensor = self._at_root("broadcast", tensor, root, root_writes=False)
        text = f"broadcast({_describe(tensor)}, from {self._name_ranks([root])})"
        return Call("broadcast", text, self.algorithms.broadcast(tensor, root), inputs, [tensor])

    def reduce(self, tensor: Tensor, root: int, op: Any) -> Call:
        inputs, tensor = self._at_root("reduce", tensor, root, root_writes=True)
        reduction = reduction_for("reduce", op, tensor.dtype)
        text = f"reduce({_describe(tensor)}, {reduction.name}, to {self._name_ranks([root])})"
        return Call("reduce", text, self.algorithms.reduce(tensor, root, reduction), inputs, [tensor])

    def all_reduce(self, tensor: Tensor, op: Any) -> Call:
        _, (tensor,) = checked("all_reduce", (), (tensor,))
        reduction = reduction_for("all_reduce", op, tensor.dtype)
        text = f"all_reduce({_describe(tensor)}, {reduction.name})"
        return Call("all_reduce", text, self.algorithms.all_reduce(tensor, reduction), [], [tensor])

    def sparse_all_reduce(self, tensor: Tensor, op: Any) -> Call:
        name = "sparse_all_reduce"
        if (reduction := reduction_for("all_reduce", op, tensor.dtype)).name != "SUM":
            raise NotImplementedError(f"crossdock has no all_reduce of sparse tensors with {reduction.name}")
        inputs = [checked(name, [part], [])[0][0] for part in (tensor._values(), tensor._indices())]
        text = f"{name}({list(tensor.shape)}, {tensor.sparse_dim()} sparse axes, {dtype_name(tensor.dtype)})"
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        return Call(
            name, text, all_reduce_sparse(self.algorithms, self._size, tensor, stream), inputs, [tensor]
        )

    def all_reduce_coalesced(self, tensors: Sequence[Tensor], op: Any) -> Call:
        calls = [self.all_reduce(tensor, op) for tensor in tensors]
        algorithms: list[Rounds] = []
        small: dict[torch.dtype, list[Tensor]] = {}
        for call in calls:
            if (tensor := call.outputs[0]).nbytes <= _PACKED_BYTES and len(calls) > 1:
                small.setdefault(tensor.dtype, []).append(tensor)
            else:
                algorithms.append(call.rounds)
        reduction = partial(reduction_for, "all_reduce", op)
        algorithms += [self.algorithms.all_reduce_together(small[dtype], reduction(dtype)) for dtype in small]
        return coalesced("all_reduce", calls, algorithms)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> Call:
        self._require_each("all_gather", outputs)
        (tensor,), outputs = checked("all_gather", [tensor], outputs)
        require_length("this rank's output of all_gather", outputs[self._rank], tensor.numel())
        text = f"all_gather({_describe_each(outputs)})"
        return Call("all_gather", text, self.algorithms.gather(outputs, tensor, None), [tensor], outputs)

    def all_gather_coalesced(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> Call:
        """`outputs` has a list for each rank, with a tensor for each input."""
        self._require_each("all_gather_coalesced", outputs)
        if any(len(each) != len(inputs) for each in outputs):
            raise ValueError(f"each output list of all_gather_coalesced must have {len(inputs)} tensors")
        calls = [self.all_gather([each[index] for each in outputs], own) for index, own in enumerate(inputs)]
        return coalesced("all_gather", calls)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> Call:
        (tensor,), (output,) = checked("all_gather_into_tensor", [tensor], [output])
        require_length("the output of all_gather_into_tensor", output, self._size * tensor.numel())
        rounds = self.algorithms.all_gather_single(output, tensor)
        return Call("all_gather", f"all_gather({_describe(tensor)})", rounds, [tensor], [output])

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Call:
        self._require_rank("gather", root)
        if root == self._rank:
            self._require_each("gather", outputs)
        (tensor,), outputs = checked("gather", [tensor], outputs if root == self._rank else [])
        for output in outputs:
            require_length("each output of gather", output, tensor.numel())
        text = f"gather({_describe(tensor)}, to {self._name_ranks([root])})"
        return Call("gather", text, self.algorithms.gather(outputs, tensor, root), [tensor], outputs)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Call:
        self._require_rank("scatter", root)
        if root == self._rank:
            self._require_each("scatter", inputs)
        inputs, (output,) = checked("scatter", inputs if root == self._rank else [], [output])
        for tensor in inputs:
            require_length("each input of scatter", tensor, output.numel())
        text = f"scatter({_describe(output)}, from {self._name_ranks([root])})"
        return Call("scatter", text, self.algorithms.scatter(output, inputs, root), inputs, [output])

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> Call:
        name = "reduce_scatter"
        self._require_each(name, inputs)
        inputs, (output,) = checked(name, inputs, [output])
        require_length("the output of reduce_scatter", output, inputs[self._rank].numel())
        reduction = reduction_for(name, op, output.dtype)
        text = f"{name}({_describe_each(inputs)}, {reduction.name})"
        return Call(name, text, self.algorithms.reduce_scatter(output, inputs, reduction), inputs, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: Any) -> Call:
        (tensor,), (output,) = checked("reduce_scatter_tensor", [tensor], [output])
        require_length("the input of reduce_scatter_tensor", tensor, self._size * output.numel())
        reduction = reduction_for("reduce_scatter_tensor", op, output.dtype)
        text = f"reduce_scatter({_describe(output)}, {reduction.name})"
        rounds = self.algorithms.reduce_scatter_single(output, tensor, reduction)
        return Call("reduce_scatter", text, rounds, [tensor], [output])

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
        name = "all_to_all"
        self._require_each(name, outputs)
        self._require_each(name, inputs)
        inputs, outputs = checked(name, inputs, outputs)
        require_own_block(name, inputs[self._rank].numel(), outputs[self._rank].numel())
        text = f"{name}({dtype_name(inputs[0].dtype)})"
        return Call(name, text, self.algorithms.all_to_all(outputs, inputs), inputs, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int] | None,
        input_splits: Sequence[int] | None,
    ) -> Call:
        name = "all_to_all_single"
        (tensor,), (output,) = checked(name, [tensor], [output])
        recv_lengths = split_lengths("output", output, output_splits, self._size)
        send_lengths = split_lengths("input", tensor, input_splits, self._size)
        require_own_block(name, send_lengths[self._rank], recv_lengths[self._rank])
        rounds = self.algorithms.all_to_all_single(output, tensor, recv_lengths, send_lengths)
        return Call("all_to_all", f"{name}({dtype_name(tensor.dtype)})", rounds, [tensor], [output])
