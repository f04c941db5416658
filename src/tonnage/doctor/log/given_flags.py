"""The flags in a log that decide what the server answers, with their whole values. The Tonnage command repeats them."""

import ast
import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from tonnage.config.engine_args import REFUSED_FLAGS

UNREADABLE = object()  # the value of a flag that the log shows only in part

_SWITCHES = ("enable_lora", "enable_auto_tool_choice", "language_model_only", "disable_sliding_window")
_LISTS = ("served_model_name", "lora_modules")
# The engine's header repeats these as they were given. Its other values are what the engine made of the flags.
_IN_HEADER = (
    *("revision", "tokenizer", "tokenizer_revision", "rope_scaling", "rope_theta", "served_model_name"),
    *("kv_cache_dtype", "mm_processor_kwargs", "reasoning_parser"),
)
_CARRIED = (
    *(*_IN_HEADER, *_SWITCHES, "lora_modules", "max_loras", "max_lora_rank", "config", "max_model_len"),
    *("dtype", "hf_overrides", "config_format", "load_format", "download_dir", "tokenizer_mode", "limit_mm_per_prompt"),
    *("runner", "convert", "task", "pooler_config", "override_pooler_config", "tool_call_parser"),
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
    *("generation_config", "override_generation_config"),
)
_SGLANG_NAMES = {
    "tokenizer_path": "tokenizer",
    "json_model_override_args": "hf_overrides",
    "lora_paths": "lora_modules",
    "context_length": "max_model_len",
}
# Markdown eats underscores. Flags that Tonnage refuses are read so that the fix can name them.
_NAMES = {
    **{name.replace("_", ""): name for name in (*_CARRIED, *REFUSED_FLAGS)},
    **{theirs.replace("_", ""): ours for theirs, ours in _SGLANG_NAMES.items()},
}

_FLAG = re.compile(r"""(?<![\w-])--([a-z][\w-]{1,40})((?:\.\w{1,40}){0,5})(?:=|['"]?,?\s+(?:- +)?|$)""")
_KEY = re.compile(r"""(?<![\w-])(\w{1,40})(?:=|['"]: ?)""")
_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"`]+)""")
_BARE_VALUE = re.compile(r"[^\s,)}]*")
_ADAPTER = re.compile(r"name='([^']*)', ?(?:lora_)?path='([^']*)'")


def flags_in_command(text: str) -> dict[str, Any]:
    """`text` holds a command's words, on one line."""
    flags: dict[str, Any] = {}
    matches = list(_FLAG.finditer(text))
    for match, following in zip_longest(matches, matches[1:]):
        if not (name := _NAMES.get(re.sub("[-_]", "", match[1]))):
            continue
        values = list(_words(text[match.end() : following.start() if following else None]))
        value: Any = True
        if values and name not in _SWITCHES:
            value = values if name in _LISTS else values[0]
        if path := match[2].split(".")[1:]:
            flags[name] = _with_key(flags.get(name), path, _decoded(value, value) if isinstance(value, str) else value)
        else:
            flags[name] = value
    return _stated(flags)


def flags_in_header(text: str, *, resolved: bool) -> dict[str, Any]:
    """`text` lists Python's values by their names. They are `resolved` in the engine's own header."""
    flags: dict[str, Any] = {}
    position = 0
    while match := _KEY.search(text, position):
        name, position = _NAMES.get(match[1].replace("_", "")), match.end()
        if name and name not in flags and (name in _IN_HEADER or not resolved):
            flags[name], length = _python_value(text[position:])
            position += length
    return _stated(flags)


def _stated(flags: dict[str, Any]) -> dict[str, Any]:
    """Without those that only repeat a default."""
    stated = {name: value for name, value in flags.items() if value and value not in ("auto", "main", "None")}
    template = str(stated.get("chat_template"))
    if "\n" in template or "{%" in template or "{{" in template:
        stated["chat_template"] = UNREADABLE  # reading a log does not keep a template's line breaks
    return {name: value for name, value in stated.items() if name in _CARRIED or value is not UNREADABLE}


def _words(text: str) -> Iterator[Any]:
    """The values between two flags, as far as anything that ends the command."""
    while (text := text.lstrip()) and not re.match(r"""['"]?[-`|&>#;]|\d>""", text):
        if enclosed := _enclosed(text):
            yield _decoded(enclosed[0], UNREADABLE)
            text = text[enclosed[1] :]
        elif word := _WORD.match(text):
            yield word[1] or word[2] or word[3] or ""
            text = text[word.end() :]
        else:
            return


def _python_value(text: str) -> tuple[Any, int]:
    """The value at the start of the text, and its length."""
    if enclosed := _enclosed(text):
        adapters = [f"{name}={path}" for name, path in _ADAPTER.findall(enclosed[0])]
        return adapters or _decoded(enclosed[0], UNREADABLE), enclosed[1]
    if text[:1] in ("'", '"') and (quoted := _WORD.match(text)):
        return quoted[1] or quoted[2], quoted.end()
    bare = _BARE_VALUE.match(text)
    word = bare[0] if bare else ""
    return _decoded(word, UNREADABLE if re.search("[<('\"]", word) else word), len(word)


def _enclosed(text: str) -> tuple[str, int] | None:
    """The dict or list at the start of the text, and its length with any quotes around it. It may be cut short."""
    if not (start := re.match(r"""['"]?(?=[{[])""", text)):
        return None
    depth = 0
    for bracket in re.finditer(r"[][{}]", text):
        depth += 1 if bracket[0] in "[{" else -1
        if not depth:
            return text[start.end() : bracket.end()], bracket.end() + start.end()
    return text, len(text)


def _decoded(text: str, otherwise: Any) -> Any:
    for decode in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(decode(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return otherwise


def _with_key(whole: Any, path: list[str], value: Any) -> Any:
    """What a dotted flag, like --hf-overrides.rope_scaling.factor, makes of its JSON."""
    if not path:
        return value
    known = whole if isinstance(whole, dict) else {}
    return known | {path[0]: _with_key(known.get(path[0]), path[1:], value)}
