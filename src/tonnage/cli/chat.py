"""`tonnage chat`: a chat in the terminal, on an engine in this process."""

import contextlib
import logging
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from tonnage.cli.command_line import read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
from tonnage.core.errors import InputError
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.engine.inputs.processor import Submission
from tonnage.engine.inputs.text import TextInput
from tonnage.engine.llm_engine import LLMEngine
from tonnage.engine.startup.load import prepare_model
from tonnage.text.chat.messages import ChatInput

logger = logging.getLogger("tonnage")

# A model's text must not drive the terminal: every control character but tab and newline, and the bidi overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_REPLY_TOKENS = 256  # old turns are forgotten to leave this much room, or a quarter of a short context


class Conversation:
    """A chat's history, and the engine that answers its next message."""

    def __init__(
        self, engine: LLMEngine, params: SamplingParams, system_prompt: str | None, variables: Mapping[str, Any]
    ) -> None:
        self._engine = engine
        self._params = params
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._variables = variables
        self.turns: list[dict[str, str]] = []

    def reply(self, message: str) -> None:
        """Stream the answer to stdout. Ctrl-C ends the answer, and keeps what there is of it."""
        turns, processed = self._fit([*self.turns, {"role": "user", "content": message}])
        answer, finish_reason = "", None
        with _interruptions() as interrupted:
            self._engine.add_processed("chat", processed)
            try:
                while self._engine.has_unfinished_requests() and not interrupted.is_set():
                    for output in self._engine.step():
                        answer += output.outputs[0].text
                        finish_reason = output.outputs[0].finish_reason
                        print(_CONTROLS.sub("", output.outputs[0].text), end="", flush=True)
            finally:
                self._engine.abort_request("chat")
        print(flush=True)
        if finish_reason == "length":
            logger.info("(cut off at %d tokens)", processed.max_tokens)
        self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], TextInput]:
        """The most recent turns that leave room for an answer, and the request that they make."""
        context = self._engine.model_config.max_model_len
        for start in range(0, len(turns), 2):
            is_last = start == len(turns) - 1
            prompt = ChatPrompt(ChatInput(self._system + turns[start:], variables=self._variables))
            try:
                processed = cast(
                    TextInput, self._engine.process(Submission(prompt, self._params, add_special_tokens=False))
                )
            except InputError as error:
                if is_last or error.param != "input_tokens":
                    raise
                continue
            if context - len(processed.prompt.tokens) >= min(_REPLY_TOKENS, context // 4):
                break
        if start:
            logger.info("(the context is full: forgetting the oldest %d messages)", start)
        return turns[start:], processed


def run(words: Sequence[str]) -> int:
    parser = FlagParser("chat", "Talk to a model. Each line is a message; /clear starts over, and Ctrl-D leaves.")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's system message")
    parser.add_argument("--quick", metavar="MESSAGE", help="answer this one message and leave")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 always picks the likeliest token")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="longest answer")
    flags, engine_args, server = read_command_line(parser, words)

    model = prepare_model(engine_args)
    model.config.require("generate", "tonnage chat")
    if not model.chat_template.exists:
        raise InputError(f"{engine_args.model} has no chat template: use an instruct model, or give --chat-template")
    chosen = {name: value for name in ("temperature", "max_tokens") if (value := getattr(flags, name)) is not None}
    params = SamplingParams(**{"max_tokens": None, **model.generation.defaults, **chosen})
    params.output_kind = RequestOutputKind.DELTA
    conversation = Conversation(LLMEngine(model), params, flags.system_prompt, server.default_chat_template_kwargs)
    if flags.quick is None:
        return talk(conversation)
    conversation.reply(flags.quick)
    return 0


def talk(conversation: Conversation) -> int:
    """At a terminal a bad message is reported and the talk goes on; in a pipe it ends the command."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() its line editing and history)
        logger.info("Type a message. Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.")
    while True:
        try:
            message = input("\n> " if is_terminal and sys.stdout.isatty() else "").strip()
            if message in ("/exit", "/quit", "/bye"):
                return 0
            if message == "/clear":
                conversation.turns.clear()
            elif message:
                conversation.reply(message)
        except EOFError:
            if is_terminal:
                print()
            return 0
        except InputError as error:
            if not is_terminal:
                raise
            logger.error("%s", error)


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Turn Ctrl-C into a flag, so that it never lands in the middle of a step."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
