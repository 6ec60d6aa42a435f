"""vLLM's cache groups as the scheduler sees them, and where a request's tokens lie in them."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from crossdock.connectors.vllm._messages import Place, Places

NULL_BLOCK = 0  # vLLM puts this id in a block table where it keeps no block.

Tables = Sequence[list[int]]  # A request's block table in each group.


class Kind(enum.Enum):
    FULL = enum.auto()  # Attention over all tokens.
    WINDOW = enum.auto()  # Attention over recent tokens. Older blocks are dropped.
    STATE = enum.auto()  # A recurrent state, which is valid only for one exact number of tokens.


class Group(NamedTuple):
    kind: Kind
    block_tokens: int

    def place(self, table: list[int], start: int, stop: int) -> Place:
        """Where those of the tokens from `start` up to `stop` lie that the group keeps."""
        count = -(-stop // self.block_tokens)
        if len(table) < count or (self.kind is not Kind.WINDOW and table[count - 1] == NULL_BLOCK):
            raise ValueError(f"vLLM has given it no block for token {stop - 1}")
        table = table[:count]
        if self.kind is Kind.STATE:
            return Place(table[-1:])
        if NULL_BLOCK in table:
            start = max(start, (count - table[::-1].index(NULL_BLOCK)) * self.block_tokens)
        return Place(table, min(start, stop), stop)


class Pool(Protocol):
    """The scheduler's blocks."""

    def tables(self, request: str) -> Tables: ...

    def dropped_tokens(self, group: int, tokens: int) -> int:
        """How many of a request's first tokens a group no longer needs, once `tokens` are computed."""

    def pin(self, places: Places) -> None:
        """Keeps blocks from being reused, whatever becomes of their request."""

    def unpin(self, places: Places) -> None: ...
