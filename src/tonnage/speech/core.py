"""The engine core of a speech model, which batches the 30-second windows of audio clips."""

import math
from array import array
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field

from tonnage.core.errors import InputError, NumericalError, TonnageError
from tonnage.core.sequences import EngineStats, SequenceInput, SequenceOutput, TierUse
from tonnage.core.sizes import format_bytes
from tonnage.models.whisper import SAMPLE_RATE, WINDOW_SAMPLES
from tonnage.planner.plan import Plan
from tonnage.speech import segmentation
from tonnage.speech.audio import AudioDecoder, Bookmark, Samples
from tonnage.speech.clips import Clip, ClipInput, Segment, WindowOutput, compression_ratio
from tonnage.speech.runner import Span, WhisperRunner
from tonnage.speech.sampling import WindowSampler
from tonnage.speech.vocabulary import Vocabulary

_WAIT_SECONDS = 0.05  # for the audio decoder, before the loop looks at its commands again
# Whisper's own thresholds: for text that repeats itself, and for a window with no speech.
_LOOP_COMPRESSION = 2.4
_NO_SPEECH_PROB, _NO_SPEECH_LOGPROB = 0.6, -1.0
_STEADY_NO_SPEECH_PROB = 0.1  # in hum or hiss the model's own figure may be as low as 0.2, and it then makes words up
_SURE_LANGUAGE_PROB = 0.5
_WARMER, _WARMEST = 0.2, 1.0


@dataclass(eq=False)
class _Progress:
    """How far a clip has been transcribed."""

    input: SequenceInput
    clip: Clip
    start: int = 0  # of its next window, in samples
    bookmark: Bookmark = field(default_factory=Bookmark)
    transcript_bytes: int = 0
    language_prob: float = 0.0  # of the clip's language, in the window with speech that it was taken from


@dataclass(eq=False)
class _LoadingWindow:
    """A window in a slot, whose samples are still being read or wait for the encoder."""

    progress: _Progress
    slot: int
    audio: futures.Future[tuple[Samples, Bookmark]]


@dataclass(eq=False)
class _DecodingWindow:
    """A window in a slot, whose tokens the decoder is generating."""

    progress: _Progress
    slot: int
    samples: Samples
    length: int  # how many of them the model has heard
    language: str
    language_prob: float
    prompt: list[int]
    no_speech_prob: float
    sampler: WindowSampler


class SpeechCore:
    """The engine core for Whisper. A sequence is a clip, which holds a slot of the cache for one window at a time."""

    def __init__(self, runner: WhisperRunner, vocabulary: Vocabulary, plan: Plan) -> None:
        self._runner, self._vocabulary, self._plan = runner, vocabulary, plan
        self._decoder = AudioDecoder()
        self._audio_thread = futures.ThreadPoolExecutor(1, thread_name_prefix="tonnage-audio")
        self._waiting: dict[int, _Progress] = {}  # a clip goes to the back after each window
        self._running: dict[int, _LoadingWindow | _DecodingWindow] = {}
        self._last_step_tokens = 0
        self._decoder_bytes = self._decoder.resident()

    def add(self, seq_input: SequenceInput) -> None:
        if not isinstance(seq_input, ClipInput):
            raise ValueError("a speech model's input must have a clip")
        clip = seq_input.clip
        self._waiting[seq_input.seq_id] = _Progress(seq_input, clip, language_prob=float(clip.language is not None))

    def abort(self, seq_id: int) -> None:
        progress = self._waiting.pop(seq_id, None)
        if running := self._running.pop(seq_id, None):
            progress = running.progress
            if isinstance(running, _LoadingWindow):
                running.audio.cancel()
        if progress:
            progress.clip.data = b""  # a read that has begun now meets the file's end

    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def step(self) -> list[SequenceOutput]:
        """Fill the free slots, encode at most one window, and add a token to each of the others."""
        self._last_step_tokens = 0
        outputs = self._start_loading()
        all_loading = [each for each in self._running.values() if isinstance(each, _LoadingWindow)]
        windows = [each for each in self._running.values() if isinstance(each, _DecodingWindow)]
        if all_loading and not windows:
            futures.wait([all_loading[0].audio], _WAIT_SECONDS)
        if all_loading and all_loading[0].audio.done():  # they are read in order
            self._decoder_bytes = self._decoder.resident()
            outputs += self._encode(all_loading[0])
        if windows:
            spans = [Span(w.slot, len(w.prompt) + len(w.sampler.tokens) - 1, w.sampler.tokens[-1:]) for w in windows]
            self._last_step_tokens += len(spans)
            for window, logits in zip(windows, self._runner.logits(spans), strict=True):
                if not (logits < math.inf).all():
                    error = NumericalError("the model computed NaN or infinity for this clip: try --dtype float32")
                    outputs += self._fail(window.progress.input, error)
                    continue
                window.sampler.sample(logits)
                if window.sampler.ended or len(window.prompt) + len(window.sampler.tokens) >= self._plan.max_model_len:
                    outputs += self._end_window(window)
        return outputs

    def stats(self) -> EngineStats:
        capacity_bytes = self._runner.cache.nbytes
        return EngineStats(
            running=len(self._running),
            waiting=len(self._waiting),
            spilled=0,
            tiers=(
                TierUse("device", capacity_bytes, capacity_bytes // self._plan.step.sequences * len(self._running), 0),
            ),
            preemptions_total=0,
            prefix_queried_tokens_total=0,
            prefix_hit_tokens_total=0,
            spill_written_bytes_total=0,
            spill_read_bytes_total=0,
            weight_read_bytes_total=0,
            last_step_tokens=self._last_step_tokens,
            rank_host_bytes=self._decoder_bytes.now,
            rank_peak_host_bytes=self._decoder_bytes.peak,
        )

    def close(self) -> None:
        for seq_id in [*self._waiting, *self._running]:
            self.abort(seq_id)
        self._decoder.kill()
        self._audio_thread.shutdown()
        self._decoder.close()

    def _start_loading(self) -> list[SequenceOutput]:
        free = set(range(self._plan.step.sequences)).difference(each.slot for each in self._running.values())
        outputs = []
        for slot in sorted(free)[: len(self._waiting)]:
            seq_id = next(iter(self._waiting))
            progress = self._waiting.pop(seq_id)
            clip = progress.clip
            # One sample more than a window tells whether the clip goes on.
            audio = self._audio_thread.submit(
                self._decoder.read, clip.piece, clip.size, progress.start, WINDOW_SAMPLES + 1, progress.bookmark
            )
            self._running[seq_id] = _LoadingWindow(progress, slot, audio)
            outputs.append(SequenceOutput(seq_id))
        return outputs

    def _encode(self, loading: _LoadingWindow) -> list[SequenceOutput]:
        progress, vocabulary = loading.progress, self._vocabulary
        seq_input, clip = progress.input, progress.clip
        try:
            samples, progress.bookmark = loading.audio.result()
        except TonnageError as error:
            return self._fail(seq_input, error.with_traceback(None))
        if not len(samples) and not progress.start:
            return self._fail(seq_input, InputError("the file holds no audio: check the recording", "file"))
        length = segmentation.window_length(samples)
        if segmentation.is_silent(samples[:length]):
            return self._advance(progress, length, len(samples))
        self._runner.encode(loading.slot, samples[:length])
        # What the model expects first, with no prompt, is the language or else that nobody speaks.
        expected = self._runner.logits([Span(loading.slot, 0, [vocabulary.start])])[0].softmax(0).numpy()
        language = max(vocabulary.languages, key=lambda code: expected[vocabulary.languages[code]])
        language_prob, no_speech_prob = (
            float(expected[at]) for at in (vocabulary.languages[language], vocabulary.no_speech)
        )
        clip.language = clip.language or language  # until a window with speech says better
        if no_speech_prob > _STEADY_NO_SPEECH_PROB and segmentation.is_steady(samples[:length]):
            return self._advance(progress, length, len(samples))
        if progress.language_prob >= min(language_prob, _SURE_LANGUAGE_PROB):
            language, language_prob = clip.language, progress.language_prob
        prompt = [*seq_input.prompt, *vocabulary.task(language, clip.translate)]
        sampler = self._first_sample(progress, loading.slot, prompt, seq_input.sampling.temperature)
        self._running[seq_input.seq_id] = _DecodingWindow(
            progress, loading.slot, samples, length, language, language_prob, prompt, no_speech_prob, sampler
        )
        return []

    def _first_sample(self, progress: _Progress, slot: int, prompt: list[int], temperature: float) -> WindowSampler:
        """Prefill a window, and sample its first token. That is a timestamp, and so never the end."""
        sampling = progress.input.sampling
        seed = hash((sampling.seed if sampling.temperature else 0, progress.start, temperature))
        sampler = WindowSampler(self._vocabulary, temperature, seed)
        sampler.sample(self._runner.logits([Span(slot, 0, prompt)])[0])
        self._last_step_tokens += len(prompt)
        return sampler

    def _end_window(self, window: _DecodingWindow) -> list[SequenceOutput]:
        progress, sampler, vocabulary = window.progress, window.sampler, self._vocabulary
        seq_input, clip = progress.input, progress.clip
        repeats = compression_ratio(vocabulary.text(sampler.tokens)) > _LOOP_COMPRESSION
        is_doubtful = repeats or sampler.avg_logprob < _NO_SPEECH_LOGPROB
        if window.no_speech_prob > _NO_SPEECH_PROB and is_doubtful:
            return self._advance(progress, window.length, len(window.samples))
        if repeats and not sampler.ended and sampler.temperature < _WARMEST:
            warmer = min(_WARMEST, round(sampler.temperature + _WARMER, 6))
            window.sampler = self._first_sample(progress, window.slot, window.prompt, warmer)
            return []
        if not (is_doubtful and progress.language_prob):
            clip.language, progress.language_prob = window.language, 0.0 if is_doubtful else window.language_prob
        phrases, covered = segmentation.settle(
            window.samples, sampler.tokens, vocabulary.first_timestamp, sampler.ended
        )
        segments = []
        for phrase in phrases:
            text = vocabulary.text(phrase.tokens)
            if not text.strip(" \n." if is_doubtful else None):  # a lone full stop is what the model makes of a hum
                continue
            window_start, start, end = ((progress.start + at) / SAMPLE_RATE for at in (0, phrase.start, phrase.end))
            segment = Segment(
                window_start,
                start,
                end,
                text,
                array("i", phrase.tokens),
                sampler.temperature,
                sampler.avg_logprob,
                window.no_speech_prob,
            )
            progress.transcript_bytes += segment.held_bytes
            if progress.transcript_bytes > clip.transcript_limit_bytes:
                limit = format_bytes(clip.transcript_limit_bytes)
                reason = f"the transcript is over the {limit} that a file of this size may have: send it in parts"
                return self._fail(seq_input, InputError(reason, "file"))
            segments.append(segment)
        return self._advance(progress, covered, len(window.samples), segments)

    def _advance(
        self, progress: _Progress, covered: int, decoded: int, segments: Sequence[Segment] = ()
    ) -> list[SequenceOutput]:
        """Give up the slot, with `covered` of the window's `decoded` samples done."""
        progress.start += covered
        seq_id, seconds = progress.input.seq_id, progress.start / SAMPLE_RATE
        outputs: list[SequenceOutput] = [
            WindowOutput(seq_id, language=progress.clip.language, seconds=seconds, segments=segments)
        ]
        outputs += [SequenceOutput(seq_id, token=token) for segment in segments for token in segment.tokens]
        if covered == decoded:
            self.abort(seq_id)
            return [*outputs, SequenceOutput(seq_id, finish_reason="stop")]
        del self._running[seq_id]
        self._waiting[seq_id] = progress
        return outputs

    def _fail(self, seq_input: SequenceInput, error: Exception) -> list[SequenceOutput]:
        self.abort(seq_input.seq_id)
        return [SequenceOutput(seq_input.seq_id, error=error)]
