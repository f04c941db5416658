"""The ways in which models write tool calls. Each format has a reader, a writer, and a grammar for what it reads.

Text counts as a call once its name is known and its arguments have begun. What breaks off before that is content.
"""

import json
import re
import secrets
import string
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tonnage.text.parsers.events import Findings
from tonnage.text.parsers.scanner import Reading, Scanner, Trimmed

Mark = Callable[[str], str]  # from a marker's text to its spelling in a grammar
Calls = Sequence[tuple[str, str]]  # each a function's name, and its arguments as JSON

_NAME_CHARACTER = re.compile(r"[\w.:/-]")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")


class ToolFormat(ABC):
    """A format of tool calls, which --tool-call-parser names."""

    markers: tuple[str, ...]  # a vocabulary may have them as special tokens, which the reader must see
    stop_marker: str | None = None
    frames_content = False  # even a reply with no calls must be read

    @abstractmethod
    def read(self, scanner: Scanner, found: Findings, names: Collection[str]) -> Reading[None]:
        """Read to the end of the text. `names` are those of the tools on offer."""

    @abstractmethod
    def call_rule(self, name: str, arguments: str, mark: Mark) -> str:
        """The body of a Lark rule for one call, given the rule for its arguments."""

    @abstractmethod
    def calls_rule(self, call: str, several: bool, mark: Mark) -> str:
        """The same for a whole reply of calls."""

    def content_rule(self, content: str, mark: Mark) -> str:
        return content

    @abstractmethod
    def write_calls(self, calls: Calls) -> str:
        """Calls as the model writes them. This and the next two serve templates that know nothing of tools."""

    def write_result(self, text: str) -> str:
        return f"<tool_response>\n{text}\n</tool_response>"

    def describe_tools(self, tools: Sequence[Any]) -> str:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self.write_calls([("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')])
        return f"You may call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n{example}"

    def new_call_id(self) -> str:
        return f"chatcmpl-tool-{uuid.uuid4().hex}"


class Hermes(ToolFormat):
    """The Hermes format, which Qwen writes too: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    markers = ("<tool_call>", "</tool_call>")

    def read(self, scanner: Scanner, found: Findings, names: Collection[str]) -> Reading[None]:
        opening, closing = self.markers
        while (yield from scanner.until([opening], found.content)):
            scanner.keep(opening)
            if (yield from _read_json_call(scanner, found)):
                yield from scanner.until([closing], _discard)
            else:
                found.content(scanner.kept())

    def call_rule(self, name: str, arguments: str, mark: Mark) -> str:
        opening, closing = map(mark, self.markers)
        return f'{opening} "\\n" {_json_call_rule(name, "arguments", arguments)} "\\n" {closing}'

    def calls_rule(self, call: str, several: bool, mark: Mark) -> str:
        return _list_rule(call, '"\\n"', several)

    def write_calls(self, calls: Calls) -> str:
        return "\n".join(f"<tool_call>\n{_json_call(name, 'arguments', text)}\n</tool_call>" for name, text in calls)


class Llama3Json(ToolFormat):
    """Llama 3's format: the reply begins with `{"name": ..., "parameters": {...}}`, and `;` separates calls."""

    markers = ("<|python_tag|>",)

    def read(self, scanner: Scanner, found: Findings, names: Collection[str]) -> Reading[None]:
        found.content((yield from scanner.space()))
        yield from scanner.take(self.markers[0])
        scanner.keep()
        while (yield from _read_json_call(scanner, found, names)):
            scanner.keep()
            if (yield from scanner.take_after_space(";")) or (yield from scanner.take(",")):
                scanner.keep()
        found.content(scanner.kept())
        yield from scanner.until((), found.content)

    def call_rule(self, name: str, arguments: str, mark: Mark) -> str:
        return _json_call_rule(name, "parameters", arguments)

    def calls_rule(self, call: str, several: bool, mark: Mark) -> str:
        return f"""{mark(self.markers[0])}? {_list_rule(call, '"; "', several)}"""

    def write_calls(self, calls: Calls) -> str:
        return "; ".join(_json_call(name, "parameters", text) for name, text in calls)


class Mistral(ToolFormat):
    """Mistral's format: `[TOOL_CALLS]`, then a JSON list or, from tokenizer version 11, `name[ARGS]{...}` each."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def read(self, scanner: Scanner, found: Findings, names: Collection[str]) -> Reading[None]:
        while (yield from scanner.until(self.markers[:1], found.content)):
            scanner.keep(self.markers[0])
            if (yield from scanner.take_after_space("[")):
                while (yield from _read_json_call(scanner, found)):
                    closes = yield from scanner.take_after_space("]")
                    yield from scanner.take(",")
                    scanner.keep()
                    if closes:
                        break
            else:
                yield from self._read_named_call(scanner, found)
            found.content(scanner.kept())

    def _read_named_call(self, scanner: Scanner, found: Findings) -> Reading[None]:
        name = yield from scanner.word(_NAME_CHARACTER)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.word(_NAME_CHARACTER)
        yield from scanner.take("[ARGS]")
        yield from scanner.space()
        if name and (yield from scanner.peek()) == "{":
            yield from _stream_call(scanner, found, name)

    def call_rule(self, name: str, arguments: str, mark: Mark) -> str:
        if is_token(mark("[ARGS]")):
            return f"{json.dumps(name)} ({mark('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {mark('[ARGS]')} {arguments}"
        return _json_call_rule(name, "arguments", arguments)

    def calls_rule(self, call: str, several: bool, mark: Mark) -> str:
        opening = mark("[TOOL_CALLS]")
        if is_token(mark("[ARGS]")):
            return f"{opening} {_list_rule(call, opening, several)}"
        return f"""{opening} " "? "[" {_list_rule(call, '", "', several)} "]" """

    def write_calls(self, calls: Calls) -> str:
        return f"[TOOL_CALLS][{', '.join(_json_call(name, 'arguments', text) for name, text in calls)}]"

    def new_call_id(self) -> str:
        """Mistral's templates refuse any other kind."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class FunctionaryV2(ToolFormat):
    """functionary v2's format: messages, each to a function or to `all`. The prompt ends before the first's name."""

    markers = ("<|from|>", "<|recipient|>", "<|content|>")
    stop_marker = "<|stop|>"
    frames_content = True

    def read(self, scanner: Scanner, found: Findings, names: Collection[str]) -> Reading[None]:
        ends = ("<|from|>", "<|stop|>")
        while True:
            scanner.keep()
            yield from scanner.space()
            recipient = yield from scanner.word(_NAME_CHARACTER)
            is_framed = yield from scanner.take_after_space("<|content|>")
            heading = scanner.kept()
            if is_framed and recipient != "all" and names:
                found.begin_call(recipient)
                end = yield from self._read_arguments(scanner, found, ends)
            else:
                if is_framed:
                    yield from scanner.space()
                elif (yield from scanner.peek()):  # otherwise the reply was cut inside a heading
                    found.content(heading)
                end = yield from scanner.until(ends, found.content)
            if end != "<|from|>":
                break
            yield from scanner.until(["<|recipient|>"], _discard)
        yield from scanner.until((), _discard)

    def _read_arguments(self, scanner: Scanner, found: Findings, ends: tuple[str, str]) -> Reading[str | None]:
        """The code interpreter's are Python, not JSON."""
        yield from scanner.space()
        if (yield from scanner.peek()) != "{":
            found.end_call()
            end = yield from scanner.until(ends, Trimmed(found.arguments))
            if not found.has_arguments:
                found.arguments("{}")
            return end
        if (yield from scanner.json(found.arguments)):
            found.end_call()
        return (yield from scanner.until(ends, _discard))

    def call_rule(self, name: str, arguments: str, mark: Mark) -> str:
        return f'" "? {json.dumps(name)} "\\n" {mark("<|content|>")} " "? {arguments}'

    def calls_rule(self, call: str, several: bool, mark: Mark) -> str:
        return _list_rule(call, f'"\\n" {mark("<|from|>")} " "? "assistant\\n" {mark("<|recipient|>")}', several)

    def content_rule(self, content: str, mark: Mark) -> str:
        return self.call_rule("all", content, mark)

    def write_calls(self, calls: Calls) -> str:
        return "\n<|from|>assistant\n<|recipient|>".join(f"{name}\n<|content|>{text}" for name, text in calls)


TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "mistral": Mistral(),
    "functionary_v2": FunctionaryV2(),
}


def tool_format(parser: str | None) -> ToolFormat:
    """With no parser, calls are bare JSON, which any model can be made to write."""
    return TOOL_FORMATS[parser or "llama3_json"]


def _read_json_call(scanner: Scanner, found: Findings, names: Collection[str] | None = None) -> Reading[bool]:
    """Returns whether there was a call, which ends the scanner's `keep`.

    Where no marker sets calls apart from other JSON, an object with a name alone must name one of `names`.
    """
    if not (yield from scanner.take_after_space("{")):
        return False
    name = arguments = None
    while (key := (yield from _read_key(scanner))) in ("name", *_ARGUMENT_KEYS, *_OTHER_KEYS):
        if key in _ARGUMENT_KEYS and name and (yield from scanner.peek()) == "{":
            yield from _stream_call(scanner, found, name)
            while (yield from scanner.take_after_space(",")) and (yield from _read_key(scanner)):
                yield from _read_value(scanner)
            yield from scanner.take("}")
            return True
        if (value := (yield from _read_value(scanner))) is None:
            return False
        if key == "name":
            name = _unquoted(value)
        elif key in _ARGUMENT_KEYS:  # before the name, or null, or written as a string
            arguments = value if value[0] in "{[" else _unquoted(value) or "{}"
        if (yield from scanner.take_after_space("}")):
            if not name or (arguments is None and names is not None and name not in names):
                return False
            scanner.forget()
            found.begin_call(name)
            found.arguments(arguments or "{}")
            found.end_call()
            return True
        if not (yield from scanner.take(",")):
            break
    return False


def _stream_call(scanner: Scanner, found: Findings, name: str) -> Reading[None]:
    scanner.forget()
    found.begin_call(name)
    if (yield from scanner.json(found.arguments)):
        found.end_call()


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """Leaves the scanner at the key's value."""
    yield from scanner.space()
    key = _unquoted((yield from _read_value(scanner)))
    if not (yield from scanner.take_after_space(":")):
        return None
    yield from scanner.space()
    return key


def _read_value(scanner: Scanner) -> Reading[str | None]:
    """As it is written."""
    if (yield from scanner.peek()) not in ('"', "{", "["):
        return (yield from scanner.word(_NAME_CHARACTER)) or None
    pieces: list[str] = []
    return "".join(pieces) if (yield from scanner.json(pieces.append)) else None


def _unquoted(value: str | None) -> str | None:
    if not value or value[0] != '"':
        return None
    try:
        return str(json.loads(value)).encode().decode()  # which refuses half a surrogate pair
    except ValueError:
        return None


def _discard(text: str) -> None:
    pass


def _json_call(name: str, key: str, arguments: str) -> str:
    return f'{{"name": {json.dumps(name)}, "{key}": {arguments}}}'


def _json_call_rule(name: str, key: str, arguments: str) -> str:
    return json.dumps(f'{{"name": {json.dumps(name)}, "{key}": ') + f' {arguments} "}}"'


def _list_rule(item: str, separator: str, several: bool) -> str:
    return f"{item} ({separator} {item})*" if several else item


def is_token(spelling: str) -> bool:
    """Whether a `Mark` gave a special token, and not a string."""
    return not spelling.startswith('"')
