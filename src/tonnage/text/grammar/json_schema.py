"""Rewrites a JSON schema, as pydantic, zod and OpenAPI write them, into one that llguidance can enforce.

The result may allow fewer values than the original, and never more. Its main narrowing is that an object which lists
properties gets only those, unless it allows more. That needs the whole list, so `$ref` and `allOf` are merged and
unions are multiplied out. This can take exponential time, so it runs in the child process of `grammar_trial.py`.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from tonnage.text.grammar.schema_strings import Probe, key_pattern, string_constraints

MAX_OPTIONAL_PROPERTIES = 1500  # of one object; the time to choose a key grows with their square

Schema = dict[str, Any] | bool
Choices = frozenset[tuple[int, str]]  # the unions whose branch has been chosen: a schema's id, and the keyword

_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_TYPES_OF_VALUE: dict[type, set[str]] = {type(None): {"null"}, bool: {"boolean"}, str: {"string"}, list: {"array"}}
_TYPES_OF_VALUE |= {dict: {"object"}, int: {"integer", "number"}, float: {"integer", "number"}}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_PLAIN = {"type", "const", "enum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems", *_BOUNDS}
_OBJECT = {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}
_OBJECT |= {"required", "minProperties", "maxProperties"}
_ARRAY = {"items", "prefixItems", "additionalItems"}
_UNSUPPORTED = {"uniqueItems", "contains", "not", "if", "dependencies", "dependentRequired", "dependentSchemas"}
_UNSUPPORTED |= {"unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_CONSTRAINTS = _PLAIN | _OBJECT | _ARRAY | _UNSUPPORTED | {"pattern", "format"}  # any other keyword is an annotation
_COMPOSITION = {"$ref", "allOf", "anyOf", "oneOf"}
_KINDS: dict[str, Any] = dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "required", "enum"), list)
_KINDS |= {"properties": dict, "patternProperties": dict, "$ref": str, "pattern": str, "format": str}
_KINDS |= {"type": str | list, "minProperties": int, "maxProperties": int}

_MAX_BOUND = 9 * 10**18  # llguidance reads a bound as an int64
_NO_BOUND = 1e308  # float64's own limits
_PROOF_DEPTH = 3  # of the nested objects in which two branches of a oneOf may differ


class Rewritten(NamedTuple):
    """A schema that llguidance can enforce."""

    schema: dict[str, Any]
    width: int  # the most optional properties of one object, or branches of one union


def rewrite_schema(schema: dict[str, Any], probe: Probe) -> Rewritten:
    """Raises ValueError for a schema that is malformed or cannot be enforced. It may change the original."""
    rewriter = _Rewriter(schema, probe)
    root = rewriter.rewrite([schema])
    definitions = {}
    for number, variant in enumerate(rewriter.referenced):  # the list grows meanwhile
        definitions[str(number)] = rewriter.write(variant)
    root = root if isinstance(root, dict) else {"allOf": [root]}
    return Rewritten(root | {"$defs": definitions}, rewriter.width)


class _Variant:
    """Schemas that all apply to one value, with a branch chosen from each of their unions."""

    def __init__(self, parts: list[dict[str, Any]], is_referenced: bool, probe: Probe) -> None:
        self.parts = parts
        self.is_referenced = is_referenced  # so it may be used many times, or within itself
        self.children: dict[str, list[_Variant]] = {}  # those of its properties, once a proof has needed them
        self._probe = probe

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @cached_property
    def types(self) -> frozenset[str]:
        types = _TYPES
        for named in self.values_of("type"):
            names = {named} if isinstance(named, str) else set(map(str, named))
            types &= names | {"integer"} if "number" in names else names
        if self.values is not None:
            types &= {name for value in self.listed for name in _TYPES_OF_VALUE[type(value)]}
        return types

    @cached_property
    def listed(self) -> list[Any]:
        """The values that some `const` or `enum` names."""
        return [*itertools.chain(*self.values_of("enum")), *self.values_of("const")]

    @cached_property
    def values(self) -> frozenset[Any] | None:
        """What `const` and `enum` allow, if they are there. All arrays count as one value, as do all objects."""
        lists = [*self.values_of("enum"), *([value] for value in self.values_of("const"))]
        sets = [frozenset(type(v) if isinstance(v, list | dict) else v for v in values) for values in lists]
        return frozenset.intersection(*sets) if sets else None

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(str(name) for names in self.values_of("required") for name in names))

    @cached_property
    def names(self) -> dict[str, None]:
        return dict.fromkeys(itertools.chain(*self.values_of("properties"), self.required))

    @cached_property
    def is_object(self) -> bool:
        """A schema that lists properties and names no type is meant as an object."""
        is_untyped = not self.values_of("type") and self.values is None
        return self.types == {"object"} or (is_untyped and bool(self.values_of("properties")))

    @cached_property
    def extras(self) -> list[Schema]:
        """The schemas of a property that is neither listed nor matched by a pattern."""
        stated = [*self.values_of("additionalProperties"), *self.values_of("unevaluatedProperties")]
        patterns = any(self.values_of("patternProperties"))
        lists_enough = bool(self.values_of("properties")) and len(self.names) >= self.min_properties
        return stated or ([False] if (patterns or lists_enough) and self.values is None else [])

    @cached_property
    def min_properties(self) -> int:
        return int(max(self.values_of("minProperties"), default=0))

    def may_have(self, name: str) -> bool:
        return name in self.names or False not in self.extras or any(self.values_of("patternProperties"))

    def property_schemas(self, name: str) -> list[Schema]:
        schemas: list[Schema] = []
        for part in self.parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            for pattern, schema in part.get("patternProperties", {}).items():
                if self._probe({"type": "string", "pattern": pattern}, json.dumps(name, ensure_ascii=False)):
                    own.append(schema)
            schemas += own or _own_extras(part)
        is_listed = any(name in listed for listed in self.values_of("properties"))
        return schemas if is_listed or schemas else self.values_of("unevaluatedProperties")


class _Rewriter:
    def __init__(self, root: dict[str, Any], probe: Probe) -> None:
        self.referenced: list[_Variant] = []  # these become the result's $defs
        self.width = 0
        self._numbers: dict[tuple[int, ...], int] = {}
        self._references = _References(root)
        self._probe = probe
        self._tags: dict[str, dict[str, Any]] = {}  # kept, since schemas are told apart by their ids
        self._proof_depth = 0

    def rewrite(self, schemas: Sequence[Schema]) -> Schema:
        """One schema for the values that satisfy all of these."""
        variants = self._variants(schemas)
        self.width = max(self.width, len(variants))
        written = [self._refer(each) if each.is_referenced else self.write(each) for each in variants]
        return False if not written else written[0] if len(written) == 1 else {"anyOf": written}

    def write(self, variant: _Variant) -> Schema:
        for part in variant.parts:
            for keyword in sorted(_UNSUPPORTED & part.keys()):
                if not (keyword == "uniqueItems" and part[keyword] is False):
                    raise ValueError(f"the keyword {keyword} cannot be enforced while generating; remove it")
        pieces = [_plain_constraints(part) for part in variant.parts]
        if "string" in variant.types:
            pieces += string_constraints(variant.parts, self._probe)
        if "object" in variant.types and any(_OBJECT & part.keys() for part in variant.parts):
            pieces.append(self._object(variant))
        if "array" in variant.types and any(_ARRAY & part.keys() for part in variant.parts):
            pieces.append(self._array(variant))
        merged: dict[str, Any] = {}
        for piece in pieces:
            if merged.keys() & piece.keys():
                merged.setdefault("allOf", []).append(piece)
            else:
                merged |= piece
        return merged

    def _refer(self, variant: _Variant) -> Schema:
        key = tuple(map(id, variant.parts))
        if key not in self._numbers:
            self._numbers[key] = len(self.referenced)
            self.referenced.append(variant)
        return {"$ref": f"#/$defs/{self._numbers[key]}"}

    def _variants(self, schemas: Sequence[Schema], choices: Choices = frozenset()) -> list[_Variant]:
        parts: dict[int, dict[str, Any]] = {}
        if not all(self._flatten(schema, parts) for schema in schemas):
            return []
        for part, keyword in itertools.product(parts.values(), ("anyOf", "oneOf")):
            if keyword in part and (id(part), keyword) not in choices:
                shared, chosen = [*parts.values(), self._tag(part)], choices | {(id(part), keyword)}
                branches = [self._variants([*shared, branch], chosen) for branch in part[keyword]]
                if keyword == "oneOf":
                    self._require_exclusive(branches)
                return list(itertools.chain(*branches))
        is_referenced = any("$ref" in part for part in parts.values())
        return [_Variant([part for part in parts.values() if _CONSTRAINTS & part.keys()], is_referenced, self._probe)]

    def _flatten(self, schema: Schema, parts: dict[int, dict[str, Any]]) -> bool:
        """Add the schema and all that it includes. Returns False if no value satisfies it."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {json.dumps(schema)[:80]}")
        if id(schema) in parts:
            return True
        for keyword in _KINDS.keys() & schema.keys():
            if schema[keyword] is None or (keyword == "required" and isinstance(schema[keyword], bool)):
                del schema[keyword]  # as some clients write a keyword that is unset, and as draft 3 marks a property
            elif not isinstance(schema[keyword], _KINDS[keyword]):
                raise ValueError(f"the keyword {keyword} cannot be {json.dumps(schema[keyword])[:80]}")
        parts[id(schema)] = schema
        included = [self._references.target(schema)] if "$ref" in schema else []
        is_never = schema.get("not") in ({}, True)
        return not is_never and all(self._flatten(each, parts) for each in [*included, *schema.get("allOf", ())])

    def _tag(self, union: dict[str, Any]) -> Schema:
        """A discriminator's property must be there, though pydantic leaves it optional if it has a default."""
        discriminator = union.get("discriminator")
        name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not isinstance(name, str):
            return True
        return self._tags.setdefault(name, {"required": [name]})

    def _require_exclusive(self, branches: list[list[_Variant]]) -> None:
        """A grammar can enforce only anyOf, which equals oneOf if no value fits two branches."""
        if self._proof_depth:  # a proof may take a oneOf for the wider anyOf
            return
        for one, other in itertools.permutations(branches, 2):
            if not self._excludes(one, other):
                raise ValueError("the branches of a oneOf may overlap: use anyOf, or give each a distinct constant")

    def _excludes(self, written: list[_Variant], others: list[_Variant]) -> bool:
        """Whether nothing that is generated for the first variants satisfies one of the others."""
        for one, other in itertools.product(written, others):
            types = other.types & ({"object"} if one.is_object else one.types)
            if not types or (one.values is not None and other.values is not None and not one.values & other.values):
                continue
            if types != {"object"} or not self._objects_differ(one, other):
                return False
        return True

    def _objects_differ(self, one: _Variant, other: _Variant) -> bool:
        if not all(map(one.may_have, other.required)):
            return True
        if self._proof_depth == _PROOF_DEPTH:
            return False
        self._proof_depth += 1
        names = dict.fromkeys([*one.required, *other.required])
        differ = any(self._excludes(self._children(one, name), self._children(other, name)) for name in names)
        self._proof_depth -= 1
        return differ

    def _children(self, variant: _Variant, name: str) -> list[_Variant]:
        if name not in variant.children:
            variant.children[name] = self._variants(variant.property_schemas(name))
        return variant.children[name]

    def _object(self, variant: _Variant) -> dict[str, Any]:
        names, extras, patterns = dict(variant.names), variant.extras, _pattern_schemas(variant)
        refused: set[str] = set()
        if (key_schema := self._key_schema(variant)) is not None:
            refused = {name for name in names if not self._accepts(key_schema, name)}
            if patterns:
                raise ValueError("propertyNames cannot be enforced beside patternProperties; remove one of them")
            if False not in extras:
                if "enum" in key_schema:
                    names |= dict.fromkeys(key_schema["enum"])
                else:
                    patterns = {key_pattern(key_schema): extras}
                extras = [False]
        if (optional := len(names) - len(variant.required)) > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(
                f"an object has {optional:,} optional properties, and the limit is {MAX_OPTIONAL_PROPERTIES:,}"
            )
        self.width = max(self.width, optional)

        written: dict[str, Any] = {"type": "object"} if variant.is_object and not variant.values_of("type") else {}
        written["properties"] = {name: name not in refused and self._property(variant, name) for name in names}
        written["required"] = variant.required
        written["additionalProperties"] = self.rewrite(extras)
        # After a comma, llguidance would have no way on if a pattern matched only the listed names.
        if live := [pattern for pattern in patterns if self._matches_another_name(pattern, list(names))]:
            written["patternProperties"] = {pattern: self.rewrite(patterns[pattern]) for pattern in live}
        if variant.min_properties > len(variant.required):
            written["minProperties"] = variant.min_properties
        is_closed = written["additionalProperties"] is False and not live
        if (limits := variant.values_of("maxProperties")) and not (is_closed and min(limits) >= len(names)):
            written["maxProperties"] = min(limits)
        return written

    def _property(self, variant: _Variant, name: str) -> Schema:
        try:
            return self.rewrite(variant.property_schemas(name))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _key_schema(self, variant: _Variant) -> dict[str, Any] | None:
        """What `propertyNames` asks of a key: a list of names, or a string's constraints. None if it asks nothing."""
        keys = [each for each in self._variants(variant.values_of("propertyNames")) if "string" in each.types]
        if all(each.values is not None for each in keys):
            names = [name for each in keys for name in each.listed if self._accepts(self.write(each), name)]
            return {"enum": [name for name in names if isinstance(name, str)]}
        written = self.write(keys[0])
        if len(keys) > 1 or not isinstance(written, dict):
            raise ValueError("a union in propertyNames cannot be enforced; write it as one pattern")
        return written | {"type": "string"} if written.keys() - {"type"} else None

    def _accepts(self, schema: Schema, value: Any) -> bool:
        return self._probe(schema, json.dumps(value, ensure_ascii=False))

    def _matches_another_name(self, pattern: str, names: list[str]) -> bool:
        others = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: True}}
        return self._probe({"type": "object", "additionalProperties": False, **others}, '{"')

    def _array(self, variant: _Variant) -> dict[str, Any]:
        lists = [_item_schemas(part) for part in variant.parts]
        prefix = [
            self.rewrite([own[index] if index < len(own) else rest for own, rest in lists])
            for index in range(max(len(own) for own, _ in lists))
        ]
        return {"items": self.rewrite([rest for _, rest in lists])} | ({"prefixItems": prefix} if prefix else {})


class _References:
    """Finds the target of a `$ref` within the document: by JSON pointer, `$id` or `$anchor`."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._named: dict[str, Any] = {"": root}
        self._bases: dict[int, str] = {}
        for node, base in _objects_in(root, ""):
            if "$ref" in node:
                self._bases[id(node)] = base
            self._named.setdefault(base, node)
            anchor = node.get("$anchor")
            if isinstance(anchor, str):
                self._named[f"{base}#{anchor}"] = node
            name = node.get("$id")
            if isinstance(name, str) and name.startswith("#"):
                self._named[base + name] = node

    def target(self, schema: dict[str, Any]) -> Any:
        address, _, fragment = schema["$ref"].partition("#")
        base = urljoin(self._bases[id(schema)], address) if address else self._bases[id(schema)]
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{base}#{fragment}"]
            node = self._named[base]
            for step in unquote(fragment).split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {schema['$ref']} points to nothing in this schema") from None
        return node


def _objects_in(node: Any, base: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each JSON object, outermost first, with the URI that its references are relative to."""
    if isinstance(node, dict):
        name = node.get("$id")
        if isinstance(name, str) and not name.startswith("#"):
            base = urldefrag(urljoin(base, name)).url
        yield node, base
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _objects_in(child, base)


def _plain_constraints(part: dict[str, Any]) -> dict[str, Any]:
    """Bounds that llguidance cannot hold are moved inward, or dropped if they only restate float64's range."""
    plain = {keyword: value for keyword, value in part.items() if keyword in _PLAIN}
    for keyword, sign in zip(_BOUNDS, (-1, -1, 1, 1), strict=True):
        bound = plain.get(keyword)
        if isinstance(bound, int | float) and sign * bound > _MAX_BOUND:
            plain[keyword] = sign * _MAX_BOUND
            if sign * bound >= _NO_BOUND:
                del plain[keyword]
    return plain


def _own_extras(part: dict[str, Any]) -> list[Schema]:
    """What one schema asks of the properties that it does not list, whatever is merged with it."""
    if "additionalProperties" in part:
        return [part["additionalProperties"]]
    stands_alone = not _COMPOSITION & part.keys()
    return [part["unevaluatedProperties"]] if stands_alone and "unevaluatedProperties" in part else []


def _pattern_schemas(variant: _Variant) -> dict[str, list[Schema]]:
    patterns: dict[str, list[Schema]] = {key: [] for each in variant.values_of("patternProperties") for key in each}
    for pattern, part in itertools.product(patterns, variant.parts):
        own = part.get("patternProperties", {})
        patterns[pattern] += [own[pattern]] if pattern in own else _own_extras(part)
    return patterns


def _item_schemas(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """Those of an array's first items, and the one of the rest. Drafts before 2020 give the first as `items`."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)
