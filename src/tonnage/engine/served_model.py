"""Everything that is known about a model before its weights are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tonnage.core.jobs import EngineStats, Job, Update
from tonnage.engine.args import EngineArgs
from tonnage.engine.generation import Generation
from tonnage.text.chat_template import Chat
from tonnage.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tonnage.planner.plan import Plan


class Core(Protocol):
    """The token-level engine, as the layers above it use it: from one thread at a time."""

    def add(self, job: Job) -> None: ...
    def abort(self, job: Job) -> None: ...
    def has_work(self) -> bool: ...
    def step(self) -> list[Update]: ...
    def stats(self) -> EngineStats: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class ModelConfig:
    """The commonly read fields of vLLM's class of this name."""

    model: str
    served_model_name: str
    max_model_len: int
    vocab_size: int
    max_logprobs: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


@dataclass(frozen=True)
class ServedModel:
    args: EngineArgs
    plan: "Plan"
    config: ModelConfig
    generation: Generation
    tokenizer: Tokenizer
    chat_template: Chat
    load_core: Callable[[], Core]  # reads the weights; best called on the thread that will run the steps
