"""What `import vllm` offers under `tonnage as-vllm`: the names, old and new, that programs built on vLLM use."""

import argparse
import gc
import itertools
import logging
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from pydantic import BaseModel, Field

import tonnage
from tonnage.cli.parser import FlagParser
from tonnage.config.flag_table import flags_of
from tonnage.core.errors import EngineDeadError
from tonnage.engine import async_engine
from tonnage.engine.inputs.served_model import ModelConfig, ServedModel

VLLM_VERSION = "0.35.0"  # programs choose their calls by it; the shim's egg-info file states it too

_engines: "weakref.WeakSet[AsyncLLMEngine]" = weakref.WeakSet()


class AsyncLLMEngine(async_engine.AsyncLLMEngine):
    """Tonnage's engine, registered for `mount_metrics`, which programs call before they make an engine."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        _engines.add(self)


class _EngineMetrics:
    def collect(self) -> Iterator[Any]:
        from tonnage.server.serving.metrics import Metrics

        for engine in itertools.islice((each for each in list(_engines) if each.is_running), 1):
            yield from Metrics(engine, sees_requests=False).collect()


def mount_metrics(app: Any) -> None:
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
    from starlette.responses import Response

    async def metrics(request: object) -> Response:
        return Response(generate_latest(_EngineMetrics()), media_type=CONTENT_TYPE_LATEST)

    app.add_route("/metrics", metrics)


def get_tokenizer(name: str, *, tokenizer_mode: str = "auto", download_dir: str | None = None, **options: Any) -> Any:
    """Transformers' own, since callers use all of its interface."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, cache_dir=download_dir, **options)


def get_lora_tokenizer(*_: object, **__: object) -> None:
    """An adapter cannot change the vocabulary, so the model's own tokenizer serves it."""


def resolve_chat_template(tokenizer: Any, chat_template: str | None, tools: Any, **_: object) -> str | None:
    """The template that is given, or else the tokenizer's own."""
    if chat_template is None and not tokenizer.chat_template:
        return None
    template: str = tokenizer.get_chat_template(chat_template, tools=tools)
    return template


def collect_engines(*_: object, **__: object) -> None:
    """Stands for vLLM's clean-up functions. An engine frees its ranks and its memory once nothing refers to it."""
    gc.collect()


class FlexibleArgumentParser(FlagParser):
    """vLLM's parser for a program's own command line: argparse's interface, with vLLM's ways to write a flag."""

    def __init__(self, *arguments: Any, add_json_tip: bool = True, **keywords: Any) -> None:
        argparse.ArgumentParser.__init__(self, *arguments, **keywords)
        self.prefix_ranks = {name: entry.prefix_rank for name, entry in flags_of(tonnage.EngineArgs).items()}

    def error(self, message: str) -> NoReturn:
        argparse.ArgumentParser.error(self, message)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words: Sequence[str] = sys.argv[1:] if args is None else args
        return super().parse_known_args(self.canonical(words, keep_unknown=True), namespace)


def random_uuid() -> str:
    return uuid.uuid4().hex


class AtomicCounter:
    """vLLM's thread-safe counter."""

    def __init__(self, initial: int = 0) -> None:
        self.value = initial
        self._lock = threading.Lock()

    def inc(self, num: int = 1) -> int:
        with self._lock:
            self.value += num
            return self.value

    def dec(self, num: int = 1) -> int:
        return self.inc(-num)


class ModelPermission(BaseModel):
    """vLLM's schema for the permissions of a model in /v1/models."""

    id: str = Field(default_factory=lambda: f"modelperm-{random_uuid()}")
    object: str = "model_permission"
    allow_sampling: bool = True
    allow_logprobs: bool = True


class ModelCard(BaseModel):
    """vLLM's schema for one model in /v1/models."""

    id: str
    object: str = "model"
    created: int = Field(default_factory=lambda: int(time.time()))
    owned_by: str = "vllm"
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    permission: list[ModelPermission] = []


class ModelList(BaseModel):
    """vLLM's schema for the reply of /v1/models."""

    object: str = "list"
    data: list[ModelCard] = []


class UnloadLoraAdapterRequest(BaseModel):
    """vLLM's schema for the body of /v1/unload_lora_adapter."""

    lora_name: str


class LoadLoraAdapterRequest(UnloadLoraAdapterRequest):
    """vLLM's schema for the body of /v1/load_lora_adapter."""

    lora_path: str


def _named(*members: Any, **renamed: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members} | renamed


def _ours(*names: str) -> dict[str, Any]:
    return {name: getattr(tonnage, name) for name in names}


_ARGS = _ours("EngineArgs", "AsyncEngineArgs")
_PROMPTS = _ours("TextPrompt", "TokensPrompt")
_OUTPUTS = _ours(*(name for name in tonnage.__all__ if name.endswith("Output")))
_VERSION = {"__version__": VLLM_VERSION}
_TOKENIZERS = _named(get_tokenizer, get_lora_tokenizer)
_CLEAN_UP = dict.fromkeys(
    ("destroy_model_parallel", "destroy_distributed_environment", "cleanup_dist_env_and_memory"), collect_engines
)

MODULES: dict[str, dict[str, Any]] = {
    "vllm": _ours("LLM", "LLMEngine", "SamplingParams", "PoolingParams")
    | _named(AsyncLLMEngine)
    | (_ARGS | _PROMPTS | _OUTPUTS | _VERSION),
    "vllm.config": _named(ModelConfig) | _ours("PoolerConfig"),
    "vllm.config.pooler": _ours("PoolerConfig"),
    "vllm.distributed": _CLEAN_UP,
    "vllm.distributed.parallel_state": _CLEAN_UP,
    "vllm.engine.arg_utils": _ARGS,
    "vllm.engine.async_llm_engine": _named(AsyncLLMEngine, AsyncEngineDeadError=EngineDeadError),
    "vllm.engine.llm_engine": _ours("LLMEngine"),
    "vllm.entrypoints.chat_utils": {
        "ChatCompletionMessageParam": dict,
        "ConversationMessage": dict,
        "resolve_hf_chat_template": resolve_chat_template,
    },
    "vllm.entrypoints.llm": _ours("LLM"),
    "vllm.entrypoints.openai.protocol": _named(
        ModelCard, ModelList, ModelPermission, LoadLoraAdapterRequest, UnloadLoraAdapterRequest
    ),
    "vllm.envs": {},
    "vllm.inputs": _PROMPTS,
    "vllm.logger": {"init_logger": logging.getLogger},
    "vllm.logprobs": _ours("Logprob"),
    "vllm.lora.request": _ours("LoRARequest"),
    "vllm.outputs": _OUTPUTS,
    "vllm.pooling_params": _ours("PoolingParams"),
    "vllm.renderers.hf": _named(resolve_chat_template),
    "vllm.sampling_params": _ours(
        "SamplingParams", "RequestOutputKind", "StructuredOutputsParams", "GuidedDecodingParams"
    ),
    "vllm.sequence": _ours("Logprob"),
    "vllm.tokenizers": _named(get_tokenizer),
    "vllm.transformers_utils.tokenizer": _TOKENIZERS,
    "vllm.utils": _named(AtomicCounter, FlexibleArgumentParser, random_uuid),
    "vllm.utils.argparse_utils": _named(FlexibleArgumentParser),
    "vllm.utils.counter": _named(AtomicCounter),
    "vllm.v1.engine.async_llm": {"AsyncLLM": AsyncLLMEngine},
    "vllm.v1.engine.exceptions": _named(EngineDeadError),
    "vllm.v1.engine.llm_engine": _ours("LLMEngine"),
    "vllm.version": _VERSION,
}
