"""Arguments that a model writes as bare text, typed by the tool's schema and passed on as JSON."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tonnage.text.parsers.scanner import Held, Sink

Types = frozenset[str]  # of JSON Schema

STRING: Types = frozenset({"string"})
ANY: Types = frozenset({"string", "null", "boolean", "integer", "number", "array", "object"})
MAX_SCALAR_CHARS = 64  # a longer text that may be a string is one

_ALIASES = {"str": "string", "text": "string", "int": "integer", "float": "number", "double": "number"}
_ALIASES |= {"bool": "boolean", "list": "array", "dict": "object"}
_TYPE_OF_VALUE = {str: "string", type(None): "null", bool: "boolean", int: "integer", float: "number"}
_TYPE_OF_VALUE |= {list: "array", dict: "object"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # some templates print Python's
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAX_PARTS = 64  # of the unions and references that are followed for one value; past that it may be anything
_MAX_REFERENCE_CHARS = 512


class ParameterTypes(NamedTuple):
    """The types that one function's parameters may have."""

    listed: Mapping[str, Types] = {}
    others: Types = STRING

    def of(self, key: str) -> Types:
        return self.listed.get(key, self.others)


def parameter_types(schema: Any) -> ParameterTypes:
    """The schema is unchecked: what is malformed in it says nothing."""
    listed: dict[str, Types] = {}
    others, known = STRING, dict[int | str, Types]()

    def types_of(value: Any) -> Types:
        reference = value.get("$ref") if isinstance(value, dict) and "type" not in value else None
        key = reference if isinstance(reference, str) else id(value)
        if key not in known:
            known[key] = _shared(_types(_parts(value, schema)))
        return known[key]

    for part in _parts(schema, schema):
        properties = part.get("properties")
        for key, value in properties.items() if isinstance(properties, dict) else ():
            listed[key] = _shared(listed.get(key, frozenset()) | types_of(value))
        if part.get("patternProperties"):
            others = ANY
        elif part.get("additionalProperties") and others is STRING:
            others = types_of(part["additionalProperties"])
    return ParameterTypes(listed, others)


class TypedValue:
    """A sink for one value's text. It streams a string, and holds back what may be of another type until its end."""

    __slots__ = ("_held", "_sink", "_solid_chars", "_types", "_waits")

    def __init__(self, types: Types, sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._held: Held | None = Held()
        self._solid_chars = 0  # from the first that is not white space
        self._waits = "string" not in types
        if types == STRING:
            self._begin_string()

    def __call__(self, text: str) -> None:
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.add(text)
        if not self._solid_chars:
            text = text.lstrip()
            self._waits |= {"[": "array", "{": "object"}.get(text[:1]) in self._types
        self._solid_chars += len(text)
        if not self._waits and self._solid_chars > MAX_SCALAR_CHARS:
            self._begin_string()

    def close(self, translate: Callable[[str], str | None] | None = None) -> None:
        """`translate` may make JSON of an array or an object that is written in some other way."""
        if self._held is None:
            self._sink('"')
            return
        text = self._held.take()
        written = _as_json(text, self._types)
        if written is None and translate and "string" not in self._types and text.lstrip().startswith(("[", "{")):
            translated = translate(text.strip())
            written = translated and _as_json(translated, self._types)
        self._sink(written or json.dumps(text, ensure_ascii=False))

    def cut(self) -> None:
        """The reply has ended inside the value."""
        if self._held and self._waits:
            self._sink(self._held.take())
        elif self._held:
            self._begin_string()

    def _begin_string(self) -> None:
        held, self._held = self._held, None
        self._sink('"' + escaped(held.take() if held else ""))


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def scalar_json(word: str) -> tuple[str, str] | None:
    """The type and the JSON of a number, a boolean or null."""
    if constant := _CONSTANTS.get(word.lower()):
        return "null" if constant == "null" else "boolean", constant
    if number := _NUMBER.fullmatch(word):
        return "number" if number[2] or number[3] else "integer", word
    return None


def _as_json(text: str, types: Types) -> str | None:
    """None for a string. A type that the schema names comes first, then a string, then what the text looks like."""
    word = text.strip()
    if types - {"null"} == {"boolean"} and word in ("0", "1"):
        return "true" if word == "1" else "false"
    if typed := scalar_json(word) or _container_json(word):
        kind, written = typed
        is_plain_word = word == "none" and "string" in types  # a common value of an enum
        if not is_plain_word and (kind in types or "string" not in types or (kind == "integer" and "number" in types)):
            return written
    return None


def _container_json(text: str) -> tuple[str, str] | None:
    if not text.startswith(("[", "{")):
        return None
    try:  # only checked, so no value is kept
        json.loads(text, object_pairs_hook=_nothing, parse_int=_nothing, parse_constant=int)
    except (ValueError, RecursionError):
        return None
    return "array" if text[0] == "[" else "object", text


def _nothing(value: object) -> None:
    pass


@functools.cache
def _shared(types: Types) -> Types:
    """One object for each of the few sets that there are."""
    return types


def _types(parts: list[dict[str, Any]]) -> Types:
    return frozenset(name for part in parts for name in _named_types(part)) or ANY


def _named_types(part: dict[str, Any]) -> Iterator[str]:
    named = part.get("type")
    names = [name.lower() for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]
    values = [part["const"]] if "const" in part else part.get("enum")
    if names:
        yield from ANY.intersection(_ALIASES.get(name, name) for name in names)
    elif isinstance(values, list):
        yield from (_TYPE_OF_VALUE.get(kind, "string") for kind in set(map(type, values[:_MAX_PARTS] + values[-1:])))
    elif "properties" in part or "items" in part:
        yield "object" if "properties" in part else "array"
    if part.get("nullable") is True:
        yield "null"


def _parts(schema: Any, root: Any) -> list[dict[str, Any]]:
    """A schema, and those that it refers to or has as branches. None of them, if they are too many."""
    parts: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    for count, part in enumerate(waiting):  # the list grows meanwhile
        if count == _MAX_PARTS:
            return []
        if isinstance(part, dict) and id(part) not in parts:
            parts[id(part)] = part
            waiting += [_target(part["$ref"], root)] if "$ref" in part else []
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += part[keyword][:_MAX_PARTS] if isinstance(part.get(keyword), list) else ()
    return list(parts.values())


def _target(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#") or len(reference) > _MAX_REFERENCE_CHARS:
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
