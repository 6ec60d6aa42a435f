"""The group behind a buffer. DeepEP's constructors don't know the calls' shapes, so the calls size it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import crossdock
from crossdock._runtime.tensors import require_tensor
from crossdock.deep_ep._bootstrap import Bootstrap
from crossdock.ep._lowlevel import (
    Capacity,
    Communicator,
    Dispatch,
    DispatchRecord,
    Received,
    barrier,
    is_timeout_set,
    options_for,
)

DEFAULT_TIMEOUT = 100.0  # In seconds, as in DeepEP.


class ResizableGroup:
    """Makes a `Communicator` at the first call, and a larger one whenever a call doesn't fit."""

    def __init__(
        self, bootstrap: Bootstrap, timeout: float | None = None, mask_failures: bool = False
    ) -> None:
        self._bootstrap, self._mask_failures = bootstrap, mask_failures
        self._waits_for_late_ranks = not is_timeout_set(timeout)
        self._timeout = DEFAULT_TIMEOUT if self._waits_for_late_ranks else timeout
        self.communicator: Communicator | None = None
        self.capacity = Capacity(0, 0, 0)
        self.after_growth: Callable[[Communicator], None] | None = None
        # The `tokens` of each capacity that the group outgrew while some rank had a CUDA graph.
        self.captured_tokens: set[int] = set()
        self._outgrown_memberships: set[object] = set()
        self._destroyed = False

    def fit(self, capacity: Capacity, device: torch.device) -> Communicator:
        """Grows if it must. All ranks must ask for the same capacity, so that all grow together."""
        if self.communicator is None or any(
            wanted > present for wanted, present in zip(capacity, self.capacity, strict=True)
        ):
            return self.grow(capacity, device)
        return self.on(device)

    def on(self, device: torch.device) -> Communicator:
        """The current communicator, which must be on that device."""
        self._require_open()
        if self.communicator is None or self.communicator.device != device:
            raise ValueError(f"the tensors are on {device}, and this buffer has dispatched none there")
        return self.communicator

    def grow(self, capacity: Capacity, device: torch.device) -> Communicator:
        """Collective. Ranks may ask for different capacities, and all get the largest of each field."""
        self._require_open()
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "the buffer must be set up for this shape first: make the call once before capturing it"
            )
        state = (False, False) if self.communicator is None else self._agree_to_grow(self.on(device))
        requests = self._bootstrap.exchange([*capacity, *state], device)
        *sizes, captured, in_flight = map(max, zip(*requests, strict=True))
        capacity = Capacity(*map(max, sizes, self.capacity))
        if captured and in_flight:
            raise ValueError(
                "a buffer that has been captured in a graph can't grow while a call is in flight: "
                "call the hook first, on every rank"
            )

        if self.communicator is not None:
            self._outgrown_memberships.add(self.communicator.membership)
        all_gather, options = self._bootstrap.all_gather(device), self._options(capacity, device)
        if self.communicator is not None and captured:
            # A rejoin keeps the graphs valid, where a new communicator would not.
            self.captured_tokens.add(self.capacity.tokens)
            self.communicator.rejoin(all_gather, options)
        else:
            # Drop the old communicator first. Making the new one then closes it, unless a hook holds it.
            self.communicator = None
            self.communicator = Communicator(all_gather, options, device)
        self.capacity = capacity
        if self.after_growth:
            self.after_growth(self.communicator)
        return self.communicator

    def adopt(self, record: DispatchRecord) -> DispatchRecord:
        """Makes the record of a dispatch from before a growth valid for the current communicator.

        That is safe because the record's handle holds everything that a combine needs.
        """
        communicator = self.on(record.handle.device)
        if record.membership in self._outgrown_memberships:
            return replace(record, membership=communicator.membership)
        if record.membership is not communicator.membership:
            raise ValueError("the handle is another buffer's, or from before its masks were cleaned")
        return record

    def dispatch_again(
        self,
        record: DispatchRecord,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        weights: torch.Tensor | None,
        sms: int,
    ) -> Received:
        """Sends new rows with an earlier routing. The sizes are known, so nothing waits for the device."""
        require_tensor("x", rows, (record.tokens, None), None, record.handle.device)
        self.adopt(record)
        communicator = self.fit(Capacity.for_rows(rows, scales), rows.device)
        communicator.use_current_stream(record)
        experts = communicator.view_handle(record).own_experts
        return Dispatch(
            communicator,
            record.routing,
            rows,
            experts,
            weights,
            exact=False,
            single_phase=True,
            input_scales=scales,
            rows=record.rows,
            row_weights=weights is not None,
            keep_remote_weights=True,
            sms=sms,
        ).receive()

    def destroy(self) -> None:
        self._destroyed, communicator, self.communicator = True, self.communicator, None
        if communicator is not None:
            communicator.close()

    @staticmethod
    def _agree_to_grow(communicator: Communicator) -> tuple[bool, bool]:
        """Returns whether this rank has captured a call, and whether it has a call in flight.

        The barrier runs in the group and not in the bootstrap. If only some ranks want to grow, all ranks
        then get an error, instead of those few waiting for the rest.
        """
        barrier(communicator, torch.uint8, exact=True)
        info = communicator.info()
        if info["masked"]:
            raise crossdock.Error(
                f"the buffer can't grow for this call while rank {info['masked'][0]} is masked: "
                "make the largest call first"
            )
        return communicator.has_captured, info["in_flight"]

    def _options(self, capacity: Capacity, device: torch.device) -> Any:
        # With masks, only cleaning them waits for a late rank, and as long as any collective set-up does.
        waits_for_late_ranks = self._waits_for_late_ranks or self._mask_failures
        return options_for(
            capacity,
            self._bootstrap.rank,
            device,
            mask_failures=self._mask_failures,
            timeout=self._timeout,
            late_timeout=self._bootstrap.timeout(device) if waits_for_late_ranks else None,
        )

    def _require_open(self) -> None:
        if self._destroyed:
            raise ValueError("the buffer has been destroyed")
