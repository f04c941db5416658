"""The loop for a speech model. A job is a clip, and it holds a slot of the cache for one window at a time."""

import math
from array import array
from concurrent import futures
from dataclasses import dataclass, field

from tonnage.core.errors import InputError, NumericalError, TonnageError
from tonnage.core.sequences import EngineStats, SequenceInput, SequenceOutput, TierUse
from tonnage.core.sizes import format_bytes
from tonnage.models.whisper import SAMPLE_RATE, WINDOW_SAMPLES
from tonnage.planner.plan import Plan
from tonnage.speech import segmentation
from tonnage.speech.audio import AudioDecoder, Bookmark, Samples
from tonnage.speech.clips import Clip, ClipInput, Segment, compression_ratio
from tonnage.speech.network import Network, Span
from tonnage.speech.sampling import Draws
from tonnage.speech.vocabulary import Vocabulary

_WAIT_SECONDS = 0.05  # for the audio decoder, before the loop's owner looks at its commands again
# Whisper's own thresholds: for text that repeats itself, and for a window with no speech.
_LOOP_COMPRESSION = 2.4
_NO_SPEECH_PROB, _NO_SPEECH_LOGPROB = 0.6, -1.0
_STEADY_NO_SPEECH_PROB = 0.1  # in hum or hiss the model's own figure may be as low as 0.2, and it then makes words up
_SURE_LANGUAGE_PROB = 0.5
_WARMER, _WARMEST = 0.2, 1.0


@dataclass(eq=False)
class _Progress:
    job: SequenceInput
    clip: Clip
    start: int = 0  # of its next window, in samples
    bookmark: Bookmark = field(default_factory=Bookmark)
    transcript_bytes: int = 0
    language_prob: float = 0.0  # of the clip's language, in the window with speech that it was taken from


@dataclass(eq=False)
class _Turn:
    """A clip in a slot, whose samples are still being decoded or wait for the encoder."""

    progress: _Progress
    slot: int
    audio: futures.Future[tuple[Samples, Bookmark]]


@dataclass(eq=False)
class _Window:
    """A clip in a slot, whose text is being written."""

    progress: _Progress
    slot: int
    samples: Samples
    length: int  # how many of them the model has heard
    language: str
    language_prob: float
    prompt: list[int]
    no_speech_prob: float
    draws: Draws


class SpeechCore:
    def __init__(self, network: Network, vocabulary: Vocabulary, plan: Plan) -> None:
        self._network, self._vocabulary, self._plan = network, vocabulary, plan
        self._decoder = AudioDecoder()
        self._reader = futures.ThreadPoolExecutor(1, thread_name_prefix="tonnage-audio")
        self._waiting: dict[SequenceInput, _Progress] = {}  # a clip goes to the back after each window
        self._running: dict[SequenceInput, _Turn | _Window] = {}
        self._last_step_tokens = 0
        self._decoder_bytes = self._decoder.resident()

    def add(self, job: SequenceInput) -> None:
        if not isinstance(job, ClipInput):
            raise ValueError("a speech model's job must have a clip")
        self._waiting[job] = _Progress(job, job.clip, language_prob=float(job.clip.language is not None))

    def abort(self, job: SequenceInput) -> None:
        self._waiting.pop(job, None)
        if isinstance(turn := self._running.pop(job, None), _Turn):
            turn.audio.cancel()
        if isinstance(job, ClipInput):
            job.clip.data = b""  # a read that has begun now meets the file's end

    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def step(self) -> list[SequenceOutput]:
        """Fill the free slots, encode at most one window, and add a token to each of the others."""
        self._last_step_tokens = 0
        updates = self._start_turns()
        turns = [each for each in self._running.values() if isinstance(each, _Turn)]
        windows = [each for each in self._running.values() if isinstance(each, _Window)]
        if turns and not windows:
            futures.wait([turns[0].audio], _WAIT_SECONDS)
        if turns and turns[0].audio.done():  # they are read in order
            self._decoder_bytes = self._decoder.resident()
            updates += self._listen(turns[0])
        if windows:
            spans = [Span(w.slot, len(w.prompt) + len(w.draws.tokens) - 1, w.draws.tokens[-1:]) for w in windows]
            self._last_step_tokens += len(spans)
            for window, logits in zip(windows, self._network.logits(spans), strict=True):
                if not (logits < math.inf).all():
                    error = NumericalError("the model computed NaN or infinity for this clip: try --dtype float32")
                    updates += self._fail(window.progress.job, error)
                    continue
                window.draws.draw(logits)
                if window.draws.ended or len(window.prompt) + len(window.draws.tokens) >= self._plan.max_model_len:
                    updates += self._end_window(window)
        return updates

    def stats(self) -> EngineStats:
        capacity_bytes = self._network.cache.nbytes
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
        for job in [*self._waiting, *self._running]:
            self.abort(job)
        self._decoder.kill()
        self._reader.shutdown()
        self._decoder.close()

    def _start_turns(self) -> list[SequenceOutput]:
        free = set(range(self._plan.step.sequences)).difference(each.slot for each in self._running.values())
        updates = []
        for slot in sorted(free)[: len(self._waiting)]:
            progress = self._waiting.pop(next(iter(self._waiting)))
            # One sample more than a window tells whether the clip goes on.
            asked = (progress.clip.piece, progress.clip.size, progress.start, WINDOW_SAMPLES + 1, progress.bookmark)
            self._running[progress.job] = _Turn(progress, slot, self._reader.submit(self._decoder.read, *asked))
            updates.append(SequenceOutput(progress.job))
        return updates

    def _listen(self, turn: _Turn) -> list[SequenceOutput]:
        progress, vocabulary = turn.progress, self._vocabulary
        job, clip = progress.job, progress.clip
        try:
            samples, progress.bookmark = turn.audio.result()
        except TonnageError as error:
            return self._fail(job, error.with_traceback(None))
        if not len(samples) and not progress.start:
            return self._fail(job, InputError("the file holds no audio: check the recording", "file"))
        length = segmentation.window_length(samples)
        if segmentation.is_silent(samples[:length]):
            return self._advance(progress, length, len(samples))
        self._network.listen(turn.slot, samples[:length])
        # What the model expects first, with no prompt, is the language or else that nobody speaks.
        expected = self._network.logits([Span(turn.slot, 0, [vocabulary.start])])[0].softmax(0).numpy()
        language = max(vocabulary.languages, key=lambda code: expected[vocabulary.languages[code]])
        language_prob, no_speech_prob = (
            float(expected[at]) for at in (vocabulary.languages[language], vocabulary.no_speech)
        )
        clip.language = clip.language or language  # until a window with speech says better
        if no_speech_prob > _STEADY_NO_SPEECH_PROB and segmentation.is_steady(samples[:length]):
            return self._advance(progress, length, len(samples))
        if progress.language_prob >= min(language_prob, _SURE_LANGUAGE_PROB):
            language, language_prob = clip.language, progress.language_prob
        prompt = [*job.prompt, *vocabulary.task(language, clip.translate)]
        draws = self._first_draw(progress, turn.slot, prompt, job.sampling.temperature)
        self._running[job] = _Window(
            progress, turn.slot, samples, length, language, language_prob, prompt, no_speech_prob, draws
        )
        return []

    def _first_draw(self, progress: _Progress, slot: int, prompt: list[int], temperature: float) -> Draws:
        """It is a timestamp, and so never the end."""
        sampling = progress.job.sampling
        seed = hash((sampling.seed if sampling.temperature else 0, progress.start, temperature))
        draws = Draws(self._vocabulary, temperature, seed)
        draws.draw(self._network.logits([Span(slot, 0, prompt)])[0])
        self._last_step_tokens += len(prompt)
        return draws

    def _end_window(self, window: _Window) -> list[SequenceOutput]:
        progress, draws, vocabulary = window.progress, window.draws, self._vocabulary
        job, clip = progress.job, progress.clip
        repeats = compression_ratio(vocabulary.text(draws.tokens)) > _LOOP_COMPRESSION
        is_doubtful = repeats or draws.avg_logprob < _NO_SPEECH_LOGPROB
        if window.no_speech_prob > _NO_SPEECH_PROB and is_doubtful:
            return self._advance(progress, window.length, len(window.samples))
        if repeats and not draws.ended and draws.temperature < _WARMEST:
            warmer = min(_WARMEST, round(draws.temperature + _WARMER, 6))
            window.draws = self._first_draw(progress, window.slot, window.prompt, warmer)
            return []
        if not (is_doubtful and progress.language_prob):
            clip.language, progress.language_prob = window.language, 0.0 if is_doubtful else window.language_prob
        phrases, covered = segmentation.settle(window.samples, draws.tokens, vocabulary.first_timestamp, draws.ended)
        updates = []
        for phrase in phrases:
            text = vocabulary.text(phrase.tokens)
            if not text.strip(" \n." if is_doubtful else None):  # a lone full stop is what the model makes of a hum
                continue
            window_start, start, end = ((progress.start + at) / SAMPLE_RATE for at in (0, phrase.start, phrase.end))
            figures = (draws.temperature, draws.avg_logprob, window.no_speech_prob)
            segment = Segment(window_start, start, end, text, array("i", phrase.tokens), *figures)
            progress.transcript_bytes += segment.held_bytes
            if progress.transcript_bytes > clip.transcript_limit_bytes:
                limit = format_bytes(clip.transcript_limit_bytes)
                reason = f"the transcript is over the {limit} that a file of this size may have: send it in parts"
                return self._fail(job, InputError(reason, "file"))
            clip.segments.append(segment)
            updates += [SequenceOutput(job, token=token) for token in phrase.tokens]
        return updates + self._advance(progress, covered, len(window.samples))

    def _advance(self, progress: _Progress, covered: int, decoded: int) -> list[SequenceOutput]:
        """Give up the slot, with `covered` of the window's `decoded` samples done."""
        progress.start += covered
        progress.clip.seconds = progress.start / SAMPLE_RATE
        if covered == decoded:
            self.abort(progress.job)
            return [SequenceOutput(progress.job, finish_reason="stop")]
        del self._running[progress.job]
        self._waiting[progress.job] = progress
        return []

    def _fail(self, job: SequenceInput, error: Exception) -> list[SequenceOutput]:
        self.abort(job)
        return [SequenceOutput(job, error=error)]
