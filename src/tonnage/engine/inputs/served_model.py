"""Everything that is known about a model before its weights are read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tonnage.config.engine_args import EngineArgs
from tonnage.config.generation_config import GenerationConfig
from tonnage.core.errors import InputError
from tonnage.core.sequences import Core
from tonnage.engine.inputs.images import Images, NoImages
from tonnage.engine.inputs.lora import AdapterChecker
from tonnage.engine.loop.engine_loop import StartLoop
from tonnage.planner.plan import Plan
from tonnage.spec.pooler import Pooler
from tonnage.text.chat.template import Chat
from tonnage.text.reply_formats import choose_reasoning_parser
from tonnage.text.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from tonnage.engine.frontend.pooling_head import PoolingHead
    from tonnage.speech.vocabulary import Vocabulary

_NEEDED_MODELS = {
    None: "an embedding or classification model",
    "generate": "a model that generates text",
    "embed": "an embedding model",
    "token_embed": "an embedding model",
    "classify": "a classification model",
    "token_classify": "a classification model",
    "score": "a cross-encoder with one label, or an embedding model",
    "transcription": "a speech recognition model, such as Whisper",
}


@dataclass(frozen=True)
class ModelConfig:
    """The commonly read fields of vLLM's class of this name."""

    model: str
    served_model_name: str
    max_model_len: int
    vocab_size: int
    max_logprobs: int
    pooler: Pooler | None = None
    transcribes: bool = False

    @property
    def runner_type(self) -> str:
        return "pooling" if self.pooler else "generate"

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        if self.pooler:
            return self.pooler.tasks
        return ("transcription",) if self.transcribes else ("generate",)

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def serves(self, task: str | None) -> bool:
        """None stands for any pooling task."""
        return task in self.supported_tasks if task else self.pooler is not None

    def require(self, task: str | None, asker: str | None = None) -> None:
        """`asker` is a route or a method."""
        if not self.serves(task):
            raise self.refusal(task, asker)

    def refusal(self, task: str | None, asker: str | None = None) -> InputError:
        pooler = self.pooler
        if self.transcribes:
            kind = "is a speech recognition model: use /v1/audio/transcriptions, with `tonnage serve`"
        elif pooler is None and task == "transcription":
            kind = "generates text: use /v1/chat/completions or /v1/completions"
        elif pooler is None:
            kind = "generates text: serve such a model, or give --runner pooling to embed with this one"
        elif pooler.pooling == "all":
            kind = f"gives a result for each token: use /pooling or LLM.encode, with the task {pooler.tasks[0]}"
        elif pooler.labels:
            uses = "/rerank, /score or LLM.score" if len(pooler.labels) == 1 else "/classify or LLM.classify"
            kind = f"is a {'cross-encoder' if len(pooler.labels) == 1 else 'classification model'}: use {uses}"
        else:
            kind = "is an embedding model: use /v1/embeddings or LLM.embed"
        asker = asker or (f"the task {task}" if task else "pooling")
        return InputError(f"{asker} needs {_NEEDED_MODELS[task]}, and {self.served_model_name} {kind}", "model")


@dataclass(frozen=True)
class ServedModel:
    """A model that is planned and ready to load: its flags, plan, tokenizer and chat template."""

    args: EngineArgs
    plan: Plan
    config: ModelConfig
    generation: GenerationConfig
    tokenizer: Tokenizer
    chat_template: Chat
    load_core: Callable[[], Core]  # reads the weights; best called on the thread that will run the steps
    head: "PoolingHead | None" = None  # a pooling model's
    adapters: AdapterChecker | None = None  # if the plan has slots for any
    images: Images = field(default_factory=NoImages)
    vocabulary: "Vocabulary | None" = None  # a speech model's
    start_loop: StartLoop | None = None  # if the plan has a process for the loop, which then loads the core

    @cached_property
    def reasoning_parser(self) -> str | None:
        """The one in use, which the chat template may have chosen."""
        return choose_reasoning_parser(self.args.reasoning_parser, self.chat_template)
