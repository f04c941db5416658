"""Schemas as pydantic, zod and OpenAPI write them: what their grammars take, and that all they generate is valid."""

import copy
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.support.schemas import FLAG, NULL, SCHEMAS, ref, whole
from tonnage import StructuredOutputsParams
from tonnage.text.grammar.lark import grammar_source
from tonnage.text.grammar.trial import _Converter, new_matcher

TEXT = {"type": "string"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    kitten: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    barks: bool = True


def listing(**properties):
    return {"type": "object", "properties": properties}


def requiring(**properties):
    return listing(**properties) | {"required": list(properties)}


def mapping(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": FLAG}


def matcher_of(schema):
    converter = _Converter(255, {})
    source = grammar_source(StructuredOutputsParams(json=copy.deepcopy(schema)), None, "over", json.dumps)
    matcher = new_matcher(converter.vocabulary, converter.definition(*source), 1 << 16)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def takes(start, value):
    matcher = start.deep_copy()
    return matcher.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode())) and matcher.is_accepting()


def generate(start, draws):
    """A random text of the grammar, or None if it runs long. Closing characters are preferred, so that most end."""
    matcher, text = start.deep_copy(), bytearray()
    while len(text) < 300:
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert allowed and not matcher.is_error(), text
        closing = [byte for byte in allowed if byte in b'"]},\xff']
        if (byte := draws.choice(closing if closing and draws.random() < 0.5 else allowed)) == 255:
            return text.decode()
        matcher.consume_token(byte)
        text.append(byte)
    return None


CASES = {
    "listed properties": (requiring(a=listing(b=FLAG)), [{"a": {}}], [{"a": {}, "x": 1}, {"a": {"x": 1}}]),
    "no type": ({"properties": {"a": FLAG}}, [{"a": True}], [{"x": 1}, 1]),
    "no list": ({"type": "object", "required": ["a"]}, [{"a": 1, "x": 1}], [{}]),
    "more are allowed": (listing(a=FLAG) | {"additionalProperties": True}, [{"a": True, "x": 1}], []),
    "more are needed": (requiring(a=FLAG) | {"minProperties": 2}, [{"a": True, "x": 1}], [{"a": True}]),
    "a required name that is not listed": (listing(a=FLAG) | {"required": ["b"]}, [{"b": 1}], [{"b": 1, "x": 1}]),
    "properties named like keywords": (
        requiring(properties=FLAG, format=TEXT, **{"not": {"const": {"properties": {}, "format": "x"}}}),
        [{"properties": True, "format": "", "not": {"properties": {}, "format": "x"}}],
        [],
    ),
    "inheritance": (
        requiring(base=ref("base"), derived={"allOf": [ref("base"), requiring(b=FLAG, p=listing(y=FLAG))]})
        | {"$defs": {"base": requiring(p=listing(x=FLAG))}},
        [{"base": {"p": {}}, "derived": {"p": {"x": True, "y": True}, "b": True}}],
        [{"base": {"p": {"y": True}}, "derived": {"p": {}, "b": True}}, {"base": {"p": {}}, "derived": {"p": {}}}],
    ),
    "a union beside shared properties": (
        requiring(a=FLAG) | {"anyOf": [requiring(b=FLAG), requiring(c=FLAG)], "unevaluatedProperties": False},
        [{"a": True, "b": True}, {"a": True, "c": True}],
        [{"a": True, "b": True, "x": 1}],
    ),
    "a recursive union with default tags": (
        pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema(),
        [{"kind": "cat", "kitten": {"kitten": None}}, {"kind": "wolf", "barks": False}],
        [{}, {"kind": "cat", "barks": True}],
    ),
    "tags that are numbers": ({"oneOf": [requiring(k={"const": 1}), requiring(k={"const": 2})]}, [{"k": 2}], []),
    "a oneOf of names, types and values": (
        {"oneOf": [requiring(a=FLAG), requiring(b=FLAG), whole(), {"const": "x"}, {"const": "y"}]},
        [{"b": True}, 3, "y"],
        [{"a": True, "b": True}],
    ),
    "anchors and ids": (
        requiring(a={"$ref": "#flag"}, b={"$ref": "null.json"}, c={"$ref": "#/properties/a"})
        | {
            "$id": "https://example.com/a.json",
            "$defs": {"f": FLAG | {"$anchor": "flag"}, "n": NULL | {"$id": "null.json"}},
        },
        [{"a": True, "b": None, "c": False}],
        [{"a": None, "b": None, "c": False}],
    ),
    "any keys": (mapping(TEXT), [{"x": True, "": False}], [{"x": 1}]),
    "keys of an enum": (mapping(ref("k")) | {"$defs": {"k": {"enum": ["a", "b"]}}}, [{"b": True}], [{"x": True}]),
    "keys of a pattern": (mapping(TEXT | {"pattern": "^x[0-9]$"}), [{"x1": True}], [{"x": True}]),
    "keys of a length": (mapping({"minLength": 1}) | {"properties": {"": FLAG}}, [{"x": True}], [{"": True}]),
    "a pattern that matches only a listed key": (
        requiring(a=whole()) | {"patternProperties": {"^a$": {"maximum": 5}}, "additionalProperties": False},
        [{"a": 5}],
        [{"a": 6}],
    ),
    "a pattern's keys": (listing(a=FLAG) | {"patternProperties": {"^x": NULL}}, [{"x1": None}], [{"y": None}]),
    "float64": ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [1e30], []),
    "uint64": (whole(0, 2**64 - 1), [2**62], [-1, 2**64]),
    "unknown formats": (requiring(a=TEXT | {"format": "path"}, b={"format": "int32"}), [{"a": "", "b": 1}], []),
    "uuid4": (TEXT | {"format": "uuid4"}, ["12345678-1234-4234-8234-123456789abc"], ["a"]),
    "zod's email": (TEXT | {"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de"], ["a..b@c.de", "a@c"]),
    "zod's duration": (TEXT | {"format": "duration", "pattern": ZOD_DURATION}, ["P1DT2H"], ["P"]),
    "look-aheads": (TEXT | {"pattern": r"^(?=.*\d)(?=.*[)A])[0-9a)A]{2,4}$"}, ["1)", "aA1"], ["a1", "aA"]),
    "a decimal": (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5"], ["-."]),
    "keywords that ask for nothing": (
        listing(a={"not": {}}, b={"type": "array", "maxItems": 1, "uniqueItems": False}) | {"maxProperties": 2},
        [{"b": []}],
        [{"a": 1}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_takes_these_values_and_not_those(name):
    schema, taken, refused = CASES[name]
    start = matcher_of(schema)
    assert [value for value in (*taken, *refused) if takes(start, value)] == taken


def test_whatever_is_generated_satisfies_the_original():
    draws, checked = random.Random(0), 0
    for name, schema in (SCHEMAS | {name: case[0] for name, case in CASES.items() if name != "float64"}).items():
        start, validator = matcher_of(schema), jsonschema.Draft202012Validator(schema)
        for text in filter(None, (generate(start, draws) for _ in range(8))):
            assert validator.is_valid(json.loads(text)), (name, text)
            checked += 1
    assert checked > 500


def test_unset_keywords_and_an_older_draft_s_tuples_are_read():
    start = matcher_of({"type": "array", "items": [FLAG | {"enum": None, "required": True}], "additionalItems": False})
    assert takes(start, [True]) and not takes(start, [True, True])


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (listing(tags={"type": "array", "uniqueItems": True}) | {"title": "Post"}, "Post: tags: .*uniqueItems"),
        ({"oneOf": [{"type": "number"}, whole()]}, "oneOf may overlap"),
        ({"oneOf": [listing(a=FLAG), requiring(b=FLAG)]}, "oneOf may overlap"),
        (TEXT | {"format": "email", "pattern": "^(?!admin)"}, r"\(\?!admin\) cannot be enforced"),
        (TEXT | {"pattern": "^(?=a)a|b"}, "look-around"),
        (TEXT | {"format": "date", "maxLength": 3}, "Unsatisfiable"),
        (mapping({"pattern": "^a", "maxLength": 3}), "propertyNames with maxLength and pattern"),
        (listing(**{f"key{number}": FLAG for number in range(1501)}), "1,501 optional properties"),
        (listing(a=ref("missing")), "points to nothing"),
        (listing(a="string"), "a: a schema must be an object"),
        ({"properties": []}, "properties cannot be"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, reason):
    with pytest.raises(ValueError, match=reason):
        matcher_of(schema)
