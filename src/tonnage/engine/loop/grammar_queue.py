"""The queue in which a request's sequences wait for their grammar to compile (vLLM's `WAITING_FOR_FSM`)."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from tonnage.core.sequences import SequenceInput, SequenceOutput
from tonnage.engine.loop.grammars import CompiledGrammar, GrammarCompiler, GrammarConstraint
from tonnage.engine.loop.messages import AddWithGrammar, GrowLease
from tonnage.text.tokenizer.base import Tokenizer

_THREADS = 4


class GrammarQueue:
    """The sequences whose grammars are compiling. That can take seconds, so it has threads of its own."""

    def __init__(
        self, tokenizer: Tokenizer, grow_lease: Callable[[GrowLease], bool], wake: Callable[[], None] | None = None
    ) -> None:
        """A compiler's thread calls `wake` when it is done. Without `wake`, `add` waits for it."""
        self._compiler = GrammarCompiler(tokenizer)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tonnage-compile")
        self._grow_lease, self._wake = grow_lease, wake
        self._compiling: dict[Future[CompiledGrammar], list[SequenceInput]] = {}
        self._is_aborted: dict[int, bool] = {}  # for each sequence here

    def add(self, command: AddWithGrammar) -> None:
        compiled = self._threads.submit(self._compiler.compile, command.grammar)
        self._compiling[compiled] = command.seq_inputs
        self._is_aborted |= {seq_input.seq_id: False for seq_input in command.seq_inputs}
        if wake := self._wake:
            compiled.add_done_callback(lambda _: wake())
        else:
            wait([compiled])

    def abort(self, seq_id: int) -> bool:
        """Returns whether the sequence is here. If so it ends after the compiler, whose memory its leases cover."""
        if seq_id in self._is_aborted:
            self._is_aborted[seq_id] = True
        return seq_id in self._is_aborted

    def take_compiled(self) -> tuple[list[SequenceInput], list[SequenceOutput]]:
        """The sequences that can start now, with their constraints; and the last outputs of those that never will."""
        ready, ended = [], []
        for compiled in [each for each in self._compiling if each.done()]:
            error = compiled.exception()
            for seq_input in self._compiling.pop(compiled):
                if self._is_aborted.pop(seq_input.seq_id):
                    ended.append(SequenceOutput(seq_input.seq_id, finish_reason="abort"))
                elif error is not None:
                    failure = error if isinstance(error, Exception) else RuntimeError(f"llguidance panicked: {error}")
                    ended.append(SequenceOutput(seq_input.seq_id, error=failure))
                else:
                    ready.append(self._constrained(seq_input, compiled.result()))
        return ready, ended

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _constrained(self, seq_input: SequenceInput, grammar: CompiledGrammar) -> SequenceInput:
        seq_id, sampling = seq_input.seq_id, seq_input.sampling
        constraint = GrammarConstraint(
            grammar, sampling.stop_token_ids, lambda size_bytes: self._grow_lease(GrowLease(seq_id, size_bytes))
        )
        return replace(seq_input, sampling=replace(sampling, constraint=constraint))
