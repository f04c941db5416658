import hashlib
import os
from unittest.mock import Mock

import pytest

from tonnage.core.errors import InputError
from tonnage.core.files import file_versions
from tonnage.core.files.file_versions import FileVersion


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


@pytest.mark.parametrize(("settled_ns", "hashes"), [(-1, 1), (10**15, 2)])
def test_a_file_is_hashed_once_unless_a_write_could_still_go_unseen(path, monkeypatch, settled_ns, hashes):
    monkeypatch.setattr(file_versions, "_SETTLED_NS", settled_ns)
    monkeypatch.setattr(hashlib, "file_digest", counting := Mock(wraps=hashlib.file_digest))
    assert FileVersion.now(path).digest() == FileVersion.now(path).digest()
    assert counting.call_count == hashes


def test_a_write_that_keeps_the_size_and_the_time_is_seen(path, monkeypatch):
    monkeypatch.setattr(file_versions, "_SETTLED_NS", -1)
    old, before = FileVersion.now(path), path.stat()
    digest = old.digest()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert FileVersion.now(path).digest() != digest
    with pytest.raises(InputError, match="changed while they were read"):
        old.digest()
