"""A JSON schema's string constraints as Lark terminals, for call formats whose strings are not JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from tonnage.text.grammar.schema_strings import scan_regex

ANY_TEXT = "/(?s:.*)/"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([1-9][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,29}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_URI_CHAR = "([a-zA-Z0-9._~!&'()*+,;=:@/-]|%[0-9a-fA-F]{2})"
_CLOCK_PERIOD = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# Each allows the usual values of its format, and no invalid one.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK_PERIOD}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK_PERIOD})?)",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LABEL}(\.{_LABEL}){{1,6}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,2}})?::({_GROUP}(:{_GROUP}){{0,3}})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": (
        f"[a-zA-Z][a-zA-Z0-9+.-]*:(//[a-zA-Z0-9.-]*(:[0-9]{{1,5}})?(/{_URI_CHAR}*)?|[a-zA-Z0-9]{_URI_CHAR}*)"
        rf"(\?({_URI_CHAR}|\?)*)?(#({_URI_CHAR}|\?)*)?"
    ),
}


def string_terms(parts: Sequence[dict[str, Any]]) -> list[str]:
    """The regular expressions that a string must all match. There are none if any string will do."""
    terms = [_regex(_FORMATS[part["format"]]) for part in parts if "format" in part]
    terms += [pattern_term(part["pattern"]) for part in parts if "pattern" in part]
    least = max((int(part["minLength"]) for part in parts if "minLength" in part), default=0)
    most = min((int(part["maxLength"]) for part in parts if "maxLength" in part), default="")
    return [*terms, f"/(?s:.{{{least},{most}}})/"] if least or most != "" else terms


def pattern_term(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    branches = []
    for tokens in _branches(pattern):
        before, after = ("" if anchor in tokens else "(?s:.*)" for anchor in "^$")
        branches.append(f"{before}(?:{''.join(token for token in tokens if token not in ('^', '$'))}){after}")
    return _regex("|".join(branches))


def without(texts: Sequence[str]) -> str:
    """The term for a string that holds none of these."""
    return f"~({ANY_TEXT} ({' | '.join(map(literal, texts))}) {ANY_TEXT})"


def literal(text: str) -> str:
    escapes = (char if " " <= char != "\x7f" and char not in '"\\' else f"\\u{ord(char):04x}" for char in text)
    return f'"{"".join(escapes)}"'


def _branches(pattern: str) -> Iterator[list[str]]:
    tokens: list[str] = []
    for token, _, depth in scan_regex(pattern):
        if token == "|" and not depth:
            yield tokens
            tokens = []
        else:
            tokens.append(token)
    yield tokens


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"
