"""The routes that take audio."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tonnage.config.server_args import ServerArgs
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.errors import InputError
from tonnage.engine.inputs.speech import Audio
from tonnage.server.http.multipart import read_upload, upload_limit_bytes
from tonnage.server.http.streaming import EventStream, WatchedResponse, send_error, send_events, send_json, send_rest
from tonnage.server.protocol.requests import Body, Int, Name
from tonnage.server.protocol.route import ENDPOINTS, Route
from tonnage.server.routes.transcripts import MEDIA_TYPES, json_transcript, text_transcript, whole_text
from tonnage.server.serving.body import first_mistake
from tonnage.server.serving.request_context import RequestContext
from tonnage.server.serving.state import ServerState
from tonnage.speech.clips import Clip
from tonnage.text.tokenizer.long_text import PIECE_CHARS

logger = logging.getLogger(__name__)

# Fields that would change the result and are not implemented, each with the values that ask for nothing.
_UNSUPPORTED = {
    "chunking_strategy": ("auto",),
    "frequency_penalty": ("0",),
    "include": (),
    "keywords": (),
    "known_speaker_names": (),
    "known_speaker_references": (),
    "languages": (),
    "max_completion_tokens": (),
    "min_p": ("0",),
    "n": ("1",),
    "presence_penalty": ("0",),
    "repetition_penalty": ("1",),
    "timestamp_granularities": ("segment",),
    "top_k": ("0", "-1"),
    "top_p": ("1",),
    "use_beam_search": ("false",),
    "vllm_xargs": ("{}",),
    "watermarking": ("false",),
}


class AudioRequest(Body):
    """The fields of an audio request's form, besides `file`. An empty one means the default."""

    language: Name | None = None
    to_language: Name | None = None
    prompt: str = Field("", max_length=PIECE_CHARS // 2)
    hotwords: str = Field("", max_length=PIECE_CHARS // 2 - 1)  # they go before the prompt
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0.0, ge=0, le=2)
    seed: Int | None = None
    stream: bool = False
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False


class TranscriptionRoutes:
    """The handlers of /v1/audio/transcriptions and /v1/audio/translations."""

    def __init__(self, server: ServerState) -> None:
        self._server = server

    def routes(self) -> list[Route]:
        return [
            *ENDPOINTS["transcriptions"].routes(self.transcription, AudioRequest),
            *ENDPOINTS["translations"].routes(self.translation, AudioRequest),
        ]

    async def transcription(self, request: Request) -> Response:
        """Write down an audio file's speech, in its own language."""
        return await self._accept(request, translate=False)

    async def translation(self, request: Request) -> Response:
        """Write down an audio file's speech, in English."""
        return await self._accept(request, translate=True)

    async def _accept(self, request: Request, translate: bool) -> Response:
        engine, server_args = self._server.engine, self._server.server_args
        with contextlib.ExitStack() as held:
            lease = held.enter_context(engine.reserve.lease(0))
            upload = await read_upload(request, lease, upload_limit_bytes(engine.reserve))
            body = self._checked(upload.fields, translate)
            clip = Clip(upload.data, upload.size, body.language, translate)
            lease.resize(lease.amount - clip.size + clip.transcript_limit_bytes)  # the transcript succeeds the file
            with self._server.open_request(RequestContext, request, "trsl" if translate else "trsc") as ctx:
                if server_args.enable_log_requests:
                    shown = body.prompt[: server_args.max_log_len]
                    logger.info("Request %r: %d bytes, prompt %r", ctx.id, clip.size, shown)
                params = SamplingParams(temperature=body.temperature, seed=body.seed)
                context = " ".join(filter(None, (body.hotwords, body.prompt)))
                ctx.add(await engine.submit(Audio(clip, context), params, ctx.id))
            held.callback(ctx.close)
            reply = _Reply(ctx, clip, body, self._server.model_names[0], server_args)
            return WatchedResponse(reply.stream if body.stream else reply.whole, held.pop_all().close)

    def _checked(self, fields: dict[str, list[str]], translate: bool) -> AudioRequest:
        for key, values in fields.items():
            name = key.partition("[")[0]
            harmless = _UNSUPPORTED.get(name)  # an object's members come as name[member]
            for value in values:
                if value and harmless is not None and value.lower().removesuffix(".0") not in harmless:
                    advice = "leave it out" + (f", or give {harmless[0]}" if harmless else "")
                    raise InputError(f"{name}={value!r:.40} is not supported for audio: {advice}", name)
        try:
            body = AudioRequest.model_validate({name: values[-1] for name, values in fields.items() if values[-1]})
        except ValidationError as error:
            raise first_mistake(error, AudioRequest) from None
        self._server.adapter_for(body)
        if body.to_language not in (None, "en" if translate else body.language):
            advice = "Whisper writes the spoken language, or English through /v1/audio/translations"
            raise InputError(f"to_language={body.to_language!r:.40} is not supported here: {advice}", "to_language")
        if body.stream and body.response_format not in ("json", "text"):
            raise InputError(f"a stream has only text: leave out stream to get {body.response_format}", "stream")
        return body


@dataclass
class _Reply:
    ctx: RequestContext
    clip: Clip
    body: AudioRequest
    model_name: str
    server_args: ServerArgs

    async def whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self.ctx.deltas(self.ctx.prompts[0]):
                pass
        except Exception as error:
            return await send_error(error, scope, receive, send)
        if (asked := self.body.response_format) not in MEDIA_TYPES:
            return await send_json(send, json_transcript(self.clip, verbose=asked == "verbose_json"))
        headers = [(b"content-type", MEDIA_TYPES[asked] + b"; charset=utf-8"), (b"x-content-type-options", b"nosniff")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_rest(send, map(str.encode, text_transcript(self.clip, asked)))

    async def stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The status waits for the first text, so that a broken file gets its 400."""
        deltas = self.ctx.deltas(self.ctx.prompts[0])
        try:
            await anext(deltas)
        except Exception as error:
            return await send_error(error, scope, receive, send)

        async def forward(events: EventStream) -> None:
            sent, has_more = 0, True
            while has_more:
                while sent < len(self.clip.segments):
                    await events.send(self._delta(sent))
                    sent += 1
                has_more = await anext(deltas, None) is not None or sent < len(self.clip.segments)
            for event in self._last_events():
                await events.send(event)

        await send_events(send, forward, self.server_args.sse_keep_alive_interval)

    def _delta(self, number: int) -> dict[str, Any]:
        """Each event has both OpenAI's keys and vLLM's."""
        text = self.clip.segments[number].text
        text = text if number else text.lstrip()
        event = self._event({"content": text}, None) | {"type": "transcript.text.delta", "delta": text}
        is_counted = self.body.stream_include_usage and self.body.stream_continuous_usage_stats
        return event | {"usage": self._usage()} if is_counted else event

    def _last_events(self) -> Iterator[dict[str, Any]]:
        done = {"type": "transcript.text.done", "text": whole_text(self.clip), "usage": self._usage()}
        yield self._event({"content": ""}, "stop") | done
        if self.body.stream_include_usage or self.server_args.enable_force_include_usage:
            yield self._event({}, None) | {"choices": [], "usage": self._usage()}

    def _event(self, delta: dict[str, str], finish_reason: str | None) -> dict[str, Any]:
        return {
            "id": self.ctx.id,
            "object": "translation.chunk" if self.clip.translate else "transcription.chunk",
            "created": int(self.ctx.created),
            "model": self.model_name,
            "choices": [{"delta": delta, "finish_reason": finish_reason, "stop_reason": None}],
        }

    def _usage(self) -> dict[str, Any]:
        usage = self.ctx.usage().for_openai(with_details=False)
        openai = {"type": "tokens", "input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
        return usage | openai
