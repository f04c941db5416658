"""The recent responses that --store-responses keeps, within a fixed part of the reserve."""

import weakref
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from tonnage.core.budget import Reserve

_RESERVE_SHARE = 8  # the store has an eighth of the room for arriving requests
_RECORD_BYTES = 1024  # the objects around a record's text, and its part of an entry
_LINK_BYTES = 8  # a record's place in one history

Key = int | None  # which API key a request came with


class Record:
    """JSON text in the store. It counts against the store for as long as an entry or a request refers to it."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data


class Entry(NamedTuple):
    """One stored response."""

    response: Record
    history: tuple[Record, ...]  # lists of items, up to its own output; later responses share them


class ResponseStore:
    """Responses by API key and id. Room is made at the cost of the key that holds the most, least recent first."""

    def __init__(self, reserve: Reserve) -> None:
        self.capacity_bytes = reserve.capacity_bytes // _RESERVE_SHARE
        reserve.set_aside(self.capacity_bytes)
        self._entries: defaultdict[Key, OrderedDict[str, Entry]] = defaultdict(OrderedDict)
        self._used_bytes: Counter[Key] = Counter()

    @property
    def used_bytes(self) -> int:
        return self._used_bytes.total()

    def record(self, key: Key, data: bytes, history: tuple[Record, ...]) -> Record | None:
        """Keep one more record of the response that has this history. None if there is no room for both."""
        size = len(data) + _RECORD_BYTES + _LINK_BYTES * len(history)
        if size + sum(len(each.data) + _RECORD_BYTES for each in history) > self.capacity_bytes:
            return None
        while self.used_bytes + size > self.capacity_bytes:
            keys = [each for each, entries in self._entries.items() if entries]
            if not keys:  # the rest belongs to open requests
                return None
            self._entries[max(keys, key=self._used_bytes.__getitem__)].popitem(last=False)
        record = Record(data)
        self._used_bytes[key] += size
        weakref.finalize(record, self._used_bytes.subtract, {key: size})
        return record

    def add(self, key: Key, response_id: str, entry: Entry) -> None:
        self._entries[key][response_id] = entry

    def get(self, key: Key, response_id: str) -> Entry | None:
        entries = self._entries[key]
        if response_id in entries:
            entries.move_to_end(response_id)
        return entries.get(response_id)

    def delete(self, key: Key, response_id: str) -> None:
        del self._entries[key][response_id]
