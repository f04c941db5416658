"""A conversation with a model that runs in this process."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, cast

from tonnage.cli.chat.conversation import Conversation, Turns, note_forgotten, show_piece
from tonnage.config.engine_args import EngineArgs
from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
from tonnage.core.errors import InputError
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.engine.inputs.processor import Submission
from tonnage.engine.inputs.text import TextInput
from tonnage.engine.llm_engine import LLMEngine
from tonnage.engine.startup.load import prepare_model
from tonnage.text.chat.messages import ChatInput

logger = logging.getLogger("tonnage")

_REPLY_TOKENS = 256  # old turns are forgotten to leave this much room, or a quarter of a short context


class LocalConversation(Conversation):
    """A conversation with a model that it loads."""

    def __init__(
        self, args: EngineArgs, sampling: Mapping[str, Any], system_prompt: str | None, variables: Mapping[str, Any]
    ) -> None:
        super().__init__(system_prompt)
        model = prepare_model(args)
        model.config.require("generate", "tonnage chat")
        if not model.chat_template.exists:
            raise InputError(f"{args.model} has no chat template: use an instruct model, or give --chat-template")
        self._params = SamplingParams(**{"max_tokens": None, **model.generation.defaults, **sampling})
        self._params.output_kind = RequestOutputKind.DELTA
        self._variables = variables
        self._engine = LLMEngine(model)

    def reply(self, message: str) -> None:
        turns, processed = self._fit([*self.turns, {"role": "user", "content": message}])
        answer, finish_reason = "", None
        with _interruptions() as interrupted:
            self._engine.add_processed("chat", processed)
            try:
                while self._engine.has_unfinished_requests() and not interrupted.is_set():
                    for output in self._engine.step():
                        answer += output.outputs[0].text
                        finish_reason = output.outputs[0].finish_reason
                        show_piece(output.outputs[0].text, sys.stdout)
            finally:
                self._engine.abort_request("chat")
        print(flush=True)
        if finish_reason == "length":
            logger.info("(cut off at %d tokens)", processed.max_tokens)
        self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _fit(self, turns: Turns) -> tuple[Turns, TextInput]:
        """The most recent turns that leave room for an answer, and the request that they make."""
        context = self._engine.model_config.max_model_len
        for start in range(0, len(turns), 2):
            is_last = start == len(turns) - 1
            prompt = ChatPrompt(ChatInput(self.system + turns[start:], variables=self._variables))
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
        note_forgotten(start)
        return turns[start:], processed


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Turn Ctrl-C into a flag, so that it never lands in the middle of a step."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
