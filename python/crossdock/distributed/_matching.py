"""The queues that match messages with receives: by sender and tag, and then in order of arrival."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Key = tuple[int, int | None]  # A rank and a tag. A collective's tag is None.


class MatchQueues(Generic[Item]):
    """One first-in, first-out queue for each rank and tag."""

    def __init__(self) -> None:
        self._queues: dict[Key, deque[tuple[int, Item]]] = {}
        self._arrivals = itertools.count()

    def put(self, key: Key, item: Item) -> None:
        self._queues.setdefault(key, deque()).append((next(self._arrivals), item))

    def take(self, keys: Iterable[Key]) -> Item | None:
        """Removes and returns the oldest item under any of the keys, or returns None."""
        queues = self._queues
        heads = [(queues[key][0][0], key) for key in keys if key in queues]
        if not heads:
            return None
        _, key = min(heads)
        _, item = queues[key].popleft()
        if not queues[key]:
            del queues[key]
        return item

    def clear(self) -> None:
        self._queues.clear()
