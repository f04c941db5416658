"""Kimi-K2.5's template gets its tools as TypeScript."""

import pytest

from tests.support.tiny_tokenizer import START, byte_level
from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.control_tokens import LITERAL_MARK, AddedTokens

TEMPLATE = ChatTemplate({"default": "{{ tools_ts_str if tools_ts_str else tools | tojson }}"}, {})
PORT = {"type": "object", "description": "A port.", "properties": {"next": {"$ref": "#/$defs/Port"}}}
TIDE = {
    "type": "object",
    "$defs": {"Port": PORT},
    "properties": {
        "unit": {"enum": ["m", 1, None], "default": "m"},
        "port": {"$ref": "#/$defs/Port"},
        "days": {"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0, "maximum": 6}},
        "neap": {"type": ["boolean", "null"], "default": False, "description": "One.\n\nTwo."},
        "notes": {"anyOf": [{"type": "object", "additionalProperties": {"type": "string"}}, {"type": "array"}]},
    },
    "required": ["port"],
    "additionalProperties": False,
}
DECLARED = """# Tools

## functions
namespace functions {
// A port.
interface Port {
  next?: Port
}
// Reads a gauge.
type f = (_: {
  port: Port,
  // minItems: 1
  days?: Array<
    // maximum: 6, minimum: 0
    number
  >,
  // One.

  // Two.
  // Default: False
  neap?: boolean | null,
  notes?: {
    [k: string]: string
  } | Array<any>,
  // Default: "m"
  unit?: "m" | 1 | None,
  [k: string]: never
}) => any;
type f = (_: {}) => any;
interface parameters {
  parent?: parameters
}
type f = (_: parameters) => any;
}
"""


def tool(parameters, **more):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **more}}


def rendered(*tools, guard=None):
    return TEMPLATE.render(ChatInput([{"role": "user", "content": "q"}], tools), guard)


def test_each_kind_of_schema():
    tree = {"properties": {"parent": {"$ref": "#"}}}
    assert rendered(tool(TIDE, description="Reads a gauge."), tool(None), tool(tree)) == DECLARED


@pytest.mark.parametrize("schema", [{"oneOf": [{"type": "string"}]}, {"$ref": "#/$defs/Absent"}, {"type": 7}, "x", [1]])
def test_one_schema_with_no_such_form_leaves_all_as_json(schema):
    assert rendered(tool(TIDE), tool({"properties": {"x": schema}})).startswith('[{"type": "function"')


def test_the_declaration_cannot_complete_a_control_token():
    tokenizer, forged = byte_level(), tool({"properties": {"x": {"type": "array", "items": {"type": "|start|"}}}})
    guarded = rendered(forged, guard=AddedTokens(tokenizer.added_tokens, LITERAL_MARK))
    assert START in tokenizer.encode(rendered(forged), add_special_tokens=False)
    assert START not in tokenizer.encode(guarded, add_special_tokens=False)


def test_a_wide_schema_does_not_search_its_required_names_for_each_field():
    class Unsearchable(list):
        __contains__ = None

    schema = {"properties": {"a": {}, "b": {"$ref": "#"}}, "required": Unsearchable(["a"])}
    assert "  a: any,\n  b?: parameters\n" in rendered(tool(schema))


def test_references_are_named_and_never_expanded():
    """Expanded, these would take 2^40 lines, or never end."""
    links = {f"T{i}": {"anyOf": [{"$ref": f"#/$defs/T{(i + 1) % 40}"}] * 2} for i in range(40)}
    assert "interface T39 T0 | T0\n" in rendered(tool({"$defs": links}))
