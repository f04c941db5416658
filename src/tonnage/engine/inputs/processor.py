"""The input processor's base: a submission is processed, then compiled if it has a grammar, then admitted."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.api.pooling_params import PoolingParams
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.errors import InputError
from tonnage.core.sequences import Adapter
from tonnage.engine.frontend.admission import Admission
from tonnage.engine.frontend.request_state import RequestState
from tonnage.engine.inputs.chat_renderer import ChatRenderer
from tonnage.engine.inputs.prompt_encoder import PromptEncoder, Side
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.text.reply_plan import ReplyPlan


@dataclass(frozen=True)
class Submission:
    """A request as its caller gave it, unchecked."""

    prompt: Any
    params: SamplingParams | PoolingParams
    priority: int = 0
    add_special_tokens: bool = True
    truncation_side: Side | None = None
    lora_request: LoRARequest | None = None
    quickly: bool = False  # raise TooSlowError in place of a long render


@dataclass(frozen=True)
class ProcessedInput:
    """A request that is valid, and holds no lease yet."""

    params: SamplingParams  # a private copy
    priority: int
    reply_plan: ReplyPlan | None = field(default=None, kw_only=True)  # for a ChatPrompt with a tool choice


D = TypeVar("D", bound=ProcessedInput)


class InputProcessor(ABC, Generic[D]):
    """Turns submissions into admitted requests. `text.py`, `pooling.py` and `speech.py` each have a subclass."""

    def __init__(self, model: ServedModel) -> None:
        args, config = model.args, model.config
        self._model = model
        self._seeds = random.Random(args.seed)
        self.admission = Admission(model.plan.host.reserve_bytes, args.max_num_queued_reqs, args.max_num_queued_tokens)
        self.encoder = PromptEncoder(
            model.tokenizer, self.admission.reserve, config.vocab_size, config.max_model_len, model.images
        )
        self.renderer = ChatRenderer(model, self.admission.reserve)

    def process(self, asked: Submission) -> D:
        """Check and tokenize."""
        if asked.priority and self._model.args.scheduling_policy != "priority":
            raise InputError("a priority other than 0 needs --scheduling-policy priority", "priority")
        if not isinstance(asked.priority, int):
            raise InputError("priority must be an integer; lower runs first", "priority")
        return self._process(asked, self.adapter(asked.lora_request))

    def compile(self, processed: D) -> D:
        """Give the input its grammar, if it asks for one. This can take seconds."""
        return processed

    @abstractmethod
    def admit(self, processed: D, request_id: str, arrival_time: float) -> RequestState:
        """Raises OverloadedError when there is no room; the same input may be offered again."""

    def adapter(self, request: LoRARequest | None) -> Adapter | None:
        """Any thread may call this. It reads the adapter's files if they are new or have changed."""
        if request is None:
            return None
        if self._model.adapters is None:
            raise InputError("the plan has no room for an adapter: start with --enable-lora", "lora_request")
        return self._model.adapters.check(request)

    @abstractmethod
    def _process(self, asked: Submission, adapter: Adapter | None) -> D: ...

    def _refusal(self, asked: Submission) -> InputError:
        """For a request that needs another kind of model."""
        params = asked.params
        return self._model.config.refusal(params.clone().task if isinstance(params, PoolingParams) else "generate")

    def _seed(self, given: int | None) -> int:
        return self._seeds.getrandbits(63) if given is None else given
