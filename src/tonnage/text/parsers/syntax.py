"""The data that describes a reply's format. One description is read, written, and turned into a grammar.

Markup is a tuple of pieces, spelled as the model's chat template spells them. Each marker is a piece of its own, but
for white space beside it. A writer and a grammar keep to that white space; the parser takes any, or none.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tonnage.text.parsers.markers import is_marker

Thinking = Literal["inside", "possible", "over"]  # the state of the model's reasoning, where the reply begins


class Slot(enum.Enum):
    """A piece of markup that differs from call to call."""

    NAME = enum.auto()
    NUMBERED_NAME = enum.auto()  # `name:0`, which is also the call's id
    ID = enum.auto()  # nine letters and digits, which are not kept


@dataclass(frozen=True)
class Maybe:
    """Markup that the parser does not insist on. If it `is_usual`, a writer and a grammar do."""

    pieces: "Markup"
    is_usual: bool = False


Markup = tuple[str | Slot | Maybe, ...]


def maybe(*pieces: str | Slot | Maybe) -> Maybe:
    return Maybe(pieces)


def usually(*pieces: str | Slot) -> Maybe:
    return Maybe(pieces, is_usual=True)


def words(markup: Markup, *, optional: bool = False) -> Iterator[str]:
    """The fixed text of some markup, cut at its white space."""
    for piece in markup:
        if isinstance(piece, str):
            yield from piece.split()
        elif isinstance(piece, Maybe) and (optional or piece.is_usual):
            yield from words(piece.pieces, optional=optional)


def markers_in(*markups: Markup) -> tuple[str, ...]:
    found = (word for markup in markups for word in words(markup, optional=True))
    return tuple(dict.fromkeys(filter(is_marker, found)))


@dataclass(frozen=True)
class JsonObject:
    """Arguments as a JSON object."""


@dataclass(frozen=True)
class JsonCall:
    """A JSON object that holds the function's `name`, and its arguments under this key."""

    key: str


@dataclass(frozen=True)
class Tags:
    """Arguments in tags. A string is written as it is and any other value as JSON, so only the schema tells which."""

    before_key: Markup
    after_key: Markup
    closing: str  # ends the value
    after: Markup = ()
    padding: str = ""  # on each side of the value, and no part of it
    may_omit_closing: bool = False  # models do, before a line that begins the next argument or ends the call


@dataclass(frozen=True)
class Literals:
    """Arguments as the literals of a language like JSON, with bare keys."""

    opening: str
    closing: str
    assign: str  # after an argument's key; nested objects have a colon
    comma: str
    raw_quote: str = ""  # around strings that have no escapes. Without one, strings and constants are Python's
    sorts_keys: bool = False


Arguments = JsonObject | JsonCall | Tags | Literals


@dataclass(frozen=True)
class CallSyntax:
    """One way to write calls: `begin`, then `head arguments tail` for each with `separator` between, then `end`."""

    head: Markup
    arguments: Arguments
    tail: Markup = ()
    separator: str = ""
    begin: Markup = ()
    end: Markup = ()
    starts_reply: bool = False  # no marker sets the calls apart, so they count only at the start of a reply
    needs_token: str = ""  # it is the syntax of the models whose vocabulary has this special token
    is_lapse: bool = False  # a mistake that models make: read if it names a tool on offer, and never written

    @cached_property
    def trigger(self) -> str:
        """The word that the parser looks for in a reply's text."""
        return next(words((*self.begin, *self.head)), "")

    @cached_property
    def start(self) -> tuple[str, ...]:
        """The words before the first call's name."""
        markup = (*self.begin, *self.head)
        slot = next((at for at, piece in enumerate(markup) if isinstance(piece, Slot)), len(markup))
        return *words(markup[:slot]), *(['{"name"'] if isinstance(self.arguments, JsonCall) else [])

    @property
    def markups(self) -> list[Markup]:
        markups, arguments = [self.begin, self.head, self.tail, self.end], self.arguments
        if isinstance(arguments, Tags):
            markups += [arguments.before_key, arguments.after_key, (arguments.closing,)]
        elif isinstance(arguments, Literals):
            markups.append((arguments.raw_quote,))
        return markups


HeaderField = Literal["role", "recipient", "channel", "content_type"]


@dataclass(frozen=True, eq=False)
class Messages:
    """A reply that is a series of messages. Each has a header, which says whom it is for. The prompt ends in one."""

    fields: Mapping[str, HeaderField]  # a header is made of these words, each followed by its field's value
    body: str  # ends a header
    endings: tuple[str, ...]  # end a message
    next_message: Markup  # from the end of one message to the point where a prompt ends
    content_header: Markup
    call_headers: tuple[Markup, ...]  # the first is the one that is written
    bare_field: HeaderField = "content_type"  # of a value with no word before it
    content_recipients: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    reasoning_channel: str | None = None
    reasoning_recipients: tuple[str, ...] = ()  # a message to one of these, or to `NAME.anything`, is reasoning
    function_prefix: str = ""  # of a recipient
    trims_body: bool = False


@dataclass(frozen=True, eq=False)
class ToolFormat:
    """A format of tool calls, which --tool-call-parser names."""

    syntaxes: tuple[CallSyntax, ...]
    messages: Messages | None = None  # each call is then the body of a message, and even plain replies need parsing
    prefix: str = ""  # a marker that a reply may begin with
    stop_markers: tuple[str, ...] = ()
    call_ids: Literal["uuid", "short", "numbered"] = "uuid"
    reasoning_parser: str | None = None  # that the same models use, where it is not plain `qwen3`
    template_phrase: str = ""  # tells `auto` of a template that neither writes a call nor explains one
    has_tool_role: bool = False  # its models read results in that role, even where the template writes no calls

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """A vocabulary may have them as special tokens, which the parser must see."""
        markups: list[Markup] = [(self.prefix,), *(each for syntax in self.syntaxes for each in syntax.markups)]
        if messages := self.messages:
            markups.append((*messages.fields, messages.body, *messages.endings))
        return markers_in(*markups)

    @property
    def usual_syntax(self) -> CallSyntax:
        return next(syntax for syntax in self.syntaxes if not syntax.needs_token)


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    """A format of reasoning, which --reasoning-parser names."""

    opening: Markup = ("<think>",)
    closing: Markup = ("</think>",)
    label: str = ""  # a word after the opening, which is no part of the reasoning
    default: Thinking = "possible"  # where a reply begins if its prompt does not say
    ends_at_call: bool = True  # a call that starts inside the reasoning ends it
    reopens: bool = False  # it may come anywhere in a reply, and more than once
    stays_in_content: bool = False  # with its markers, so that a client sends it back in the next turn
    tool_parser: str | None = None  # the reasoning is one of this format's messages, so each parser brings the other
    efforts: tuple[str, ...] = ()  # all that the model knows, where its template prints any `reasoning_effort`
    template_phrase: str = ""  # tells `auto` of this format, where others have the same markers
    fallback_variable: str = ""  # a template variable: if true, a reply that is all reasoning has that as content too

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return markers_in(self.opening, self.closing)

    @cached_property
    def open_marker(self) -> str:
        return next(words(self.opening))

    @cached_property
    def close_marker(self) -> str:
        return next(words(self.closing))
