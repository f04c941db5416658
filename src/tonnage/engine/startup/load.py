"""Start-up, in the order that finds each mistake soonest: the plan, the text files, and last the weights.

Code for speech, pooling and images is imported only for a model that needs it.
"""

import logging

from tonnage.config.engine_args import EngineArgs
from tonnage.config.environment import check_environment
from tonnage.config.generation_config import GenerationConfig, load_generation
from tonnage.config.speech_flags import speech_spec
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.log import show_log
from tonnage.core.options import Options
from tonnage.core.packages import require_extra
from tonnage.core.process import return_free_memory
from tonnage.core.sequences import Core
from tonnage.core.terminal import printable
from tonnage.core.version import VERSION
from tonnage.engine.inputs.images import Images, NoImages
from tonnage.engine.inputs.lora import AdapterChecker
from tonnage.engine.inputs.served_model import ModelConfig, ServedModel
from tonnage.engine.startup.preflight import open_model, plan_here, preflight, require_fit, tokenizer_files
from tonnage.kernels.choose import require_backend
from tonnage.models.config_files import load_config
from tonnage.planner.report import render_plan
from tonnage.spec.model import ModelSpec
from tonnage.text.chat.template import Chat, ChatTemplate
from tonnage.text.loading import load_text
from tonnage.text.mistral import MistralTokenizer
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.hf import HfTokenizer

logger = logging.getLogger("tonnage")


def prepare_model(args: EngineArgs) -> ServedModel:
    show_log()
    check_environment()
    files, options = open_model(args)
    if speech := speech_spec(args, files, options):
        from tonnage.engine.startup.speech import prepare_speech_model

        model = prepare_speech_model(args, files, speech, options)
    else:
        model = _prepare_text_model(args, files, options)
    logger.info("Tonnage %s is loading %s", VERSION, printable(args.model))
    return model


def _prepare_text_model(args: EngineArgs, files: ModelFiles, options: Options) -> ServedModel:
    """One that generates or pools."""
    spec, plan, gpus = preflight(files, options)
    require_fit(plan, files)
    if not options.on_ray:
        require_backend(bool(gpus), options)
    if plan.parallel.ranks > 1:
        require_extra("parallel", "running on several ranks")
    adapters = AdapterChecker(spec, args.open_files, args.lora_modules or ()) if spec.adapter_slots else None
    tokenizer, template = _load_text(args, files)
    images = _image_loader(args, options, spec, tokenizer)
    # A CUDA context, and Mistral's library, may take more than the plan allows them.
    if gpus and not options.on_ray:
        from tonnage.engine.startup.gpu_context import with_measured_context

        plan = plan_here(spec, options, with_measured_context(gpus, here=plan.parallel.ranks == 1))
    elif isinstance(tokenizer, MistralTokenizer):
        plan = plan_here(spec, options, gpus)
    require_fit(plan, files)
    logger.info("%s", render_plan(plan, files.name))

    generation, head = GenerationConfig({}, frozenset(), None), None
    if spec.pooler:
        from tonnage.engine.frontend.pooling_head import PoolingHead

        head = PoolingHead.load(files, spec, spec.pooler, options.dummy_weights)
        logger.info("Pooling: %s", spec.pooler.summary(spec.hidden_size))
    else:
        generation = load_generation(args, files, load_config(files, options).values, tokenizer.special_id("eos_token"))
        if defaults := ", ".join(f"{name} {value}" for name, value in generation.defaults.items()):
            logger.info("Sampling defaults: %s", defaults)

    def load_core() -> Core:
        from tonnage.engine.loop.core import EngineCore

        return EngineCore(files, spec, plan, options, tokenizer)

    max_logprobs = spec.vocab_size if args.max_logprobs == -1 else args.max_logprobs
    config = ModelConfig(
        args.model, args.model_names[0], plan.max_model_len, spec.vocab_size, max_logprobs, spec.pooler
    )
    return ServedModel(args, plan, config, generation, tokenizer, template, load_core, head, adapters, images)


def _image_loader(args: EngineArgs, options: Options, spec: ModelSpec, tokenizer: Tokenizer) -> Images:
    if not spec.tower:
        return NoImages(spec, options.language_model_only)
    from tonnage.engine.inputs.image_loader import ImageLoader

    return ImageLoader(spec.tower, tokenizer, args)


def _load_text(args: EngineArgs, files: ModelFiles) -> tuple[Tokenizer, Chat]:
    if args.skip_tokenizer_init:
        return HfTokenizer.blank(), ChatTemplate({}, {})
    loaded = load_text(
        tokenizer_files(args, files), args.tokenizer_mode, args.chat_template, args.chat_template_content_format
    )
    return_free_memory()
    return loaded
