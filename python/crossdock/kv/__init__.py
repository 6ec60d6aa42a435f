"""Hands a request's KV cache from a prefill instance to a decode instance, whatever their layouts.

docs/kv.md is the manual, and docs/internals/hand-offs.md explains the modules.
"""

from crossdock.kv._cache import Blocks, Cache, Split, State
from crossdock.kv._counterpart import Counterpart
from crossdock.kv._errors import Aborted, BlocksInUse, Corrupted, Expired, Gone, Mismatch
from crossdock.kv._handoff import HandOff, Outgoing
from crossdock.kv._layout import heads_of
from crossdock.kv._worker import Worker

__all__ = [
    "Aborted",
    "Blocks",
    "BlocksInUse",
    "Cache",
    "Corrupted",
    "Counterpart",
    "Expired",
    "Gone",
    "HandOff",
    "Mismatch",
    "Outgoing",
    "Split",
    "State",
    "Worker",
    "heads_of",
]
