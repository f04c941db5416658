"""Renders conversations within bounds on time and memory. The server and `LLM.chat` both come through here."""

import contextlib
import dataclasses
import os
import pickle
import threading
from collections.abc import Sequence

from tonnage.core.budget import Reserve
from tonnage.core.errors import EngineDeadError, InputError, TonnageError
from tonnage.core.process import finalize_in_this_process, return_free_memory
from tonnage.core.sizes import KIB, MIB, format_bytes
from tonnage.engine.inputs.lanes import TooSlowError
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.planner.memory.allowances import RENDERER_BYTES
from tonnage.text.chat.messages import ChatInput, without_image_data
from tonnage.text.chat.render_process import OutOfMemoryError, OutOfTimeError, RenderProcess
from tonnage.text.control_tokens import LITERAL_MARK, AddedTokens
from tonnage.text.mistral import MistralChat
from tonnage.text.reply_plan import ToolChoice

# CPU time. All requests share one process, for a short turn each. A render that outlasts it gets a process of its own.
TURN_SECONDS = 0.25
BASE_SECONDS, SECONDS_PER_MESSAGE, MAX_SECONDS = 5, 0.015, 60  # Gemma 4's template takes 13 s on 2,000 messages

# The first try's memory. A template makes several copies of the text, at up to four bytes a character.
_BYTES_PER_BYTE, _MIN_BYTES = 32, 512 * KIB
MAX_BYTES = 512 * MIB
_MAX_GROWTH_BYTES = 16 * MIB  # what the shared process may keep; a restart costs a tenth of a second or two


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    """A conversation, in place of a prompt."""

    chat: ChatInput
    images: Sequence[object] = ()  # those of its messages, fetched and checked
    cache_salt: str | None = None
    tool_choice: ToolChoice | None = None  # with one, the reply is planned for a parser


class ChatRenderer:
    """The engine's chat renderer, with its child processes. Safe to use from several threads."""

    def __init__(self, model: ServedModel, reserve: Reserve) -> None:
        self._template, self._reserve = model.chat_template, reserve
        self._images = model.images.marking
        self._guard = None
        if not model.args.allow_control_tokens_in_messages:
            self._guard = AddedTokens(model.tokenizer.added_tokens, LITERAL_MARK)
        growth_bytes = min(_MAX_GROWTH_BYTES, reserve.capacity_bytes // 16)
        reserve.set_aside(growth_bytes)
        self._shared = RenderProcess(self._template, self._guard, growth_bytes)
        self._shared_lock = threading.Lock()
        self._processes = {self._shared}
        self._pid, self._is_closed = os.getpid(), False
        finalize_in_this_process(self, self._shared.close)

    def render(self, chat: ChatInput, quickly: bool = False) -> str | Sequence[int]:
        """Text for the tokenizer, or token ids. `quickly` raises TooSlowError in place of a long render."""
        if not isinstance(chat.messages, list | tuple):
            raise InputError("messages must be a list of at least one message", "messages")
        if self._images:
            chat = dataclasses.replace(chat, messages=without_image_data(chat.messages), images=self._images)
        if isinstance(self._template, MistralChat):  # its work is linear, and no text spells its control tokens
            with self._reserve.lease(self._template.scratch_bytes(chat), "messages") as lease:
                tokens = self._template.render(chat)
                if lease.amount > _MIN_BYTES:
                    return_free_memory()
            return tokens
        try:
            pickled = pickle.dumps(chat)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"messages, tools and template variables must be plain data: {error}", "messages"
            ) from None
        try:
            return self._render_in(self._shared, pickled, TURN_SECONDS)
        except OutOfTimeError:
            if quickly:
                raise TooSlowError from None
        return self._render_alone(pickled, min(BASE_SECONDS + SECONDS_PER_MESSAGE * len(chat.messages), MAX_SECONDS))

    def pids(self) -> list[int]:
        return [pid for process in self._processes.copy() if (pid := process.pid)]

    def close(self) -> None:
        """End the processes, which fails the renders that are in progress. A forked child leaves them alone."""
        if os.getpid() != self._pid:
            return
        self._is_closed = True
        for process in self._processes.copy():
            process.kill()
        with self._shared_lock:
            self._shared.close()

    def _render_alone(self, pickled: bytes, cpu_seconds: float) -> str:
        process = RenderProcess(self._template, self._guard)
        with self._reserve.lease(RENDERER_BYTES, "messages"):
            self._processes.add(process)
            try:
                return self._render_in(process, pickled, cpu_seconds)
            except OutOfTimeError:
                raise _past_limit(f"{cpu_seconds:.3g} s of CPU time") from None
            finally:
                self._processes.discard(process)
                process.close()

    def _render_in(self, process: RenderProcess, pickled: bytes, cpu_seconds: float) -> str:
        """With the memory that such messages usually take, and then with all that one request may have."""
        room_bytes = self._reserve.capacity_bytes - (0 if process is self._shared else RENDERER_BYTES)
        max_bytes = min(MAX_BYTES, room_bytes // 2)
        usual_bytes = min(_MIN_BYTES + _BYTES_PER_BYTE * len(pickled), max_bytes // 2)
        for lease_bytes in (usual_bytes, max_bytes):
            turn = self._shared_lock if process is self._shared else contextlib.nullcontext()
            with turn, self._reserve.lease(lease_bytes, "messages"):
                try:
                    self._require_open()
                    # The child holds the prompt twice, at least. The last third is for the copy that arrives here.
                    return process.render(pickled, cpu_seconds, lease_bytes * 2 // 3)
                except OutOfMemoryError:
                    continue
                except TonnageError:
                    self._require_open()
                    raise
        raise _past_limit(f"{format_bytes(max_bytes)} of memory")

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineDeadError("the engine has been shut down")


def _past_limit(limit: str) -> InputError:
    return InputError(
        f"the chat template takes more than {limit} on this conversation, which is the limit: "
        "send fewer or shorter messages and tools, or check the template",
        "messages",
    )
