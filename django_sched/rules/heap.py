"""A min-heap whose entries can be moved."""

import heapq
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Any)
K = TypeVar("K", bound=Any)


class IndexedHeap(Generic[T, K]):
    """A min-heap of items by key, in which an item can be moved or removed."""

    def __init__(self) -> None:
        self._keys: dict[T, K] = {}
        self._heap: list[tuple[K, T]] = []

    def __len__(self) -> int:
        return len(self._keys)

    def put(self, item: T, key: K) -> None:
        if self._keys.get(item) == key:
            return
        self._keys[item] = key
        heapq.heappush(self._heap, (key, item))
        if len(self._heap) > 2 * len(self._keys) + 100:  # mostly entries that were moved or removed
            self._heap = sorted((key, item) for item, key in self._keys.items())

    def key_of(self, item: T) -> K | None:
        return self._keys.get(item)

    def discard(self, item: T) -> None:
        self._keys.pop(item, None)

    def peek(self) -> tuple[K, T] | None:
        """The smallest key, and its item."""
        while self._heap:
            key, item = first = self._heap[0]
            if self._keys.get(item) == key:
                return first
            heapq.heappop(self._heap)
        return None

    def first_key(self) -> K | None:
        return first[0] if (first := self.peek()) else None

    def pop(self) -> T:
        """Remove and return the item with the smallest key."""
        self.peek()
        item = heapq.heappop(self._heap)[1]
        del self._keys[item]
        return item
