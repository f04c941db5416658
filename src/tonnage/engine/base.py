"""The base class of the synchronous and the asynchronous engine."""

from typing import Any, Self

from tonnage.config.engine_args import EngineArgs
from tonnage.engine.inputs.processor import InputProcessor
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.engine.inputs.text import TextProcessor
from tonnage.engine.startup import load
from tonnage.text.hf_style import HfStyleTokenizer


class EngineBase:
    """What both engines offer apart from running requests: the plan, the model's config, and its tokenizer."""

    def __init__(self, model: ServedModel) -> None:
        self._processor = _processor_for(model)
        self.args = model.args
        self.plan = model.plan
        self.model_config = model.config
        self.tokenizer = model.tokenizer
        self.chat_template = model.chat_template
        self.reasoning_parser = model.reasoning_parser
        self.images = model.images
        self.default_sampling_params = dict(model.generation.defaults)  # only what the generation config sets
        self.reserve = self._processor.admission.reserve

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **_: Any) -> Self:
        """Plan and load the model. vLLM's other keywords concern its usage reports and loggers."""
        return cls(load.prepare_model(engine_args))

    def get_tokenizer(self) -> HfStyleTokenizer:
        args = self.args
        return HfStyleTokenizer(
            self.tokenizer,
            self.chat_template,
            args.tokenizer,
            self.model_config.max_model_len,
            revision=args.revision if args.uses_model_tokenizer else args.tokenizer_revision,
            cache_dir=args.download_dir,
            token=args.hf_token,
        )


def _processor_for(model: ServedModel) -> InputProcessor[Any]:
    """A model loads the code of its own kind only."""
    if model.head:
        from tonnage.engine.inputs.pooling import PoolingProcessor

        return PoolingProcessor(model, model.head)
    if model.vocabulary:
        from tonnage.engine.inputs.speech import SpeechProcessor

        return SpeechProcessor(model, model.vocabulary)
    return TextProcessor(model)
