"""Reads text and JSON files as editors save them: any byte-order mark, UTF-16, Windows line ends."""

import json
from pathlib import Path
from typing import Any

from tonnage.core.errors import InputError


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    reject_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    """The file's text, with `\\n` line ends and no byte-order mark."""
    data = read_bytes(path)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line, name = error.object.count(b"\n", 0, error.start) + 1, encoding.removesuffix("-sig").upper()
        raise InputError(f"{path}, line {line}: not valid {name}; save the file as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except ValueError:  # Python converts no more than 4,300 digits
        raise InputError(f"{path}: a number in it has too many digits") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply") from None


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object, in braces")
    return value


def reject_lfs_pointer(path: Path, head: bytes) -> None:
    """A clone made without Git LFS holds short notes in place of its large files."""
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in {path.parent}")
