"""Start-up, in the order that finds each mistake soonest: the plan, the text files, and last the weights.

Code for speech, pooling and images is imported only for a model that needs it.
"""

import logging
from dataclasses import replace
from functools import partial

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
from tonnage.engine.loop.engine_loop import StartLoop
from tonnage.engine.loop.link import Start
from tonnage.engine.loop.loop_process import LoopProcess
from tonnage.engine.startup.gpu_context import with_measured_context, with_measured_ranks
from tonnage.engine.startup.preflight import (
    hardware_here,
    open_model,
    plan_here,
    preflight,
    require_fit,
    tokenizer_files,
)
from tonnage.kernels.choose import require_backend
from tonnage.models.config_files import load_config
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.ladder import make_plan
from tonnage.planner.plan import Plan
from tonnage.planner.report import render_plan
from tonnage.selftest.startup import check_settings
from tonnage.spec.model import ModelSpec
from tonnage.text.chat.template import Chat, ChatTemplate
from tonnage.text.chat.template_input import FormatChoice
from tonnage.text.loading import load_text
from tonnage.text.mistral import MistralTokenizer
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.gguf import end_of_turn_ids
from tonnage.text.tokenizer.hf import HfTokenizer

logger = logging.getLogger("tonnage")


def prepare_model(args: EngineArgs, *, for_server: bool = False) -> ServedModel:
    """Only the server's loop may get a process of its own."""
    show_log()
    check_environment()
    files, options = open_model(args)
    if not for_server:
        options = replace(options, engine_loop="thread")
    if speech := speech_spec(args, files, options):
        from tonnage.engine.startup.speech import prepare_speech_model

        model = prepare_speech_model(args, files, speech, options)
    else:
        model = _prepare_text_model(args, files, options)
    if model.plan.gpu_warning:  # the plan says so too, but a log of warnings alone leaves that out
        logger.warning("%s", model.plan.gpu_warning)
    logger.info("Tonnage %s is loading %s", VERSION, printable(args.model))
    return model


def _prepare_text_model(args: EngineArgs, files: ModelFiles, options: Options) -> ServedModel:
    """One that generates or pools."""
    spec, plan, gpus = preflight(files, options)
    require_fit(plan, files)
    if gpus:
        check_settings()
    if not options.on_ray:
        require_backend(plan.step.device, options)
    if plan.parallel.ranks > 1:
        require_extra("parallel", "running on several ranks")
    adapters = AdapterChecker(spec, args.open_files, args.lora_modules or ()) if spec.adapter_slots else None
    text_files = None if args.skip_tokenizer_init else tokenizer_files(args, files)
    text_flags = (args.tokenizer_mode, args.chat_template, args.chat_template_content_format)
    tokenizer, template = _load_text(text_files, *text_flags)
    images = _image_loader(args, options, spec, tokenizer)
    # CUDA, NCCL and Mistral's library may take more than the plan allows them.
    loop = None
    if gpus:
        plan, loop = _measured_plan(files, spec, plan, gpus, options)
    elif isinstance(tokenizer, MistralTokenizer):
        plan = plan_here(spec, options, gpus)
    require_fit(plan, files)
    logger.info("%s", render_plan(plan, files.name))

    generation, head = GenerationConfig({}, frozenset(), None), None
    if spec.pooler:
        from tonnage.engine.frontend.pooling_head import PoolingHead

        head = PoolingHead.load(files, spec, spec.pooler, tokenizer, options.dummy_weights)
        logger.info("Pooling: %s", spec.pooler.summary(spec.hidden_size))
        if spec.pooler.pair_format == "joined" and "score" in spec.pooler.tasks and not args.chat_template:
            logger.warning(
                "With no --chat-template, a query and its document are joined as they are. Scores will be poor "
                "unless the two hold the prompt that this reranker was trained on: give its score template"
            )
    else:
        eos_ids = [tokenizer.special_id("eos_token"), *(end_of_turn_ids(tokenizer) if files.gguf else ())]
        generation = load_generation(args, files, load_config(files, options).values, *eos_ids)
        if defaults := ", ".join(f"{name} {value}" for name, value in generation.defaults.items()):
            logger.info("Sampling defaults: %s", defaults)

    load_core = partial(_load_core, files, spec, plan, options)
    start_loop = None
    if plan.loop_process:  # it reads the tokenizer again, for stop strings and grammars
        load_tokenizer = partial(_load_tokenizer, None if spec.pooler else text_files, *text_flags)
        start_loop = _in_process(loop, Start(load_tokenizer, load_core))
    max_logprobs = spec.vocab_size if args.max_logprobs == -1 else args.max_logprobs
    config = ModelConfig(
        args.model, args.model_names[0], plan.max_model_len, spec.vocab_size, max_logprobs, spec.pooler
    )
    load_here = partial(load_core, tokenizer)
    return ServedModel(
        args, plan, config, generation, tokenizer, template, load_here, head, adapters, images, start_loop=start_loop
    )


def _measured_plan(
    files: ModelFiles, spec: ModelSpec, plan: Plan, gpus: tuple[Gpu, ...], options: Options
) -> tuple[Plan, LoopProcess | None]:
    """The plan again, with what CUDA and NCCL really take; and the loop's process, if it was started to measure."""
    hardware = hardware_here(options, gpus)  # before another process of ours holds memory that the plan counts
    if plan.parallel.ranks == 1 and not options.on_ray:
        loop = LoopProcess() if plan.loop_process else None
        gpus = with_measured_context(gpus, loop)
        hardware = replace(hardware, gpus=gpus) if loop else hardware_here(options, gpus)
        plan = make_plan(spec, hardware, options)
        if plan.fits and plan.parallel.ranks == 1:
            return plan, loop
        if loop:  # no rank will use its CUDA context
            loop.kill()
        require_fit(plan, files)
    logger.info("Measuring what CUDA and NCCL take of each GPU")
    gpus = with_measured_ranks(gpus, files, spec, plan, options)
    return make_plan(spec, replace(hardware, gpus=gpus), options), None


def _in_process(started: LoopProcess | None, load: Start) -> StartLoop:
    return lambda emit: (started or LoopProcess()).start(load, emit)


def _load_core(files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options, tokenizer: Tokenizer) -> Core:
    from tonnage.engine.loop.core import EngineCore

    return EngineCore(files, spec, plan, options, tokenizer)


def _image_loader(args: EngineArgs, options: Options, spec: ModelSpec, tokenizer: Tokenizer) -> Images:
    if not spec.tower:
        return NoImages(spec, options.language_model_only)
    from tonnage.engine.inputs.image_loader import ImageLoader

    return ImageLoader(spec.tower, tokenizer, args)


def _load_tokenizer(files: ModelFiles | None, mode: str, template: str | None, form: FormatChoice) -> Tokenizer:
    return _load_text(files, mode, template, form)[0]


def _load_text(files: ModelFiles | None, mode: str, template: str | None, form: FormatChoice) -> tuple[Tokenizer, Chat]:
    if files is None:
        return HfTokenizer.blank(), ChatTemplate({}, {})
    loaded = load_text(files, mode, template, form)
    return_free_memory()
    return loaded
