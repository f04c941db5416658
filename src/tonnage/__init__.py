"""A memory-first LLM serving engine with vLLM's Python API. Names load on first use, so the command starts at once."""

from importlib import import_module
from typing import TYPE_CHECKING

from tonnage.core.version import VERSION

if TYPE_CHECKING:
    from tonnage.core.errors import DoesNotFitError, EngineDeadError, InputError, OverloadedError, TonnageError
    from tonnage.core.logprobs import Logprob
    from tonnage.core.lora_request import LoRARequest
    from tonnage.core.outputs import CompletionOutput, RequestOutput
    from tonnage.core.pooling_outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from tonnage.core.pooling_params import PoolerConfig, PoolingParams
    from tonnage.core.prompts import TextPrompt, TokensPrompt
    from tonnage.core.sampling_params import RequestOutputKind, SamplingParams
    from tonnage.core.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
    from tonnage.engine.args import AsyncEngineArgs, EngineArgs
    from tonnage.engine.async_engine import AsyncLLMEngine
    from tonnage.engine.forecast import plan
    from tonnage.engine.llm import LLM
    from tonnage.engine.llm_engine import LLMEngine

__version__ = VERSION

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "DoesNotFitError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineDeadError",
    "GuidedDecodingParams",
    "InputError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "OverloadedError",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "TonnageError",
    "__version__",
    "plan",
]

_HOMES = {
    "core.errors": ("DoesNotFitError", "EngineDeadError", "InputError", "OverloadedError", "TonnageError"),
    "core.logprobs": ("Logprob",),
    "core.lora_request": ("LoRARequest",),
    "core.outputs": ("CompletionOutput", "RequestOutput"),
    "core.pooling_outputs": (
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingOutput",
        "PoolingRequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ),
    "core.pooling_params": ("PoolerConfig", "PoolingParams"),
    "core.prompts": ("TextPrompt", "TokensPrompt"),
    "core.sampling_params": ("RequestOutputKind", "SamplingParams"),
    "core.structured_outputs": ("GuidedDecodingParams", "StructuredOutputsParams"),
    "engine.args": ("AsyncEngineArgs", "EngineArgs"),
    "engine.async_engine": ("AsyncLLMEngine",),
    "engine.forecast": ("plan",),
    "engine.llm": ("LLM",),
    "engine.llm_engine": ("LLMEngine",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tonnage.{module}"), name)
    raise AttributeError(f"module 'tonnage' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
