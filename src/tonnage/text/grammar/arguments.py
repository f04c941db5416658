"""Lark rules for a call's arguments, in the formats that write them as tags or as literals and not as JSON.

They are made from a schema that `json_schema.py` has rewritten, so this too runs in the child process of `trial.py`.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tonnage.text.grammar.json_schema import Schema
from tonnage.text.grammar.raw_strings import ANY_TEXT, literal, pattern_term, string_terms, without
from tonnage.text.grammar.schema_strings import Probe

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_NUMBER_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')
_PLAIN_KEY = "/[a-zA-Z_][a-zA-Z0-9_.-]*/"
_SINGLE_QUOTED = r"""/'([^'\\]|\\[nrt'"\\])*'/"""


class ArgumentStyle(NamedTuple):
    """How a format writes arguments. The first six are Lark: `opening`, each argument between commas, `closing`."""

    opening: str
    closing: str
    comma: str
    before_key: str
    after_key: str
    after_value: str
    is_tagged: bool  # an argument that is no string is JSON
    string_start: str  # Lark
    string_end: str  # the text that ends a string that has no escapes; "" for Python's strings
    string_end_token: str  # Lark, if that text ends in a special token
    forbidden: Sequence[str]  # texts that such a string cannot hold
    key_end: str  # the text that a bare key cannot hold
    sorts_keys: bool


class ArgumentRules:
    """The rules for the arguments of all of a request's tools. Values with equal schemas share a rule."""

    def __init__(self, probe: Probe) -> None:
        self.lines: list[str] = []
        self._probe = probe
        self._names: dict[tuple[object, ...], str] = {}
        self._tools = self._rules = 0

    def arguments(self, style: ArgumentStyle, schema: dict[str, Any], spacing: object) -> str:
        """The body of the rule for one tool's arguments. Raises ValueError for a schema that cannot be enforced."""
        self._style, self._definitions, self._spacing = style, schema["$defs"], spacing
        self._tools += 1
        objects = [parts for parts in self._variants(schema) if "object" in _types(parts)]
        constants = [_constant_schema(value) for parts in objects for value in self._listed(parts) or ()]
        objects = [parts for parts in objects if self._listed(parts) is None] + [[each] for each in constants]
        bodies = [body for parts in objects if (body := self._pairs(parts, is_top=True)) is not None]
        if not bodies:
            raise ValueError("no arguments satisfy its schema")
        return " | ".join(f"{style.opening} {body} {style.closing}".strip() or '""' for body in bodies)

    def _variants(self, schema: Schema) -> Iterator[list[dict[str, Any]]]:
        """Each branch of a schema, as the parts that all apply to it."""
        if isinstance(schema, bool):
            if schema:
                yield [{}]
        elif "$ref" in schema:
            yield from self._variants(self._definitions[schema["$ref"].rpartition("/")[2]])
        elif "anyOf" in schema:
            for branch in schema["anyOf"]:
                yield from self._variants(branch)
        elif False not in schema.get("allOf", ()):
            yield [schema, *(part for part in schema.get("allOf", ()) if isinstance(part, dict))]

    def _listed(self, parts: list[dict[str, Any]]) -> list[Any] | None:
        """The values of an `enum` or a `const` that satisfy the rest of the schema too."""
        for part in parts:
            if "const" in part or "enum" in part:
                values = [part["const"]] if "const" in part else part["enum"]
                whole = self._standalone({"type": "array", "items": parts[0]})
                return [value for value in values if self._probe(whole, _as_json([value]))]
        return None

    def _value(self, schema: Schema, is_argument: bool = False) -> str | None:
        """The name of the rule for a value, or None if there is no such value."""
        text, is_tagged = json.dumps(schema), is_argument and self._style.is_tagged
        key = (text, self._tools if '"$ref"' in text else 0)
        if key not in self._names:
            name = self._names[key] = self._new_name("value")
            variants = list(self._variants(schema))
            write = functools.partial(self._tagged, unlike=_unlike_json(variants)) if is_tagged else self._literal
            if bodies := [body for parts in variants for body in write(parts)]:
                self.lines.append(f"{name}: {' | '.join(bodies)}")
            else:
                self._names[key] = ""
        return self._names[key] or None

    def _tagged(self, parts: list[dict[str, Any]], unlike: list[str]) -> Iterator[str]:
        """A value with the end of its tag."""
        values, types = self._listed(parts), _types(parts)
        if values is not None:
            for value in values:
                for text in [value] if isinstance(value, str) else _spellings(value):
                    yield from self._raw_constant(text)
            return
        for constant in _constants(types):
            yield from self._raw_constant(repr(constant))
        if others := [name for name in types if name != "string"]:
            own = parts[0] if len(others) == len(types) else {"type": others, "allOf": [parts[0]]}
            yield f"{self._style.string_start} {self._json(own)} {self._string_end()}"
        if "string" in types:
            yield self._raw_string([*string_terms(parts), *unlike])

    def _literal(self, parts: list[dict[str, Any]]) -> Iterator[str]:
        values, types = self._listed(parts), _types(parts)
        if values is not None:
            for value in values:
                yield from self._constant(value)
            return
        if "string" in types:
            yield from self._string(parts)
        if numbers := [name for name in types if name in ("number", "integer")]:
            bounds = [{key: part[key] for key in _NUMBER_KEYWORDS if key in part} for part in parts]
            yield self._json({"type": numbers[0], "allOf": bounds})
        for constant in _constants(types):
            yield from self._constant(constant)
        if "array" in types and (items := self._items(parts)) is not None:
            yield f'"[" {items} "]"'
        if "object" in types and (pairs := self._pairs(parts, is_top=False)) is not None:
            yield f'"{{" {pairs} "}}"'

    def _constant(self, value: Any) -> Iterator[str]:
        if isinstance(value, list | dict):
            yield from self._literal([_constant_schema(value)])
        elif isinstance(value, str) and self._style.string_end:
            yield from self._raw_constant(value)
        else:
            yield from map(literal, _spellings(value))

    def _string(self, parts: list[dict[str, Any]]) -> Iterator[str]:
        terms = string_terms(parts)
        if self._style.string_end:
            yield self._raw_string(terms)
            return
        yield self._json({"type": "string", "allOf": parts[:1]})
        if not terms:
            yield self._define("TEXT", _SINGLE_QUOTED)

    def _raw_constant(self, text: str) -> Iterator[str]:
        if not any(ending in text for ending in self._style.forbidden):
            yield self._delimited(literal(text))

    def _raw_string(self, terms: list[str]) -> str:
        return self._delimited(" & ".join([*(terms or [ANY_TEXT]), without(self._style.forbidden)]))

    def _delimited(self, body: str) -> str:
        """The end is part of the string's lexeme, since llguidance's lexer never goes back."""
        style = self._style
        end = "" if style.string_end_token else literal(style.string_end)
        return f"{style.string_start} {self._define('TEXT', f'({body}) {end}')} {style.string_end_token}"

    def _string_end(self) -> str:
        return self._style.string_end_token or literal(self._style.string_end)

    def _items(self, parts: list[dict[str, Any]]) -> str | None:
        shape = next((part for part in parts if "items" in part), {})
        least, most = _bounds(parts, "minItems", "maxItems")
        first = [self._value(schema) for schema in shape.get("prefixItems", ())][:most]
        rest = self._value(shape.get("items", True))
        if None in first:
            first, rest = first[: first.index(None)], None
        most = len(first) if rest is None else most
        if most is not None and least > most:
            return None
        if not first and rest and most != 0:
            first = [rest]
        comma, count = self._style.comma, len(first)
        body = _repeated(f"{comma} {rest}", least - count, None if most is None else most - count)
        for index in reversed(range(count)):
            body = f"{comma if index else ''} {first[index]} {body}"
            body = body if index < least else f"({body})?"
        return body

    def _pairs(self, parts: list[dict[str, Any]], is_top: bool) -> str | None:
        """An object's properties, between commas. None if it has a required property that can have no value."""
        shape = next((part for part in parts if "properties" in part), {})
        properties, required = shape.get("properties", {}), set(shape.get("required", ()))
        pairs: list[tuple[str, bool]] = []
        for key in sorted(properties, key=str.lower) if self._style.sorts_keys else properties:
            value = self._property(key, properties[key], is_top)
            if value is not None:
                pairs.append((self._pair(self._key(key, is_top), value, is_top), key in required))
            elif key in required:
                return None
        other = self._other_pair(shape, is_top)
        least, most = _bounds(parts, "minProperties", "maxProperties")
        if least or most is not None:
            if len(pairs) > len(required) or least > len(required) + 1:
                raise ValueError("minProperties and maxProperties cannot be enforced here, in this model's call format")
            if other and least > len(pairs):
                pairs.append((other, True))
            most = None if most is None else most - len(pairs)
        return self._joined(pairs, other if most != 0 else None, most)

    def _property(self, key: str, schema: Schema, is_top: bool) -> str | None:
        try:
            return self._value(schema, is_top)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None

    def _joined(self, pairs: list[tuple[str, bool]], other: str | None, most_others: int | None) -> str:
        comma = self._style.comma
        others = _repeated(f"{comma} {other}", 0, most_others) if other else ""
        first = next((index for index, (_, is_required) in enumerate(pairs) if is_required), None)
        if first is not None or not comma:
            first = first or 0
            before = [f"({pair} {comma})?" for pair, _ in pairs[:first]]
            after = [
                f"({comma if index else ''} {pair}){'' if is_required else '?'}"
                for index, (pair, is_required) in enumerate(pairs[first:])
            ]
            return " ".join([*before, *after, others])
        choices = [pair for pair, _ in pairs]
        if other:
            more = _repeated(f"{comma} {other}", 0, None if most_others is None else most_others - 1)
            choices.append(self._define("some", f"{other} {more}"))
        return f"{self._some(choices)}?" if choices else ""

    def _some(self, choices: list[str]) -> str:
        """One or more of them, in order, between commas. A chain of rules would overflow llguidance's stack."""
        if len(choices) == 1:
            return choices[0]
        first, second = self._some(choices[: len(choices) // 2]), self._some(choices[len(choices) // 2 :])
        return self._define("some", f"{first} ({self._style.comma} {second})? | {second}")

    def _pair(self, key: str, value: str, is_top: bool) -> str:
        style = self._style
        if is_top:
            return self._define("pair", f"{style.before_key} {key} {style.after_key} {value} {style.after_value}")
        return self._define("pair", f"""{key} ":" {"" if style.string_end else '" "?'} {value}""")

    def _key(self, key: str, is_top: bool) -> str:
        if not (is_top or self._style.string_end):
            return f"({' | '.join(self._constant(key))})"
        is_readable = key == key.strip() and key[:1] not in "\"',)]}" and not re.search(self._style.key_end, key)
        if not is_readable:
            raise ValueError(f"this model's call format cannot write the parameter name {key[:80]!r}")
        return literal(key)

    def _other_pair(self, shape: dict[str, Any], is_top: bool) -> str | None:
        """For the properties that are not listed. Their keys are plain words."""
        patterns = {pattern_term(pattern): schema for pattern, schema in shape.get("patternProperties", {}).items()}
        listed = [f"~({' | '.join(map(literal, shape['properties']))})"] if shape.get("properties") else []
        pairs = []
        for own, schema in [*patterns.items(), (None, shape.get("additionalProperties", True))]:
            if (value := self._value(schema, is_top)) is not None:
                key = " & ".join([_PLAIN_KEY, *listed, *(each if each == own else f"~{each}" for each in patterns)])
                if not (is_top or self._style.string_end):
                    key = f'''"\\"" ({key}) "\\""'''
                pairs.append(self._pair(self._define("KEY", key), value, is_top))
        return self._define("other", " | ".join(pairs)) if pairs else None

    def _json(self, schema: dict[str, Any]) -> str:
        return self._define("json", f"%json {json.dumps(self._standalone(schema) | {'x-guidance': self._spacing})}")

    def _standalone(self, schema: dict[str, Any]) -> dict[str, Any]:
        """With the definitions that it refers to."""
        definitions, waiting = {}, [schema]
        while waiting:
            for name in _REFERENCE.findall(json.dumps(waiting.pop())):
                if name in self._definitions and name not in definitions:
                    definitions[name] = self._definitions[name]
                    waiting.append(definitions[name])
        return schema | {"$defs": definitions}

    def _define(self, kind: str, body: str) -> str:
        """The name of a rule with this body; of a terminal, if `kind` is in capitals."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self._new_name(kind)
            self.lines.append(f"{name}: {body}")
        return self._names[kind, body]

    def _new_name(self, kind: str) -> str:
        self._rules += 1
        return f"{kind}_{self._rules}"


def _types(parts: list[dict[str, Any]]) -> list[str]:
    types = list(_TYPES)
    for part in parts:
        if "type" in part:
            named = [part["type"]] if isinstance(part["type"], str) else part["type"]
            types = [name for name in types if name in named or (name == "integer" and "number" in named)]
    return types


def _unlike_json(variants: list[list[dict[str, Any]]]) -> list[str]:
    """A term that keeps a string in a tag from being read as an array, an object or a number that breaks its schema."""
    starts = set()
    for parts in variants:
        types = _types(parts)
        is_limited = any(keyword in part for part in parts for keyword in (*_NUMBER_KEYWORDS, "enum", "const"))
        starts |= {start for name, start in (("array", r"\["), ("object", r"\{")) if name in types}
        starts |= {"-?[0-9]"} if "integer" in types and is_limited else set()
    return [ANY_TEXT, rf"~/\s*({'|'.join(sorted(starts))})(?s:.*)/"] if starts else []


def _constants(types: list[str]) -> list[bool | None]:
    return [value for name, value in (("boolean", True), ("boolean", False), ("null", None)) if name in types]


def _spellings(value: Any) -> list[str]:
    """JSON's, and for a scalar Python's too, which many templates print and so their models write."""
    return [_as_json(value)] if isinstance(value, list | dict) else list(dict.fromkeys((_as_json(value), repr(value))))


def _bounds(parts: list[dict[str, Any]], low: str, high: str) -> tuple[int, int | None]:
    least = max((int(part[low]) for part in parts if low in part), default=0)
    return least, min((int(part[high]) for part in parts if high in part), default=None)


def _repeated(body: str, least: int, most: int | None) -> str:
    if most is None:
        return f"({body}){{{least},}}" if least > 0 else f"({body})*"
    return f"({body}){{{max(least, 0)},{most}}}" if most > 0 else ""


def _constant_schema(value: Any) -> dict[str, Any]:
    """A schema for just this array or object, in terms of its items."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
