"""Compiles a grammar in a short-lived child process, under limits that the kernel enforces.

llguidance counts work, not bytes, and a long chain of rules overflows its stack, which ends the process. So a grammar
is compiled in the engine's process only after it has passed here. The child also rewrites the grammar's JSON schemas.
"""

import functools
import itertools
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tonnage.core.process import return_free_memory, status_bytes
from tonnage.text.grammar.arguments import ArgumentRules, ArgumentStyle
from tonnage.text.grammar.json_schema import rewrite_schema

CPU_SECONDS = 3
_WALL_SECONDS = 60
_STACK_BYTES = 1 << 20  # half of the smallest stack that a thread of the engine may have
# The items in one row of llguidance's Earley parser. An object takes four for each optional property.
MAX_ROW_ITEMS = 8192
_START = "import sys; sys.path[:] = sys.argv[1:]; from tonnage.text.grammar.trial import main; main()"
_TOOL_SCHEMA = re.compile(r"^(\w+): %json (.*)$", re.MULTILINE)
_STYLE = re.compile(r"^%style (.*)$", re.MULTILINE)


class Verdict(NamedTuple):
    """The result of a trial compilation: an error, or the grammar with what it costs."""

    error: str
    definition: str = ""  # the one text that llguidance compiles
    width: int = 0  # of its widest schema: see `Rewritten`
    peak_bytes: int = 0
    kept_bytes: int = 0
    hit_limit: bool = False


class TokenTable:
    """A vocabulary, as llguidance reads it. One more id, after the last, is allowed wherever the text may end."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special_ids: Sequence[int]) -> None:
        self.eos_token_id = len(tokens)
        self.tokens = [*tokens, b"<end>"]
        self.special_token_ids = [*special_ids, self.eos_token_id]

    def __call__(self, text: object) -> list[int]:
        """llguidance encodes only text that it forces, and forcing is off."""
        return []


def new_matcher(vocabulary: Any, definition: str, lexer_states: int, row_items: int = MAX_ROW_ITEMS) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_lexer_states=lexer_states, max_items_in_row=row_items, verbose_errors=False)
    return LLMatcher(vocabulary, definition, log_level=0, limits=limits)


def child_bytes(vocab_size: int) -> int:
    """What the child holds before it compiles, less the libraries' pages that it shares with us."""
    return (12 << 20) + 48 * vocab_size


def try_grammar(source: Sequence[str], vocab_size: int, special: Mapping[int, str], limit_bytes: int) -> Verdict:
    """`special` has the names of the special tokens, which a grammar may refer to."""
    task = json.dumps([source, vocab_size, list(special.items()), limit_bytes]).encode()
    command = [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[3]), *map(str, sys.path)]
    try:
        child = subprocess.run(command, input=task, capture_output=True, timeout=_WALL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Verdict(f"it did not compile in {_WALL_SECONDS} s")
    if child.returncode > 0:
        raise RuntimeError(f"the grammar compiler could not run: {child.stderr.decode(errors='replace')[-2000:]}")
    if child.returncode == -signal.SIGXCPU:
        return Verdict(f"it is too large: compiling it takes more than {CPU_SECONDS} s")
    if child.returncode or not child.stdout:
        limits = f"{limit_bytes >> 20} MiB or its stack"
        return Verdict(f"it is too large or too deeply nested: compiling it takes more than {limits}", hit_limit=True)
    return Verdict(*json.loads(child.stdout))


class _Converter:
    """Turns the fields of a `GrammarSource` into a definition, on a vocabulary of single bytes and special tokens."""

    def __init__(self, vocab_size: int, special: Mapping[int, str]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = [b""] * vocab_size
        for token, name in special.items():
            tokens[token] = name.encode()
        self._byte_tokens = list(itertools.islice((id_ for id_ in range(vocab_size) if id_ not in special), 255))
        for byte, token in enumerate(self._byte_tokens):
            tokens[token] = bytes([byte])
        self.vocabulary = LLTokenizer(TokenizerWrapper(TokenTable(tokens, list(special))), slices=[])
        self.width = 0
        self._matcher = functools.lru_cache(8)(functools.partial(new_matcher, self.vocabulary, lexer_states=1 << 16))

    def definition(self, outline: str, answer_format: str, answer: str) -> str:
        from llguidance import grammar_from, regex_to_lark

        grammars = [{"lark_grammar": self._with_arguments(outline)}]
        if answer_format == "regex":  # \d and \w are ASCII, as in a JSON schema's patterns
            answer_format, answer = "lark", f"start: /{regex_to_lark(answer, 'dw')}/"
        if answer_format == "json":
            answer = self._rewrite(answer)
        if answer_format:
            text = grammar_from(answer_format, answer)  # type: ignore[arg-type]
            inner = json.loads(text)["grammars"][0] if text.lstrip().startswith("{") else {"lark_grammar": text}
            grammars.append(inner | {"name": "answer"})
        return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))

    def _with_arguments(self, outline: str) -> str:
        """The outline, with rules for the tools' arguments that llguidance can enforce."""
        if (styled := _STYLE.search(outline)) is None:
            return _TOOL_SCHEMA.sub(lambda rule: f"{rule[1]}: %json {self._rewrite(rule[2])}", outline)
        style, rules = ArgumentStyle(*json.loads(styled[1])), ArgumentRules(self._probe)

        def written(rule: re.Match[str]) -> str:
            schema = json.loads(self._rewrite(rule[2]))
            try:
                return f"{rule[1]}: {rules.arguments(style, schema, schema.pop('x-guidance'))}"
            except ValueError as error:
                raise ValueError(f"{json.loads(rule[2])['title']}: {error}") from None

        outline = _TOOL_SCHEMA.sub(written, _STYLE.sub("", outline))
        return "\n".join([outline, *rules.lines])

    def _rewrite(self, text: str) -> str:
        original = json.loads(text)
        try:
            schema, width = rewrite_schema(original, self._probe)
        except ValueError as error:
            raise ValueError(f"{original['title']}: {error}" if "title" in original else error) from None
        self.width = max(self.width, width)
        return json.dumps(schema | {"x-guidance": original["x-guidance"]}, separators=(",", ":"))

    def _probe(self, schema: Any, start: str) -> bool:
        matcher = self._matcher(json.dumps({"grammars": [{"json_schema": schema}]}))
        if matcher.is_error():
            if matcher.get_error().startswith("Unsatisfiable"):
                return False
            raise ValueError(matcher.get_error())
        tokens = [self._byte_tokens[byte] for byte in start.encode()]
        return bool(matcher.validate_tokens(tokens) == len(tokens))


def main() -> None:
    """The child: reads a task from stdin, and writes its verdict to stdout; nothing, if memory runs out."""
    source, vocab_size, special, limit_bytes = json.load(sys.stdin)
    converter = _Converter(vocab_size, dict(special))

    def compile_and_report() -> None:
        return_free_memory()
        resident, own, data = status_bytes("VmRSS", "RssAnon", "VmData")
        resource.setrlimit(resource.RLIMIT_DATA, (data + limit_bytes,) * 2)
        try:
            definition = converter.definition(*source)
            matcher = new_matcher(converter.vocabulary, definition, lexer_states=1 << 16)
            matcher.compute_bitmask()
            return_free_memory()
            peak, own_now = status_bytes("VmHWM", "RssAnon")
            sizes = peak - resident, own_now - own
            verdict = Verdict(matcher.get_error(), definition, converter.width, *sizes)
        except MemoryError:
            return
        except RecursionError:
            verdict = Verdict("it is too deeply nested")
        except BaseException as error:  # from a schema, from the conversion of GBNF, or a panic
            verdict = Verdict(str(error) or "it is too large")
        print(json.dumps(verdict))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_and_report).start()
