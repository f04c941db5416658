"""Output processing: detokenizes a request's new tokens into a RequestOutput, on its reader's thread."""

from tonnage.core.api.logprobs import Logprobs
from tonnage.core.api.outputs import CompletionOutput, RequestOutput
from tonnage.core.api.sampling_params import RequestOutputKind
from tonnage.engine.frontend.request_state import Choice, RequestState
from tonnage.text.sequence_text import SequenceText
from tonnage.text.tokenizer.base import Tokenizer

# A reader that fell behind catches up in deltas of this size, so that each one is small and quick to make.
MAX_DELTA_TOKENS = 64


class _Cursor:
    """How far one choice has been read."""

    __slots__ = ("cumulative_logprob", "finish_reason", "held", "sent_chars", "source", "text", "tokens")

    def __init__(self, source: SequenceText | None) -> None:
        self.source = source
        self.tokens = 0
        self.text = ""
        self.sent_chars = 0
        self.held = ""  # made from the tokens, but perhaps the start of a stop string
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None


class OutputProcessor:
    """The detokenizers of one request, which make its outputs at the pace of its reader."""

    def __init__(self, request: RequestState, tokenizer: Tokenizer) -> None:
        """Make it before the request is given to the tracker, which takes its inputs away."""
        params = request.params
        self.request = request
        self.done = False  # the last output has been read
        self._kind = params.output_kind
        self._has_stop_strings = bool(params.stop)
        self._token_text = tokenizer.token_text if params.detokenize else None
        self._cursors = [
            _Cursor(SequenceText(tokenizer, seq_input, flags_markers=True) if params.detokenize else None)
            for seq_input in request.seq_inputs
        ]
        self._is_first = True

    def pull(self) -> RequestOutput | None:
        """The next output, or None if there is no news. Raises the request's error, if it failed."""
        request = self.request
        ended = request.ended
        if request.error is not None:
            if ended:
                raise request.error
            return None
        if self.done or not (ended or self._may_stream()):
            return None
        is_delta = self._kind is RequestOutputKind.DELTA
        outputs, has_news = [], False
        for index, (choice, cursor) in enumerate(zip(request.choices, self._cursors, strict=True)):
            start = cursor.tokens
            moved = self._advance(choice, cursor)
            has_news |= moved
            if moved or not is_delta:
                outputs.append(self._completion(index, choice, cursor, start if is_delta else 0))
        if not has_news:
            return None
        self.done = all(cursor.finish_reason for cursor in self._cursors)
        prompt_logprobs = self._prompt_logprobs() if self._is_first or not is_delta else None
        self._is_first = False
        return RequestOutput(
            request.request_id,
            request.text,
            request.prompt,
            prompt_logprobs,
            outputs,
            self.done,
            request.metrics,
            request.cached_tokens,
        )

    def _may_stream(self) -> bool:
        """The first output carries the prompt's logprobs, so it waits for the sequence that computes them."""
        scored = self.request.prompt_logprobs
        is_scored = scored is None or len(scored) == len(self.request.prompt) - 1
        return is_scored and self._kind is not RequestOutputKind.FINAL_ONLY

    def _advance(self, choice: Choice, cursor: _Cursor) -> bool:
        finish_reason = choice.finish_reason
        start, stop = cursor.tokens, len(choice.tokens)
        if self._kind is RequestOutputKind.DELTA:
            cursor.text = ""
            if stop - start > MAX_DELTA_TOKENS:
                stop, finish_reason = start + MAX_DELTA_TOKENS, None
        if stop == start and finish_reason == cursor.finish_reason:
            return False
        if cursor.source is not None:
            text = cursor.held + "".join(map(cursor.source.push, choice.tokens[start:stop]))
            if finish_reason:
                text += cursor.source.flush()
            safe_chars = len(text)
            if self._has_stop_strings and (isinstance(choice.stop_reason, str) or not finish_reason):
                safe_chars = min(safe_chars, choice.safe_chars - cursor.sent_chars)
            cursor.text += text[:safe_chars]
            cursor.held, cursor.sent_chars = text[safe_chars:], cursor.sent_chars + safe_chars
        if choice.logprobs is not None:
            cursor.cumulative_logprob += choice.logprobs.total(start, stop)
        cursor.tokens, cursor.finish_reason = stop, finish_reason
        return True

    def _completion(self, index: int, choice: Choice, cursor: _Cursor, start: int) -> CompletionOutput:
        table, tokens = choice.logprobs, choice.tokens[start : cursor.tokens]
        is_deferred = len(tokens) > MAX_DELTA_TOKENS and not cursor.finish_reason
        output = CompletionOutput(
            index,
            cursor.text,
            [] if is_deferred else tokens.tolist(),
            None if table is None else cursor.cumulative_logprob,
            None if table is None else Logprobs(table, range(start, cursor.tokens), self._token_text),
            cursor.finish_reason,
            choice.stop_reason if cursor.finish_reason else None,
        )
        if is_deferred:
            output.defer_token_ids(tokens)
        return output

    def _prompt_logprobs(self) -> Logprobs | None:
        table = self.request.prompt_logprobs
        return None if table is None else Logprobs(table, range(-1, len(table)), self._token_text)
