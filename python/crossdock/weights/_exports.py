"""The tickets of a rank's offers. Memory that was offered may be written again only once it is fenced."""

import contextlib
from typing import Any

from crossdock._native import Endpoint, Timeout, Transfer, wait

# How long a revoke may hold up its caller, where other memory will do as well.
_FENCE_SECONDS = 1.0


class Exports:
    """Use it under its owner's lock."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._unfenced: dict[bytes, Transfer] = {}

    def export(self, span: Any) -> bytes:
        """The caller has waited for its own GPU work on the memory."""
        return self._endpoint.export(span, "r", after=False)

    def revoke(self, tickets: list[bytes], *, insist: bool = False) -> bool:
        """Returns whether the tickets are fenced. A frozen holder can prevent that.

        With `insist`, it waits for the endpoint's timeout, and raises Timeout instead.
        """
        for ticket, transfer in list(self._unfenced.items()):
            if transfer.done():
                del self._unfenced[ticket]
                if transfer.error:
                    self._unfenced[ticket] = self._endpoint.revoke(ticket, wait=False)
        for ticket in tickets:
            if ticket not in self._unfenced:
                self._unfenced[ticket] = self._endpoint.revoke(ticket, wait=False)
        if insist:
            for ticket in tickets:
                self._endpoint.revoke(ticket)
            return True
        ended, pending = wait([self._unfenced[ticket] for ticket in tickets], _FENCE_SECONDS)
        return not pending and not any(transfer.error for transfer in ended)

    def close(self, tickets: list[bytes]) -> None:
        """Revokes the last tickets. The endpoint keeps alive any memory that it can't fence."""
        if not self._endpoint.closed:
            with contextlib.suppress(Timeout):
                self.revoke([*tickets, *self._unfenced], insist=True)
        self._unfenced.clear()
