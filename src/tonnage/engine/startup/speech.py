"""Start-up of a speech model."""

import logging

from tonnage.config.engine_args import EngineArgs
from tonnage.config.generation_config import (
    WAIVE,
    GenerationConfig,
    model_settings,
    operator_settings,
    origin_of,
    require_implemented,
)
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.packages import require_extra
from tonnage.core.process import return_free_memory
from tonnage.core.sequences import Core
from tonnage.engine.inputs.served_model import ModelConfig, ServedModel
from tonnage.engine.startup.gpu_context import with_measured_context
from tonnage.engine.startup.preflight import require_fit, tokenizer_files
from tonnage.kernels.choose import require_backend
from tonnage.models.common.config import Config
from tonnage.models.config_files import load_config
from tonnage.models.whisper import WhisperSpec, require_usual_features
from tonnage.planner.hardware.detect import detect_hardware
from tonnage.planner.report import render_plan
from tonnage.planner.speech import plan_speech
from tonnage.speech.vocabulary import Vocabulary
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.tokenizer.hf import HfTokenizer

logger = logging.getLogger("tonnage")

# Beside those of any model, each with the value at which it does nothing here.
_UNIMPLEMENTED = {"repetition_penalty": 1, "do_sample": False, "condition_on_prev_tokens": False}


def prepare_speech_model(args: EngineArgs, files: ModelFiles, spec: WhisperSpec, options: Options) -> ServedModel:
    hardware = detect_hardware(options)
    require_extra("audio", "a speech recognition model")
    if hardware.gpus:
        require_backend("cuda", options)
        hardware = detect_hardware(options, gpus=with_measured_context(hardware.gpus))
    plan = plan_speech(spec, hardware, options)
    require_fit(plan, files)
    tokenizer = HfTokenizer.load(tokenizer_files(args, files))
    return_free_memory()
    require_usual_features(files, spec)
    vocabulary = Vocabulary(tokenizer, _generation_settings(args, files, options), spec.vocab_size)
    logger.info("%s", render_plan(plan, files.name))

    def load_core() -> Core:
        from tonnage.speech.core import SpeechCore
        from tonnage.speech.runner import WhisperRunner

        return SpeechCore(WhisperRunner(files, spec, plan, options.dummy_weights), vocabulary, plan)

    config = ModelConfig(args.model, args.model_names[0], plan.max_model_len, spec.vocab_size, 0, transcribes=True)
    generation = GenerationConfig({}, frozenset([vocabulary.end]), None)
    return ServedModel(
        args, plan, config, generation, tokenizer, ChatTemplate({}, {}), load_core, vocabulary=vocabulary
    )


def _generation_settings(args: EngineArgs, files: ModelFiles, options: Options) -> Config:
    """Whisper cannot do without its own, so `--generation-config vllm` waives only those that are not implemented."""
    config, operators = load_config(files, options).values, operator_settings(args)
    own = model_settings(files, config)
    checked = Config((own if args.generation_config == "auto" else {}) | operators, origin_of(files))
    # The first token is always a timestamp, which no model suppresses there.
    require_implemented(checked, "begin_suppress_tokens")
    checked.require_usual(_UNIMPLEMENTED, WAIVE)
    return Config({**config, **own, **operators}, origin_of(files))
