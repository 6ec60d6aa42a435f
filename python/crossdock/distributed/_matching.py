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

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put(self, key: Key, item: Item) -> None:
        self._queues.setdefault(key, deque()).append((next(self._arrivals), item))

    def peek(self, key: Key) -> Item | None:
        """Returns the oldest item under the key, or None."""
        queue = self._queues.get(key)
        return queue[0][1] if queue else None

    def take(self, key: Key) -> Item | None:
        """Removes and returns the oldest item under the key, or returns None."""
        if (queue := self._queues.get(key)) is None:
            return None
        _, item = queue.popleft()
        if not queue:
            del self._queues[key]
        return item

    def take_oldest(self, keys: Iterable[Key]) -> Item | None:
        """Removes and returns the oldest item under any of the keys, or returns None."""
        queues, oldest = self._queues, None
        for key in keys:
            if key in queues and (oldest is None or queues[key][0][0] < queues[oldest][0][0]):
                oldest = key
        return None if oldest is None else self.take(oldest)

    def clear(self) -> None:
        self._queues.clear()
