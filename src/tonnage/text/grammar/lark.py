"""Everything that constrains a reply, written in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tonnage.core.api.structured_outputs import StructuredOutputsParams
from tonnage.core.errors import InputError
from tonnage.text.grammar.calls import CallRules, Mark, is_token, markup_rule
from tonnage.text.parsers.reasoning import THINK
from tonnage.text.parsers.syntax import ReasoningFormat, Thinking, ToolFormat
from tonnage.text.tokenizer.base import Tokenizer

# Left to choose its white space, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class GrammarSource(NamedTuple):
    """A request's grammar, before it is compiled."""

    # Lark, in which `@answer` stands for the other grammar. If a line `%style` gives an `ArgumentStyle`, the rules that
    # are JSON schemas stand for arguments in that style.
    outline: str
    answer_format: str  # one of llguidance's, or "" if there is no answer
    answer: str


def marks_of(tokenizer: Tokenizer) -> Mark:
    """A grammar's strings never match special tokens, so those go by their ids."""
    special = tokenizer.special_ids_by_name
    return lambda marker: f"<[{special[marker]}]>" if marker in special else json.dumps(marker)


def tool_rules(form: ToolFormat, schemas: Mapping[str, Any], several: bool, or_answer: bool, mark: Mark) -> str:
    """For `ReplyLayout.rules`: calls of these functions, by name, or the structured answer in their place."""
    calls = CallRules(form, mark)
    replies = [calls.calls("call", several)] if schemas else []
    replies += [calls.content("@answer")] if or_answer else []
    rules = [f"reply: {' | '.join(replies)}"]
    if style := calls.style:
        rules += [f"%style {json.dumps(style)}"]
    for number, (name, schema) in enumerate(schemas.items()):
        parameters = _schema_text({"type": "object", **(schema or _NO_PARAMETERS), "title": name}, None)
        rules += [f"call_{number}: {calls.call(name, f'arguments_{number}')}"]
        rules += [f"arguments_{number}: %json {parameters}"]
    if schemas:
        rules += ["call: " + " | ".join(f"call_{number}" for number in range(len(schemas)))]
    return "\n".join(rules)


def grammar_source(
    answer: StructuredOutputsParams | None,
    rules: str | None,
    thinking: Thinking,
    mark: Mark,
    reasoning: ReasoningFormat = THINK,
) -> GrammarSource:
    # Forcing would spell out the whole of a fixed text at once, however long it is.
    lines = ['%llguidance {"no_forcing": true}', *_start_rules(reasoning, thinking, mark), rules or "reply: @answer"]
    return GrammarSource("\n".join(lines), *(_answer(answer) if answer else ("", "")))


def _start_rules(form: ReasoningFormat, thinking: Thinking, mark: Mark) -> list[str]:
    if thinking == "over":
        return ["start: reply"]
    opening, closing = markup_rule(form.opening, mark), mark(form.close_marker)
    # As text, the closing marker ends the reasoning where it first appears.
    reasoning = f"reasoning{'' if is_token(closing) else '[lazy]'}: /(?s:.*)/ {closing}"
    after = markup_rule(form.closing[1:], mark) or "/\\n\\n?/?"
    if thinking == "possible":
        return [f"start: ({opening} reasoning {after})? reply", reasoning]
    repeated = mark(form.open_marker)  # as text, it is part of the reasoning
    opening = f"{repeated}?" if is_token(repeated) and not form.tool_parser else ""
    return [f"start: {opening} reasoning {after} reply", reasoning]


def _answer(params: StructuredOutputsParams) -> tuple[str, str]:
    if params.regex is not None:
        return "regex", params.regex
    if params.grammar is not None:
        return "grammar", params.grammar
    if params.choice is not None:  # as one lexeme, so that one choice may begin another
        return "lark", "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in params.choice)
    return "json", _schema_text({"type": "object"} if params.json is None else params.json, params.whitespace_pattern)


def _schema_text(schema: Any, whitespace_pattern: str | None) -> str:
    spacing = _ONE_LINE if whitespace_pattern is None else {"whitespace_pattern": whitespace_pattern}
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        return json.dumps({**parsed, "x-guidance": spacing}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the schema is not a JSON object: {error}", "structured_outputs") from None
