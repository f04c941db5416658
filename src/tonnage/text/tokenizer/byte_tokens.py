"""Byte tokens: how byte-level BPE and SentencePiece's byte fallback write raw bytes in a vocabulary."""

import re

SPACE_MARK = "▁"  # SentencePiece's

# Byte-level vocabularies spell the printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_CHAR_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + place) for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}
_BYTE_OF_CHAR = {char: byte for byte, char in _CHAR_OF_BYTE.items()}


def byte_level_name(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHAR_OF_BYTE)


def byte_level_bytes(name: str) -> bytes | None:
    return bytes(map(_BYTE_OF_CHAR.__getitem__, name)) if _BYTE_OF_CHAR.keys() >= set(name) else None


def fallback_byte(name: str) -> bytes | None:
    """SentencePiece spells a byte of a rare character like `<0xE6>`."""
    return bytes.fromhex(name[3:5]) if re.fullmatch(r"<0x[0-9A-F]{2}>", name) else None
