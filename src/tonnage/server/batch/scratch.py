"""What a batch keeps on disk while it runs: requests that may be tried again, and results that await their turn."""

import hashlib
import sqlite3
from collections.abc import Iterator

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -512;
CREATE TABLE requests (position INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE pieces (position INTEGER, data BLOB);
CREATE INDEX pieces_by_position ON pieces (position);
CREATE TABLE custom_ids (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;
"""


class Scratch:
    """A temporary SQLite database. Its file has no name, and half a MiB of it is in memory."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def keep_request(self, position: int, data: bytes) -> None:
        self._db.execute("INSERT INTO requests VALUES (?, ?)", (position, data))

    def request(self, position: int) -> bytes:
        data: bytes = self._db.execute("SELECT data FROM requests WHERE position = ?", (position,)).fetchone()[0]
        return data

    def add_piece(self, position: int, data: bytes) -> None:
        self._db.execute("INSERT INTO pieces VALUES (?, ?)", (position, data))

    def pieces(self, position: int) -> Iterator[bytes]:
        rows = self._db.execute("SELECT data FROM pieces WHERE position = ? ORDER BY rowid", (position,))
        return (data for (data,) in rows)

    def drop_pieces(self, position: int) -> None:
        self._db.execute("DELETE FROM pieces WHERE position = ?", (position,))

    def drop_request(self, position: int) -> None:
        self._db.execute("DELETE FROM requests WHERE position = ?", (position,))

    def first_line_with(self, custom_id: str | int, line: int) -> int:
        """Records the id, and returns the line on which it was first seen."""
        digest = hashlib.sha256(str(custom_id).encode()).digest()[:16]
        self._db.execute("INSERT OR IGNORE INTO custom_ids VALUES (?, ?)", (digest, line))
        first: int = self._db.execute("SELECT line FROM custom_ids WHERE digest = ?", (digest,)).fetchone()[0]
        return first
