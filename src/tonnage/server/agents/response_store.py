"""The recent responses that --store-responses keeps, within a fixed part of the reserve."""

import weakref
from collections import Counter, OrderedDict, defaultdict

from tonnage.core.budget import Reserve

_RESERVE_SHARE = 8  # the store has an eighth of the room for arriving requests
_RECORD_BYTES = 1024  # the objects around a record's text, and its part of an entry

Key = int | None  # which API key a request came with


class Record:
    """JSON text in the store, and a link in a conversation. It takes room for as long as anything refers to it.

    A response's record follows that of its output, and that the record of its input, which follows the previous output.
    """

    __slots__ = ("__weakref__", "chain_bytes", "data", "previous")

    def __init__(self, data: bytes, previous: "Record | None") -> None:
        self.data, self.previous = data, previous
        self.chain_bytes: int = len(data) + _RECORD_BYTES + (previous.chain_bytes if previous else 0)

    def chain(self) -> list[bytes]:
        """The text of all its conversation's records up to this one, oldest first."""
        texts, record = [self.data], self
        while record.previous:
            record = record.previous
            texts.append(record.data)
        return texts[::-1]


class ResponseStore:
    """Responses by API key and id. Room is made at the cost of the key that holds the most, least recent first."""

    def __init__(self, reserve: Reserve) -> None:
        self.capacity_bytes = reserve.capacity_bytes // _RESERVE_SHARE
        reserve.set_aside(self.capacity_bytes)
        self._entries: defaultdict[Key, OrderedDict[str, Record]] = defaultdict(OrderedDict)
        self._used_bytes: Counter[Key] = Counter()

    @property
    def used_bytes(self) -> int:
        return self._used_bytes.total()

    def record(self, key: Key, data: bytes, previous: Record | None) -> Record | None:
        """Keep one more record of a conversation. None if there is no room for all of it."""
        record, size = Record(data, previous), len(data) + _RECORD_BYTES
        if record.chain_bytes > self.capacity_bytes:
            return None
        while self.used_bytes + size > self.capacity_bytes:
            keys = [each for each, entries in self._entries.items() if entries]
            if not keys:  # the rest belongs to open requests
                return None
            self._entries[max(keys, key=self._used_bytes.__getitem__)].popitem(last=False)
        self._used_bytes[key] += size
        weakref.finalize(record, self._used_bytes.subtract, {key: size})
        return record

    def add(self, key: Key, response_id: str, response: Record) -> None:
        self._entries[key][response_id] = response

    def get(self, key: Key, response_id: str) -> Record | None:
        entries = self._entries[key]
        if response_id in entries:
            entries.move_to_end(response_id)
        return entries.get(response_id)

    def delete(self, key: Key, response_id: str) -> None:
        del self._entries[key][response_id]
