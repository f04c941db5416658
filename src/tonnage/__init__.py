"""A memory-first LLM serving engine with vLLM's Python API. Names load on first use, so the command starts at once."""

from importlib import import_module
from typing import TYPE_CHECKING

from tonnage.core.version import VERSION

if TYPE_CHECKING:
    from tonnage.config.engine_args import AsyncEngineArgs, EngineArgs
    from tonnage.core.api.logprobs import Logprob
    from tonnage.core.api.lora_request import LoRARequest
    from tonnage.core.api.outputs import CompletionOutput, RequestOutput
    from tonnage.core.api.pooling_outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from tonnage.core.api.pooling_params import PoolerConfig, PoolingParams
    from tonnage.core.api.prompts import TextPrompt, TokensPrompt
    from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
    from tonnage.core.api.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
    from tonnage.core.errors import DoesNotFitError, EngineDeadError, InputError, OverloadedError, TonnageError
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
    "core.api.logprobs": ("Logprob",),
    "core.api.lora_request": ("LoRARequest",),
    "core.api.outputs": ("CompletionOutput", "RequestOutput"),
    "core.api.pooling_outputs": (
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingOutput",
        "PoolingRequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ),
    "core.api.pooling_params": ("PoolerConfig", "PoolingParams"),
    "core.api.prompts": ("TextPrompt", "TokensPrompt"),
    "core.api.sampling_params": ("RequestOutputKind", "SamplingParams"),
    "core.api.structured_outputs": ("GuidedDecodingParams", "StructuredOutputsParams"),
    "config.engine_args": ("AsyncEngineArgs", "EngineArgs"),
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
