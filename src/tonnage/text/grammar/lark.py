"""Everything that constrains a reply, written in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tonnage.core.api.structured_outputs import StructuredOutputsParams
from tonnage.core.errors import InputError
from tonnage.text.parsers.layout import Thinking
from tonnage.text.parsers.reasoning import CLOSE, OPEN
from tonnage.text.parsers.tool_formats import Mark, ToolFormat, is_token
from tonnage.text.tokenizer.base import Tokenizer

# Left to choose its white space, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class GrammarSource(NamedTuple):
    """A request's grammar, before it is compiled."""

    outline: str  # Lark, in which `@answer` stands for the other grammar
    answer_format: str  # one of llguidance's, or "" if there is no answer
    answer: str


def marks_of(tokenizer: Tokenizer) -> Mark:
    """A grammar's strings never match special tokens, so those go by their ids."""
    special = tokenizer.special_ids_by_name
    return lambda marker: f"<[{special[marker]}]>" if marker in special else json.dumps(marker)


def tool_rules(form: ToolFormat, schemas: Mapping[str, Any], several: bool, or_answer: bool, mark: Mark) -> str:
    """For `ReplyLayout.rules`: calls of these functions, by name, or the structured answer in their place."""
    replies = [form.calls_rule("call", several, mark)] if schemas else []
    replies += [form.content_rule("@answer", mark)] if or_answer else []
    rules = [f"reply: {' | '.join(replies)}"]
    for number, (name, schema) in enumerate(schemas.items()):
        parameters = _schema_text({"type": "object", **(schema or _NO_PARAMETERS), "title": name}, None)
        rules += [f"call_{number}: {form.call_rule(name, f'arguments_{number}', mark)}"]
        rules += [f"arguments_{number}: %json {parameters}"]
    if schemas:
        rules += ["call: " + " | ".join(f"call_{number}" for number in range(len(schemas)))]
    return "\n".join(rules)


def grammar_source(
    answer: StructuredOutputsParams | None, rules: str | None, thinking: Thinking, mark: Mark
) -> GrammarSource:
    # Forcing would spell out the whole of a fixed text at once, however long it is.
    lines = ['%llguidance {"no_forcing": true}', *_start_rules(thinking, mark), rules or "reply: @answer"]
    return GrammarSource("\n".join(lines), *(_answer(answer) if answer else ("", "")))


def _start_rules(thinking: Thinking, mark: Mark) -> list[str]:
    if thinking == "over":
        return ["start: reply"]
    opening = mark(OPEN)
    if not is_token(mark(CLOSE)):  # as text, it ends the reasoning where it first appears
        reasoning = f"reasoning[lazy]: /(?s:.*)/ {mark(CLOSE)}"
    else:
        reasoning = f"reasoning: /(?s:.*)/ {mark(CLOSE)}"
    if thinking == "possible":
        return [f"start: ({opening} reasoning /\\n\\n?/?)? reply", reasoning]
    special_opening = f"{opening}?" if is_token(opening) else ""  # as text, it is part of the reasoning
    return [f"start: {special_opening} reasoning /\\n\\n?/? reply", reasoning]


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
