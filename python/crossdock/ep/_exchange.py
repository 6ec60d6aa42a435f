"""The dispatches and combines of an `ExpertGroup`, without autograd. The operators are built on these."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from crossdock._native import SCALE_CHANNELS, Fp8Mode
from crossdock._runtime.tensors import require_tensor
from crossdock.ep._all_gather import all_gather_number
from crossdock.ep._calls import Dispatch, Received, combine
from crossdock.ep._communicator import Communicator
from crossdock.ep._halves import free_call_slot, on_current_stream, receive_all
from crossdock.ep._handle import DispatchRecord, Routing
from crossdock.ep._kernels import map_to_slots
from crossdock.ep._quantized import PairFormat, bytes_of, sendable, split_quantized
from crossdock.ep._rounds import MergedRecord, merge

ID_DTYPES = torch.int64, torch.int32
FLOAT_DTYPES = torch.float32, torch.bfloat16, torch.float16

# A batch is the tokens, their ids, their weights and their scales.
_Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, Exchange]" = weakref.WeakValueDictionary()


class Model(NamedTuple):
    """What a group's calls have in common beyond their routing, which counts slots and not experts."""

    num_experts: int
    hidden: int
    output_hidden: int
    dtype: torch.dtype
    fp8: bool


class Exchange:
    """Serves one membership of a communicator. Each `send_*` returns the function that receives.

    With `wait`, that function must be called at once.
    """

    def __init__(self, communicator: Communicator, routing: Routing, model: Model) -> None:
        self.communicator, self.membership = communicator, communicator.membership
        self.routing, self.model = routing, model
        self._has_spare_slots = routing.num_experts > model.num_experts
        self._number = next(_numbers)
        _by_number[self._number] = self

    def new_key(self) -> torch.Tensor:
        """A tensor that names this to the operators. A compiled graph takes it as an input, and so serves
        every group of one shape, before and after a rejoin."""
        with torch.inference_mode(False):
            key = torch.tensor([self._number], device="cpu")
        vars(key)["_crossdock_exchange"] = self  # A backward pass may come after the group has been dropped.
        return key

    @staticmethod
    def named_by(key: torch.Tensor) -> "Exchange":
        if (exchange := _by_number.get(int(key))) is None:
            raise ValueError("the call is stale: its dispatch is from before rejoin()")
        return exchange

    def retire(self) -> None:
        _by_number.pop(self._number, None)

    def all_gather(self, number: int) -> dict[int, int]:
        receive_all(self.communicator)
        return all_gather_number(self.communicator, self.routing, number)

    def check_tokens(
        self, x: torch.Tensor, scales: torch.Tensor | None, topk_idx: torch.Tensor, topk_weights: torch.Tensor
    ) -> None:
        device = self.communicator.device
        if scales is None:
            require_tensor("x", x, (None, self.model.hidden), (self.model.dtype,), device)
        else:
            split_quantized((x, scales), device)
        shape = x.shape[0], self.routing.top_k
        require_tensor("topk_idx", topk_idx, shape, ID_DTYPES, device)
        require_tensor("topk_weights", topk_weights, shape, FLOAT_DTYPES, device)

    def check_results(self, results: torch.Tensor, rows: int) -> None:
        shape = rows, self.model.output_hidden
        require_tensor("expert_output", results, shape, (self.model.dtype,), self.communicator.device)

    def send_tokens(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor,
        table: torch.Tensor | None,
        exact: bool,
        wait: bool,
        row_weights: bool,
        rows: int | None = None,
        may_hold_input: bool = False,
    ) -> Callable[[], Received]:
        """`table` is that of a placement. `rows` is how many the outputs hold, if the call is not exact."""
        self._before_forward_call()
        if table is not None or self._has_spare_slots:
            ids = self._slots_of(ids, table)
        fp8, pair = Fp8Mode.NONE, None
        if scales is not None:
            x, scales, pair = self._sendable(x, scales)
        elif self.model.fp8:
            fp8 = Fp8Mode.FLOAT_SCALES
        overflows = exact and x.shape[0] > self.routing.max_tokens
        receive: Callable[[], Received] = Dispatch(
            self.communicator,
            self.routing,
            x,
            ids,
            weights,
            exact=exact,
            single_phase=wait,
            fp8=fp8,
            input_scales=scales,
            rows=rows,
            may_overflow=overflows,
            row_weights=row_weights,
            may_hold_input=may_hold_input,
        ).receive
        if exact:
            unsent = (x, ids, weights, scales) if overflows else None
            if unsent and not wait:  # The caller may change its tensors before it waits.
                unsent = x.clone(), ids.clone(), weights.clone(), None if scales is None else scales.clone()
            receive = partial(self._receive_rounds, receive, unsent, fp8, row_weights)
        return receive if pair is None else partial(_receive_pair, receive, pair)

    def send_results(
        self,
        results: torch.Tensor,
        record: DispatchRecord,
        weighted: bool,
        wait: bool,
        may_hold_input: bool = False,
    ) -> Callable[[], torch.Tensor]:
        self._before_forward_call()
        if isinstance(record, MergedRecord):
            return self.sum_rounds(results, record, partial(combine, weighted=weighted))
        return combine(
            self.communicator,
            results,
            record,
            weighted=weighted,
            single_phase=wait,
            may_hold_input=may_hold_input,
        )

    def sum_rounds(
        self, rows: torch.Tensor, record: MergedRecord, send: Callable[..., Callable[[], torch.Tensor]]
    ) -> Callable[[], torch.Tensor]:
        """Combines each round in turn, with `send` standing for `combine`. All are over on return."""
        receive_all(self.communicator)
        record.use_current_stream(self.communicator)
        sums = self.communicator.empty(rows.dtype, record.tokens, rows.shape[1])
        for index, (one, out) in enumerate(zip(record.rounds, record.split_tokens(sums), strict=True)):
            send(self.communicator, record.rows_of(index, rows), one, single_phase=True, out=out)()
        return partial(on_current_stream, self.communicator, sums)

    def _before_forward_call(self) -> None:
        receive_all(self.communicator, only_gradients=True)
        if torch._C._current_graph_task_id() != -1:  # A checkpoint is recomputing.
            free_call_slot(self.communicator)

    def _receive_rounds(
        self, receive: Callable[[], Received], unsent: _Batch | None, fp8: Fp8Mode, row_weights: bool
    ) -> Received:
        """A rank with too many tokens has sent none, and has told all ranks. It sends them in more rounds."""
        first = receive()
        if not first.overflowed:
            return first
        communicator, most = self.communicator, self.routing.max_tokens
        first.record.tokens = 0 if unsent else first.record.tokens
        if unsent is None:
            no_ids = communicator.empty(torch.int64, 0, self.routing.top_k)
            if fp8:
                unsent = communicator.empty(self.model.dtype, 0, self.model.hidden), no_ids, no_ids, None
            else:
                unsent = first.tokens[:0], no_ids, no_ids, None if first.scales is None else first.scales[:0]
        x, ids, weights, scales = unsent
        parts = [first]
        for start in range(0, max(self.all_gather(len(x)).values()), most):
            part = slice(start, start + most)
            sent = Dispatch(
                communicator,
                self.routing,
                x[part],
                ids[part],
                weights[part],
                exact=True,
                single_phase=True,
                fp8=fp8,
                input_scales=None if scales is None else scales[part],
                row_weights=row_weights,
                forward=first.record,  # Ranks in the rounds of different dispatches fail the group.
            )
            parts.append(sent.receive())
        return merge(communicator, parts)

    def _slots_of(self, ids: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
        """Refuses the ids of no expert. On a GPU, they become a slot that the kernel refuses."""
        experts = self.model.num_experts
        if not ids.is_cuda:
            for token, k in ((ids < -1) | (ids >= experts)).nonzero()[:1].tolist():
                raise ValueError(
                    f"token {token} has the expert id {int(ids[token, k])}, outside -1 to {experts - 1}"
                )
        if table is not None:
            return map_to_slots(ids, table, experts, self.communicator.rank)
        return ids.where(ids < experts, self.routing.num_experts) if ids.is_cuda else ids

    def _sendable(
        self, rows: torch.Tensor, scales: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, PairFormat | None]:
        """Returns the pair as the engine takes it, and its format if that has changed it."""
        if scales.shape[1] * scales.itemsize > 4 * (self.model.hidden // SCALE_CHANNELS + 1):
            # The buffers have no room for so many scales beside the rows, so they go in the rows.
            return torch.cat([bytes_of(rows), bytes_of(scales)], 1), None, PairFormat.of(rows, scales)
        return sendable(rows, scales)


def _receive_pair(receive: Callable[[], Received], pair: PairFormat) -> Received:
    received = receive()
    if received.scales is None:
        received.tokens, received.scales = pair.split(received.tokens)
    else:
        received.tokens, scales = pair.restore(received.tokens, received.scales)
        received.scales = bytes_of(scales).contiguous().view(scales.dtype)
    return received
