"""Starts a speech model, and admits its clips. The thread, the admission and the readers are every model's."""

import logging
import random
import time
from dataclasses import dataclass

from tonnage.core.clips import Clip, ClipJob
from tonnage.core.errors import InputError
from tonnage.core.heap import return_free_memory
from tonnage.core.jobs import Sampling
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sampling_params import RequestOutputKind, SamplingParams
from tonnage.engine.admission import OUTPUT_TOKEN_BYTES
from tonnage.engine.args import EngineArgs
from tonnage.engine.async_engine import AsyncLLMEngine, RequestHandle
from tonnage.engine.generation import Generation
from tonnage.engine.preflight import require_fit, text_files
from tonnage.engine.reader import Reader
from tonnage.engine.request import Request
from tonnage.engine.served_model import Core, ModelConfig, ServedModel
from tonnage.models.config import Config
from tonnage.models.config_files import load_config
from tonnage.models.whisper import WhisperSpec
from tonnage.planner.hardware import detect_hardware
from tonnage.planner.report import render_plan
from tonnage.planner.speech import plan_speech
from tonnage.runner.library_module import require_packages
from tonnage.speech.vocabulary import Vocabulary
from tonnage.text.chat_template import ChatTemplate
from tonnage.text.hf_tokenizer import HfTokenizer

logger = logging.getLogger("tonnage")


class _SpeechConfig(ModelConfig):
    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return ("transcription",)


@dataclass(frozen=True, kw_only=True)
class SpeechModel(ServedModel):
    vocabulary: Vocabulary


def prepare_speech_model(args: EngineArgs, files: ModelFiles, spec: WhisperSpec, options: Options) -> SpeechModel:
    hardware = detect_hardware(options)
    require_packages("a speech recognition model", "av", "python_multipart", "torch", "transformers")
    if hardware.gpus:
        from tonnage.engine.gpu_context import with_measured_context

        hardware = detect_hardware(options, gpus=with_measured_context(hardware.gpus, here=True))
    plan = plan_speech(spec, hardware, options)
    require_fit(plan, files)
    tokenizer = HfTokenizer.load(text_files(args, files))
    return_free_memory()
    settings = {**load_config(files, options).values, **(files.json("generation_config.json") or {})}
    vocabulary = Vocabulary(tokenizer, Config(settings, f"the generation config of {files.name}"), spec.vocab_size)
    logger.info("%s", render_plan(plan, files.name))

    def load_core() -> Core:
        from tonnage.speech.core import SpeechCore
        from tonnage.speech.network import Network

        return SpeechCore(Network(files, spec, plan, options.dummy_weights), vocabulary, plan)

    config = _SpeechConfig(args.model, args.model_names[0], plan.max_model_len, spec.vocab_size, 0)
    generation = Generation({}, frozenset([vocabulary.end]), None)
    return SpeechModel(
        args, plan, config, generation, tokenizer, ChatTemplate({}, {}), load_core, vocabulary=vocabulary
    )


class SpeechEngine(AsyncLLMEngine):
    def __init__(self, model: SpeechModel) -> None:
        super().__init__(model)
        self.vocabulary = model.vocabulary
        self._seeds = random.Random(model.args.seed)

    async def submit_clip(
        self, clip: Clip, request_id: str, prompt: str = "", temperature: float = 0.0, seed: int | None = None
    ) -> RequestHandle:
        """Each output tells of new segments in `clip`.

        The caller leases the clip's bytes. Its transcript is leased here until the job ends and frees them.
        """
        arrival_time, vocabulary = time.time(), self.vocabulary
        params = SamplingParams(temperature=temperature, detokenize=False, output_kind=RequestOutputKind.DELTA)
        if clip.translate and not vocabulary.is_multilingual:
            raise InputError("this model knows only English: translating needs a multilingual Whisper", "model")
        clip.language = vocabulary.language(clip.language)
        tokens = await self._off_loop(lambda: vocabulary.context(prompt, self.model_config.max_model_len // 2 - 1))
        sampling = Sampling(params.temperature, seed=self._seeds.getrandbits(63) if seed is None else seed)
        job = ClipJob(tokens, clip.transcript_limit_bytes // OUTPUT_TOKEN_BYTES, sampling, clip=clip)
        claim = self._intake.admission.claim(None, tokens, job.max_tokens, params)
        request = Request(request_id, None, [job], params, self.tokenizer, claim, arrival_time)
        handle = RequestHandle(self, Reader(request, self.tokenizer))
        with self._handles_lock:
            self._handles.add(handle)
            self._thread.add(request)
        return handle


def engine_for(model: ServedModel) -> AsyncLLMEngine:
    """Loads the weights."""
    return SpeechEngine(model) if isinstance(model, SpeechModel) else AsyncLLMEngine(model)
