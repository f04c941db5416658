"""An audio clip to a request that is checked and admitted."""

from dataclasses import dataclass

from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
from tonnage.core.errors import InputError
from tonnage.core.sequences import Adapter, Sampling
from tonnage.engine.frontend.admission import OUTPUT_TOKEN_BYTES
from tonnage.engine.frontend.request_state import RequestState
from tonnage.engine.inputs.processor import InputProcessor, ProcessedInput, Submission
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.speech.clips import Clip, ClipInput
from tonnage.speech.vocabulary import Vocabulary


@dataclass(frozen=True)
class Audio:
    """An audio clip, in place of a prompt. Each of the request's outputs tells of new segments in `clip`.

    The caller leases the clip's bytes. Its transcript is leased here until the sequence ends and frees them.
    """

    clip: Clip
    context: str  # names and spellings to expect


@dataclass(frozen=True)
class _SpeechInput(ProcessedInput):
    input: ClipInput
    clip: Clip  # the caller's


class SpeechProcessor(InputProcessor[_SpeechInput]):
    """The input processor of a speech model."""

    def __init__(self, model: ServedModel, vocabulary: Vocabulary) -> None:
        super().__init__(model)
        self._vocabulary = vocabulary

    def admit(self, processed: _SpeechInput, request_id: str, arrival_time: float) -> RequestState:
        claim = self.admission.claim(None, processed.input.prompt, processed.input.max_tokens, processed.params)
        request = RequestState(request_id, None, [processed.input], processed.params, claim, arrival_time)
        request.clip = processed.clip
        request.clip.data = b""  # the loop's copy has the file, and frees it
        return request

    def _process(self, asked: Submission, adapter: Adapter | None) -> _SpeechInput:
        """Of the parameters, only the temperature and the seed apply."""
        if not (isinstance(asked.prompt, Audio) and isinstance(asked.params, SamplingParams)):
            raise self._refusal(asked)
        clip, vocabulary = asked.prompt.clip, self._vocabulary
        if clip.translate and not vocabulary.is_multilingual:
            raise InputError("this model knows only English: translating needs a multilingual Whisper", "model")
        clip.language = vocabulary.language(clip.language)
        tokens = vocabulary.context(asked.prompt.context, self._model.config.max_model_len // 2 - 1)
        sampling = Sampling(asked.params.temperature, seed=self._seed(asked.params.seed))
        own_clip = Clip(clip.data, clip.size, clip.language, clip.translate)
        seq_input = ClipInput(tokens, clip.transcript_limit_bytes // OUTPUT_TOKEN_BYTES, sampling, clip=own_clip)
        return _SpeechInput(
            SamplingParams(detokenize=False, output_kind=RequestOutputKind.DELTA), asked.priority, seq_input, clip
        )
