"""Tools as TypeScript declarations, which is how Kimi-K2.5 and later were trained to see them.

Their chat template expects the text in a variable, which the model's own tokenizer code would fill. That code is never
run here. The output follows it to the character, even where it is Python's and not TypeScript's, as `True` is.
"""

import json
from collections.abc import Mapping
from typing import Any

VARIABLE = "tools_ts_str"

Schema = Mapping[str, Any] | bool

_INDENT = "  "
_ROOT = "parameters"  # the name of a function's whole schema, if a part of it refers to that
_TYPE_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare(tools: list[Any]) -> str:
    """Empty if a schema has no such form, as `oneOf` has none. The template then writes all the tools as JSON."""
    try:
        functions = [_Declaration().write(tool["function"]) for tool in tools if tool.get("type") == "function"]
    except (AttributeError, LookupError, RecursionError, TypeError):
        return ""
    if not functions:
        return ""
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(functions) + "\n}\n"


class _Declaration:
    """The writer of one function. It collects the schemas that have names, which become interfaces."""

    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._refers_to_root = False

    def write(self, function: Mapping[str, Any]) -> str:
        schema, lines = function.get("parameters") or {}, ""
        argument = self._object(schema, "")
        if self._refers_to_root:
            required, properties = set(schema.get("required", ())), schema.get("properties", {})
            fields = [self._field(name, properties[name], name in required, _INDENT) for name in sorted(properties)]
            argument, lines = _ROOT, f"interface {_ROOT} {_braced(fields, '')}\n"
        for name, definition in list(self._definitions.items()):
            lines += f"{_description(definition, '')}interface {name} {self._type(definition, '')}\n"
        return f"{lines}{_description(function, '')}type {function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Schema, indent: str) -> str:
        if isinstance(schema, bool) or not schema:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._referent(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or True, indent)
        kinds: list[str] = kind if isinstance(kind, list) else [kind]
        return " | ".join(_TYPE_NAMES.get(each, each) for each in kinds)

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        """Required fields come first."""
        self._definitions |= sorted(schema.get("$defs", {}).items())
        inner, required = indent + _INDENT, set(schema.get("required", ()))
        names = sorted(schema.get("properties", ()), key=lambda name: (name not in required, name))
        fields = [self._field(name, schema["properties"][name], name in required, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _field(self, name: str, schema: Schema, is_required: bool, indent: str) -> str:
        comments = _comments(schema, indent)
        default = None if isinstance(schema, bool) else schema.get("default")
        if default is not None:
            text = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False, sort_keys=True)
            comments += f"{indent}// Default: {text}\n"
        mark = "" if is_required else "?"
        return f"{comments}{indent}{name}{mark}: {self._type(schema, indent)}"

    def _array(self, items: Schema, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _referent(self, pointer: str) -> str:
        if pointer == "#":
            self._refers_to_root = True
            return _ROOT
        name = pointer.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise KeyError(pointer)
        return name


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _description(schema: Schema, indent: str) -> str:
    if isinstance(schema, bool) or not schema.get("description"):
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in schema["description"].split("\n"))


def _comments(schema: Schema, indent: str) -> str:
    """Its description, and the bounds of a plain type."""
    text = _description(schema, indent)
    if isinstance(schema, bool) or schema.keys() & {"$ref", "anyOf", "enum"}:
        return text
    bounds = [f"{key}: {schema[key]}" for key in _BOUNDS.get(str(schema.get("type")), ()) if key in schema]
    return f"{text}{indent}// {', '.join(bounds)}\n" if bounds else text
