"""Pairs messages with receives, by sender and tag, and otherwise in order."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Key = tuple[int, int | None]  # a rank and a tag


class MatchQueues(Generic[Item]):
    def __init__(self) -> None:
        self._queues: dict[Key, deque[tuple[int, Item]]] = {}
        self._order = itertools.count()

    def put(self, key: Key, item: Item) -> None:
        self._queues.setdefault(key, deque()).append((next(self._order), item))

    def take(self, keys: Iterable[Key]) -> Item | None:
        """The oldest under any of the keys."""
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
