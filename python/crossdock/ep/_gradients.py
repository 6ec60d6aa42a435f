"""The calls of a backward pass. That of a dispatch is a combine, and that of a combine is a dispatch.

Each function sends, and returns the function that receives two tensors. One that isn't wanted is empty.
With `wait`, the calls are over on return, and that function only hands their results over.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

import crossdock
from crossdock._native import Gradient
from crossdock._runtime.tensors import require_tensor
from crossdock.ep._calls import Dispatch, Received, combine
from crossdock.ep._exchange import Exchange
from crossdock.ep._halves import free_call_slot, on_current_stream, receive_all
from crossdock.ep._handle import DispatchRecord
from crossdock.ep._rounds import MergedRecord

Result = TypeVar("Result")
Receive = Callable[[], tuple[torch.Tensor, torch.Tensor]]


def send_rows_gradient(
    exchange: Exchange,
    record: DispatchRecord,
    of_rows: torch.Tensor | None,
    of_weights: torch.Tensor | None,
    wait: bool,
) -> Receive:
    """Receives the gradients of the tokens and of the weights that were dispatched.

    `of_weights` has a value for each row with `expand`, and otherwise one for each row and k.
    """
    communicator, model = exchange.communicator, exchange.model

    def send(rows: torch.Tensor | None, gradient: Gradient) -> Callable[[], torch.Tensor]:
        if rows is None:
            return partial(communicator.empty, torch.float32, 0)
        send_sums = partial(combine, weighted=False, gradient=gradient)
        if isinstance(record, MergedRecord):
            return exchange.sum_rounds(rows, record, send_sums)
        free_call_slot(communicator)
        return _received_if(wait, send_sums(communicator, rows, record, single_phase=wait))

    if of_rows is not None:
        shape = record.rows, model.hidden
        require_tensor("the gradient of the rows", of_rows, shape, (model.dtype,), communicator.device)
    if of_weights is not None:
        require_tensor("the gradient of the rows' weights", of_weights, of_weights.shape, (torch.float32,))
        entries = _entries_by_row(exchange, record)
        of_weights = (of_weights[:, None] if record.routing.expand else of_weights).where(entries, 0)
    # The larger call goes last, so that it is the one that may stay in flight.
    weights = send(of_weights, Gradient.OF_WEIGHTS)
    tokens = send(of_rows, Gradient.OF_TOKENS)

    def receive() -> tuple[torch.Tensor, torch.Tensor]:
        weights_grad = weights()
        return tokens(), weights_grad

    return receive


def send_output_gradient(
    exchange: Exchange, record: DispatchRecord, of_output: torch.Tensor, weighted: bool, wait: bool
) -> Receive:
    """Receives the gradient of each row's token and, if `weighted`, each row's weight.

    Both are zero for a row that is not valid.
    """
    communicator, model = exchange.communicator, exchange.model
    shape = record.tokens, model.output_hidden
    require_tensor("the gradient of the output", of_output, shape, (model.dtype,), communicator.device)
    if not isinstance(record, MergedRecord):
        return _send_to_experts(exchange, record, of_output, weighted, wait)
    receive_all(communicator)
    record.use_current_stream(communicator)
    rounds = zip(record.rounds, record.split_tokens(of_output), strict=True)
    rows, weights = zip(
        *(_send_to_experts(exchange, one, part, weighted, True)() for one, part in rounds), strict=True
    )
    merged = record.merge_rows(rows), record.merge_rows(weights) if weighted else weights[0]
    return lambda: (on_current_stream(communicator, merged[0]), on_current_stream(communicator, merged[1]))


def _send_to_experts(
    exchange: Exchange, record: DispatchRecord, of_output: torch.Tensor, weighted: bool, wait: bool
) -> Receive:
    """Dispatches with the ids and weights that the forward pass has recorded."""
    communicator = exchange.communicator
    free_call_slot(communicator)
    communicator.use_current_stream(record)
    handle = communicator.view_handle(record)
    # The rows are known, so the host need not wait. But only an exact call lets peers store them in place.
    exact = record.exact and wait
    sent = Dispatch(
        communicator,
        record.routing,
        of_output,
        handle.own_experts,
        handle.own_weights,
        exact=exact,
        single_phase=wait,
        rows=None if exact else record.rows,
        row_weights=weighted,
        forward=record,
    )
    return partial(_receive_at_experts, exchange, record, _received_if(wait, sent.receive), weighted)


def _received_if(wait: bool, receive: Callable[[], Result]) -> Callable[[], Result]:
    if not wait:
        return receive
    result = receive()
    return lambda: result


def _receive_at_experts(
    exchange: Exchange, record: DispatchRecord, receive: Callable[[], Received], weighted: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    communicator, received = exchange.communicator, receive()
    if communicator.mask_failures and not torch.equal(
        *(communicator.view_handle(each).tokens_per_rank for each in (record, received.record))
    ):
        raise crossdock.Error("a rank has been masked since the forward pass, so its rows are missing")
    rows, weights = received.tokens, received.topk_weights if weighted else None
    if not record.exact:
        is_valid = _entries_by_row(exchange, record).any(1)
        rows = rows.where(is_valid[:, None], 0)
        weights = None if weights is None else weights.where(is_valid, 0)
    return rows, communicator.empty(torch.float32, 0) if weights is None else weights


def _entries_by_row(exchange: Exchange, record: DispatchRecord) -> torch.Tensor:
    if isinstance(record, MergedRecord):
        return record.merge_rows([_entries_by_row(exchange, one) for one in record.rounds])
    exchange.communicator.use_current_stream(record)
    return exchange.communicator.view_handle(record).entries_by_row()
