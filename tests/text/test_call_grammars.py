"""A forced call is written in the model's own format, and what the parser makes of it satisfies the tool's schema."""

import copy
import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.replies import read_reply
from tonnage import InputError
from tonnage.text.grammar.lark import grammar_source, tool_rules
from tonnage.text.grammar.trial import _Converter, new_matcher, try_grammar
from tonnage.text.parsers.markers import flagged
from tonnage.text.parsers.tool_formats import TOOL_FORMATS
from tonnage.text.parsers.value_types import parameter_types
from tonnage.text.parsers.writer import write_calls
from tonnage.text.reply_plan import ReplyPlan

SHORT = {"type": "string", "maxLength": 3}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "v": {"type": "boolean"}}}
# Each schema of a parameter, with a value that must be allowed.
VALUES = [
    ({"type": "string"}, 'a "b"\n<c> \\ é\n'),
    ({"type": "string", "minLength": 2, "maxLength": 3}, "é€"),
    ({"type": "string", "pattern": "^a\\d|x/y$", "maxLength": 5}, "-x/y"),
    ({"type": "string", "format": "date-time"}, "2024-02-29T23:59:01Z"),
    ({"type": "string", "format": "uri"}, "https://example.com/a?b=c#d"),
    ({"type": "integer", "minimum": -3, "maximum": 12}, -3),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 0.25),
    ({"type": "string", "enum": ["a", "ab", "", 1]}, "ab"),
    ({"enum": [None, True, 2, "x y", [1, {"a": "b"}]]}, [1, {"a": "b"}]),
    ({"anyOf": [SHORT, {"type": "null"}]}, None),
    ({"anyOf": [SHORT, {"type": "array", "items": {"type": "boolean"}, "minItems": 1}]}, [True, False]),
    ({"type": ["string", "integer"], "minimum": 500, "maxLength": 3}, "a1"),
    ({"type": "array", "prefixItems": [SHORT, {"const": 1}], "items": {"type": "null"}, "maxItems": 3}, ["a", 1]),
    ({"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3}, ["", "b"]),
    ({"$ref": "#/$defs/node"}, {"next": {"v": True}}),
    ({"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1}, {"k": True, "l": False}),
    ({}, "text"),
]
STYLES = ["qwen3_coder", "glm45", "gemma4", "pythonic"]


class Grammar:
    """A format's grammar for one tool `f`, on single bytes and, if it `has_tokens`, a special token for each marker."""

    def __init__(self, name, schema, has_tokens=False, several=False):
        form = self.form = TOOL_FORMATS[name]
        self.ids = {marker: 255 + index for index, marker in enumerate(form.markers) if has_tokens}
        converter = _Converter(255 + len(self.ids), {id_: marker for marker, id_ in self.ids.items()})

        def mark(word):
            return f"<[{self.ids[word]}]>" if word in self.ids else json.dumps(word)

        rules = tool_rules(form, {"f": copy.deepcopy(schema)}, several, False, mark)
        definition = converter.definition(*grammar_source(None, rules, "over", mark))
        self.start = new_matcher(converter.vocabulary, definition, 1 << 16)
        assert not self.start.is_error(), self.start.get_error()
        types = {"f": parameter_types(schema)}
        self.plan = ReplyPlan("over", form, frozenset("f"), types=types, token_markers=frozenset(self.ids))

    def takes(self, text):
        data = text.encode()
        for marker, id_ in self.ids.items():
            data = data.replace(marker.encode(), bytes([id_ - 254 + 0xF4]))  # bytes that UTF-8 never has
        matcher = self.start.deep_copy()
        tokens = [byte - 0xF4 + 254 if byte > 0xF4 else byte for byte in data]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def generate(self, draws):
        """A random reply, or None if it runs long. Markup is preferred, so that most end."""
        matcher, text = self.start.deep_copy(), b""
        pieces = {id_: flagged(marker).encode(errors="surrogatepass") for marker, id_ in self.ids.items()}
        closers = [each.encode() for each in ("\n</parameter>", *self.form.markers, *"\"'}]),01")]
        for _ in range(300):
            if matcher.is_accepting():
                return text.decode(errors="surrogatepass")
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: 255 + len(self.ids)]).tolist()
            assert allowed, text
            runs = [list(each) for each in closers if matcher.validate_tokens(list(each)) == len(each)]
            runs += [[token] for token in allowed if token >= 255]
            tokens = draws.choice(runs) if runs and draws.random() < 0.3 else [draws.choice(allowed)]
            assert matcher.consume_tokens(tokens)
            text += b"".join(pieces.get(token) or bytes([token]) for token in tokens)
        return None

    def check_random_calls(self, schema, count):
        draws = random.Random(0)
        replies = list(filter(None, (self.generate(draws) for _ in range(count))))
        assert replies
        for reply in replies:
            _, content, calls, is_whole = read_reply(self.plan, reply)
            assert is_whole and not content.strip(), reply
            for _, arguments in calls:
                jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.slow
@pytest.mark.parametrize("name", STYLES)
def test_each_kind_of_value_is_allowed_and_enforced(name):
    for number, (value_schema, value) in enumerate(VALUES):
        schema = {"properties": {"x": value_schema}, "required": ["x"], "$defs": {"node": NODE}}
        grammar = Grammar(name, schema, has_tokens=number % 2 == 0 and name != "qwen3_coder")
        assert grammar.takes(write_calls(grammar.form, [("f", json.dumps({"x": value}))])), value_schema
        grammar.check_random_calls(schema, 8)


@pytest.mark.slow
@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("name", sorted({id(form): name for name, form in TOOL_FORMATS.items()}.values()))
def test_every_format_has_a_grammar_that_its_parser_reads(name, has_tokens):
    schema = {"properties": {"a": SHORT, "b": {"type": "boolean"}}, "required": ["b"], "additionalProperties": False}
    Grammar(name, schema, has_tokens, several=True).check_random_calls(schema, 4)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("required", [[], ["y"]])
def test_any_of_the_optional_parameters_may_be_left_out_and_no_other_added(name, required):
    grammar = Grammar(name, {"properties": {key: {"const": 1} for key in "xyz"}, "required": required})
    for keys in ("", "x", "y", "z", "xy", "xz", "yz", "xyz", "yw", "yY"):
        text = write_calls(grammar.form, [("f", json.dumps(dict.fromkeys(keys, 1)))]).replace("Y", "y")
        assert grammar.takes(text) == (set(required) <= set(keys) <= set("xyz")), keys


@pytest.mark.slow
def test_many_optional_parameters_do_not_overflow_the_compilers_stack():
    schema = {"properties": {f"p{number}": {"type": "boolean"} for number in range(800)}}
    source = grammar_source(
        None, tool_rules(TOOL_FORMATS["gemma4"], {"f": schema}, False, False, json.dumps), "over", json.dumps
    )
    assert try_grammar(source, 255, {}, 64 << 20).error == ""


def test_the_grammar_allows_what_the_templates_teach():
    """Python's constants, a newline after the last call, and Gemma's keys in the order of the alphabet."""
    schema = {"properties": {"z": {"type": "boolean"}, "a": {"type": ["integer", "null"]}}, "required": ["z", "a"]}
    tags = "<parameter=z>\nTrue\n</parameter>\n<parameter=a>\nNone\n</parameter>\n"
    assert Grammar("qwen3_coder", schema, several=True).takes(
        f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>\n"
    )
    assert Grammar("gemma4", schema, has_tokens=True).takes("<|tool_call>call:f{a:None,z:true}<tool_call|>")


def test_a_name_that_the_format_cannot_write_is_refused():
    with pytest.raises(InputError, match="cannot write the name 'a>b'"):
        tool_rules(TOOL_FORMATS["qwen3_coder"], {"a>b": None}, False, False, json.dumps)
    with pytest.raises(ValueError, match=r"f: .* cannot write the parameter name 'a:b'"):
        Grammar("gemma4", {"properties": {"a:b": {}}})
