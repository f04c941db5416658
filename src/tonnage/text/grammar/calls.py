"""Lark rules for a reply of tool calls, made from the description of their format."""

import json
import re
from collections.abc import Callable, Sequence

from tonnage.core.errors import InputError
from tonnage.text.grammar.arguments import ArgumentStyle
from tonnage.text.parsers.markup import PLAIN_NAME
from tonnage.text.parsers.syntax import CallSyntax, JsonCall, Literals, Markup, Maybe, Slot, Tags, ToolFormat, words
from tonnage.text.parsers.tags import value_endings

Mark = Callable[[str], str]  # from a word of markup to its spelling in a grammar

_SPACE_OR_WORD = re.compile(r"\s|\S+")


def is_token(spelling: str) -> bool:
    """Whether a `Mark` gave a special token, and not a string."""
    return not spelling.startswith('"')


def markup_rule(markup: Markup, mark: Mark, name: str = "") -> str:
    """Each word is a lexeme of its own. The lexer never goes back, so alternatives must be cut at the same places."""
    terms = []
    for piece in markup:
        if isinstance(piece, Maybe):
            terms.append(f"({markup_rule(piece.pieces, mark, name)}){'' if piece.is_usual else '?'}")
        elif piece is Slot.ID:
            terms.append("/[a-zA-Z0-9]{9}/")
        elif isinstance(piece, Slot):
            if not PLAIN_NAME.fullmatch(name):
                wanted = "letters, digits and _ . : / -"
                raise InputError(f"this model's call format cannot write the name {name!r}: use {wanted}", "tools")
            terms.append(json.dumps(name) + (" /:[0-9]{1,6}/" if piece is Slot.NUMBERED_NAME else ""))
        else:
            terms += map(mark, _SPACE_OR_WORD.findall(piece))
    return " ".join(terms)


class CallRules:
    """The rules of one format, in one vocabulary."""

    def __init__(self, form: ToolFormat, mark: Mark) -> None:
        self._form, self._mark = form, mark
        self._syntax = next(each for each in form.syntaxes if not each.needs_token or is_token(mark(each.needs_token)))

    def call(self, name: str, arguments_rule: str) -> str:
        syntax, messages = self._syntax, self._form.messages
        if isinstance(syntax.arguments, JsonCall):
            opening = f'{{"name": {json.dumps(name)}, "{syntax.arguments.key}": '
            arguments_rule = f'{json.dumps(opening)} {arguments_rule} "}}"'
        call = f"{self._rule(syntax.head, name)} {arguments_rule} {self._rule(syntax.tail)}"
        if messages is None:
            return call
        headers = " | ".join(self._rule(header, name) for header in messages.call_headers)
        return f"({headers}) {self._rule(syntax.begin)} {call} {self._rule(syntax.end)}"

    def calls(self, call_rule: str, several: bool) -> str:
        """A whole reply."""
        form, syntax = self._form, self._syntax
        separator = self._rule(form.messages.next_message if form.messages else (syntax.separator,))
        calls = f"{call_rule} ({separator} {call_rule})*" if several else call_rule
        if form.messages:
            return calls
        prefix = f"{self._mark(form.prefix)}?" if form.prefix else ""
        # Some models end each call with a newline, which must not commit them to another.
        end = '"\\n"?' if several and syntax.tail and not syntax.end else self._rule(syntax.end)
        return f"{prefix} {self._rule(syntax.begin)} {calls} {end}"

    def content(self, content_rule: str) -> str:
        messages = self._form.messages
        return f"{self._rule(messages.content_header)} {content_rule}" if messages else content_rule

    @property
    def style(self) -> ArgumentStyle | None:
        """None if the arguments are JSON."""
        arguments = self._syntax.arguments
        if isinstance(arguments, Tags):
            return self._tag_style(self._syntax, arguments)
        return self._literal_style(arguments) if isinstance(arguments, Literals) else None

    def _tag_style(self, syntax: CallSyntax, tags: Tags) -> ArgumentStyle:
        end = tags.padding + tags.closing
        return ArgumentStyle(
            opening="",
            closing="",
            comma="",
            before_key=self._rule(tags.before_key),
            after_key=self._rule(tags.after_key),
            after_value=self._rule(tags.after),
            is_tagged=True,
            string_start=self._rule((tags.padding,)),
            string_end=end,
            string_end_token=self._token(end),
            forbidden=value_endings(syntax, tags),
            key_end=_any_of([next(words(tags.after_key)), "\n"]),
            sorts_keys=False,
        )

    def _literal_style(self, literals: Literals) -> ArgumentStyle:
        return ArgumentStyle(
            opening=json.dumps(literals.opening),
            closing=json.dumps(literals.closing),
            comma='"," " "?' if " " in literals.comma else '","',
            before_key="",
            after_key=json.dumps(literals.assign),
            after_value="",
            is_tagged=False,
            string_start=self._rule((literals.raw_quote,)),
            string_end=literals.raw_quote,
            string_end_token=self._token(literals.raw_quote),
            forbidden=[literals.raw_quote],
            key_end=_any_of([literals.assign, literals.closing, ",", "<"]),
            sorts_keys=literals.sorts_keys,
        )

    def _token(self, text: str) -> str:
        return self._rule((text,)) if is_token(self._mark(text.strip())) else ""

    def _rule(self, markup: Markup, name: str = "") -> str:
        return markup_rule(markup, self._mark, name)


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, texts))
