"""Decodes a log as people save and paste it, and strips escapes and prefixes. Memory does not grow with the log."""

import codecs
import html
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import IO

_PIECE_BYTES = 1 << 18

# The escape byte also arrives spelled out, or not at all.
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\u2190|\u241b|\ufffd|#033|\\x1[bB]|\\u001[bB]|\\033|\\e)\[[\d;?]{0,20}[A-Za-z]"
    r"|\[\d{1,3}(?:;\d{1,3}){0,5}m|\x1b\][^\x07\x1b\n]{0,500}"
)
_ESCAPED = re.compile(r"(?<!\\)\\(?:r\\)?n")
_LOOKALIKES = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u00d7", "''\"\"--x", "\ufeff\u200b")
_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "text", "textPayload", "line", "exc_info", "exception", "error")
_TIME = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ]|\d\d-\d\d )?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = "(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL)"
_PREFIXES = (
    rf"{_LEVEL} +{_TIME} +\[?[\w/.-]{{1,80}}:\d+\]",  # vLLM
    rf"{_TIME}(?: std(?:out|err) [FP]| +[\w.]{{1,80}} +\d+ +{_LEVEL}| +{_LEVEL}(?: [\w:]{{1,80}}:)?)?",
    rf"\[{_TIME}[\w ]{{0,30}}\]",  # SGLang, CI
    r"\([\w .-]{1,60} pid=[^)\n]{1,60}\)|\((?:raylet|Process)\)",  # workers, Ray
    r"\[(?:rank\d+|Error|Info|Warning|pod/[^\]\n]{1,200})\]:?",
    r"[A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d [^\s]{1,80} [^\s]{1,80}\]:",  # journald
    r"[\w.-]{0,80} {0,40}[|\u2502]",  # Docker Compose, and rich's frames
    ">",  # a quotation
)
_PREFIX = re.compile(rf"^(?: {{0,40}}(?:{'|'.join(_PREFIXES)})){{1,8}} ?", re.MULTILINE)


def read_pieces(stream: IO[bytes]) -> Iterator[str]:
    """Each ends at the end of a line, unless a line is longer than a piece."""
    data = stream.read(_PIECE_BYTES)
    decoder, rest = codecs.getincrementaldecoder(json.detect_encoding(data))("replace"), ""
    while data:
        text = rest + decoder.decode(data)
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1 or len(text)
        rest = text[cut:]
        data = stream.read(_PIECE_BYTES)
        yield text[:cut] if data else text


def plain_text(text: str) -> str:
    """Without the colours, escapes and JSON that terminals and containers add."""
    text = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    if '{"' in text:
        text = "\n".join(_unwrapped(line) if '{"' in line else line for line in text.split("\n"))
    if "&" in text:
        text = re.sub(r"&#?\w{2,6};", lambda entity: html.unescape(entity[0]), text)
    text = _ESCAPES.sub("", _ESCAPED.sub("\n", text).replace('\\"', '"').replace("\\'", "'").replace("\\_", "_"))
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    return text


def without_prefixes(text: str) -> str:
    """The same lines, without what workers and loggers put before them."""
    return _PREFIX.sub("", text)


def _unwrapped(line: str) -> str:
    try:
        record = json.loads(line[line.index('{"') :].rstrip(", "))
    except (ValueError, RecursionError):
        return line
    messages = [record[key].rstrip("\r\n") for key in _MESSAGE_KEYS if isinstance(record.get(key), str)]
    return "\n".join([line[: line.index('{"')] + messages[0], *messages[1:]]) if messages else line
