"""Compiles a grammar in a short-lived child process, under limits that the kernel enforces.

llguidance counts work, not bytes, and a long chain of rules overflows its stack, which ends the process. So a grammar
is compiled in the engine's process only after it has passed here. The child runs this file, and imports no Tonnage.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

CHILD_BYTES = 14 << 20  # what the child holds before it compiles, less the libraries' pages that it shares with us
CPU_SECONDS = 3
_WALL_SECONDS = 60
_STACK_BYTES = 1 << 20  # half of the smallest stack that a thread of the engine may have


class Verdict(NamedTuple):
    error: str
    peak_bytes: int = 0
    kept_bytes: int = 0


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


def definition(outline: str, answer_format: str, answer: str) -> str:
    """The fields of a `GrammarSource`, as the one text that llguidance compiles."""
    from llguidance import grammar_from, regex_to_lark

    grammars = [{"lark_grammar": outline}]
    if answer_format == "regex":  # \d and \w are ASCII, as in a JSON schema's patterns
        answer_format, answer = "lark", f"start: /{regex_to_lark(answer, 'dw')}/"
    if answer_format:
        text = grammar_from(answer_format, answer)  # type: ignore[arg-type]
        inner = json.loads(text)["grammars"][0] if text.lstrip().startswith("{") else {"lark_grammar": text}
        grammars.append(inner | {"name": "answer"})
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def new_matcher(vocabulary: Any, text: str, lexer_states: int) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    # An object with 500 optional properties has some 2,000 items in a row.
    limits = LLParserLimits(max_lexer_states=lexer_states, max_items_in_row=4000, verbose_errors=False)
    return LLMatcher(vocabulary, text, log_level=0, limits=limits)


def try_grammar(source: Sequence[str], vocab_size: int, special: Mapping[int, str], limit_bytes: int) -> Verdict:
    """`special` has the names of the special tokens, which a grammar may refer to."""
    task = json.dumps([source, vocab_size, list(special.items()), limit_bytes, list(map(str, sys.path))]).encode()
    command = [sys.executable, "-I", "-S", __file__]
    try:
        child = subprocess.run(command, input=task, capture_output=True, timeout=_WALL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Verdict(f"it did not compile in {_WALL_SECONDS} s")
    if child.returncode > 0:
        raise RuntimeError(f"the grammar compiler could not run: {child.stderr.decode(errors='replace')[-2000:]}")
    if child.returncode:
        limits = f"{limit_bytes >> 20} MiB, {CPU_SECONDS} s or its stack"
        return Verdict(f"it is too large or too deeply nested: compiling it takes more than {limits}")
    return Verdict(*json.loads(child.stdout))


def _trial() -> None:
    source, vocab_size, special, limit_bytes, sys.path[:] = json.load(sys.stdin)
    from llguidance import LLTokenizer, TokenizerWrapper

    tokens, names = [b""] * vocab_size, dict(special)
    for token, name in names.items():
        tokens[token] = name.encode()
    for byte, token in zip(range(255), (token for token in range(vocab_size) if token not in names), strict=False):
        tokens[token] = bytes([byte])
    vocabulary = LLTokenizer(TokenizerWrapper(TokenTable(tokens, list(names))), slices=[])

    def compile_and_report() -> None:
        resident, own = _status_bytes("VmRSS"), _status_bytes("RssAnon")
        resource.setrlimit(resource.RLIMIT_DATA, (_status_bytes("VmData") + limit_bytes,) * 2)
        try:
            matcher = new_matcher(vocabulary, definition(*source), lexer_states=1 << 16)
            matcher.compute_bitmask()
            verdict = Verdict(matcher.get_error(), _status_bytes("VmHWM") - resident, _status_bytes("RssAnon") - own)
        except BaseException as error:  # from the conversion of GBNF, which is Python, or a panic
            verdict = Verdict(str(error) or "it is too large")
        print(json.dumps(verdict))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_and_report).start()


def _status_bytes(name: str) -> int:
    with open("/proc/self/status") as status:
        return int(status.read().partition(f"{name}:")[2].split()[0]) << 10


if __name__ == "__main__":
    _trial()
