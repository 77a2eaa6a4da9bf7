"""The cache of decoded rows that a set of rollouts and all its views share."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

from tfh5rl.utils.threads import Lock


class Cache:
    """Evicts the least recently used entries to stay within `budget` bytes. A pickled copy starts empty."""

    def __init__(self, budget: int):
        self.budget, self.size_bytes = budget, 0
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.budget,)

    def get[Entry](self, key: Hashable, nbytes: int, create: Callable[[], Entry]) -> Entry:
        """Return the entry for `key`, or `create` one of `nbytes`. `create` runs under the lock, so must be fast."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                cached: Entry = self._entries[key][0]
                return cached
            if nbytes > self.budget:
                return create()
            while self.size_bytes + nbytes > self.budget:
                self.discard(next(iter(self._entries)))
            entry = create()
            self._entries[key] = entry, nbytes
            self.size_bytes += nbytes
            return entry

    def discard(self, key: Hashable) -> None:
        """Remove the entry for `key`, if there is one."""
        with self._lock:
            self.size_bytes -= self._entries.pop(key, (None, 0))[1]

    def clear(self) -> None:
        """Remove all entries."""
        with self._lock:
            self._entries.clear()
            self.size_bytes = 0
