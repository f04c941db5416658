"""The formats and patterns of a JSON schema's strings, as constraints that llguidance can enforce."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Whether some value of a schema begins with a text. It raises ValueError if llguidance cannot compile the schema.
Probe = Callable[[Any, str], bool]

_KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUID_FORMATS = {f"uuid{version}": _UUID % version for version in range(1, 9)}  # pydantic's
# Every string of the format "duration" matches this pattern, which zod writes beside it.
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"  # how the pattern of a Decimal begins: it has a digit
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class, or a character
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def string_constraints(parts: Sequence[dict[str, Any]], probe: Probe) -> list[dict[str, Any]]:
    """Schemas of one keyword each, for a string that satisfies all the parts. An unknown format is an annotation."""
    formats = [part["format"] for part in parts if "format" in part]
    constraints = [{"format": name} for name in formats if name in _KNOWN_FORMATS]
    forbidden: list[str] = []
    for pattern in (part["pattern"] for part in parts if "pattern" in part):
        if not (pattern == _ZOD_DURATION and "duration" in formats):
            required, negated = _split_lookaheads(pattern)
            constraints += [{"pattern": each} for each in required]
            forbidden += negated
    for pattern in forbidden:
        if probe({"type": "string", "allOf": [*constraints, {"pattern": pattern}]}, '"'):
            raise ValueError(f"the look-ahead (?!{pattern[4:-1]}) cannot be enforced; write the pattern without it")
    if not constraints and not any({"minLength", "maxLength", "const", "enum"} & part.keys() for part in parts):
        return [{"pattern": _UUID_FORMATS[name]} for name in formats if name in _UUID_FORMATS]
    return constraints


def key_pattern(schema: dict[str, Any]) -> str:
    """The string schema of `propertyNames`, as a key of `patternProperties`."""
    keywords = schema.keys() - {"type"}
    if keywords <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$"
    if keywords - {"format"} == {"pattern"}:
        return str(schema["pattern"])
    if keywords == {"format"} and schema["format"] == "uuid":
        return _UUID % "[1-8]"
    raise ValueError(f"propertyNames with {' and '.join(sorted(keywords))} cannot be enforced; write it as one pattern")


def _split_lookaheads(pattern: str) -> tuple[list[str], list[str]]:
    """The patterns that a string must match, and those that it must not. Only look-aheads after ^ can be split."""
    required: list[str] = []
    forbidden: list[str] = []
    rest = pattern
    if rest.startswith(_PYDANTIC_DECIMAL):
        required, rest = ["[^-+.]"], "^" + rest.removeprefix(_PYDANTIC_DECIMAL)
    has_branches = any(token == "|" and depth == 0 for token, _, depth in scan_regex(pattern))
    while rest.startswith(("^(?=", "^(?!")) and not has_branches:
        end = next((end for token, end, depth in scan_regex(rest) if token == ")" and depth == 0), None)
        if end is None:
            break
        (required if rest[3] == "=" else forbidden).append(f"^(?:{rest[4 : end - 1]})")
        rest = "^" + rest[end:]
    for each in (*required, *forbidden, rest):
        if any(token == "(" and _LOOKAROUND.match(each, end - 1) for token, end, _ in scan_regex(each)):
            raise ValueError(f"the look-around in the pattern {pattern} cannot be enforced; write it without one")
    return [*required, rest], forbidden


def scan_regex(pattern: str) -> Iterator[tuple[str, int, int]]:
    """Each token of a regular expression, where it ends, and how many groups are open after it."""
    depth = 0
    for token in _REGEX_TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        yield token[0], token.end(), depth
