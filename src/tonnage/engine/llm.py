"""vLLM's LLM: generate or pool for a batch of prompts, and wait for them all."""

import copy
import dataclasses
import difflib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tonnage.config.engine_args import EngineArgs
from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.api.outputs import RequestOutput
from tonnage.core.api.pooling_outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tonnage.core.api.pooling_params import PoolingParams, PoolingTask, with_tokenization
from tonnage.core.api.prompts import Prompt
from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
from tonnage.core.errors import EngineDeadError, InputError, OverloadedError, TonnageError
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.engine.inputs.processor import Submission
from tonnage.engine.llm_engine import LLMEngine
from tonnage.engine.scoring import Scoring
from tonnage.text.chat.messages import ChatInput
from tonnage.text.hf_style import HfStyleTokenizer

T = TypeVar("T")
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Offline inference on batches of prompts.

    `LLM(model, **flags)` takes every engine flag as a keyword, such as `max_model_len` or `memory_limit`.
    Batches from several threads run one after another.
    """

    def __init__(self, model: str, tokenizer: str | None = None, **flags: Any) -> None:
        known = [field.name for field in dataclasses.fields(EngineArgs)]
        for name in flags:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise TypeError(f"LLM() got an unexpected keyword argument {name!r}{hint}")
        self.llm_engine = LLMEngine.from_engine_args(EngineArgs(model=model, tokenizer=tokenizer or model, **flags))
        self.model_config = self.llm_engine.model_config
        self._request_ids = map(str, itertools.count())
        self._lock = threading.RLock()  # held for a whole batch; re-entrant, as Ctrl-C can land before its release
        self._batch_ids: list[str] = []  # of the latest batch

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Any number of prompts may be given; they enter the queue as room frees."""
        self.model_config.require("generate", "LLM.generate")
        batch = _as_batch(prompts if prompt_token_ids is None else prompt_token_ids)
        return self._run(batch, len(batch), sampling_params, priority, lora_request, use_tqdm, add_special_tokens=True)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        self.model_config.require("generate", "LLM.chat")
        is_batch = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if is_batch else [messages]
        images = self.llm_engine.images

        def prompt(conversation: Any) -> ChatPrompt:
            variables = chat_template_kwargs or {}
            chat = ChatInput(
                conversation, tools, None, add_generation_prompt, continue_final_message, chat_template, variables
            )
            return ChatPrompt(chat, images.of_chat(conversation))

        prompts = map(prompt, conversations)
        return self._run(
            prompts, len(conversations), sampling_params, None, lora_request, use_tqdm, add_special_tokens=False
        )

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """A pooling model's result for each prompt, as an array. The methods below take the same keywords."""
        self.model_config.require(PoolingParams(task=pooling_task).task, None if pooling_task else "LLM.encode")
        batch = _as_batch(prompts)
        calls = [
            with_tokenization(params, pooling_task, truncate_prompt_tokens, tokenization_kwargs)
            for params in _one_each(pooling_params, len(batch), "pooling_params")
        ]
        adds = all(adds for _, adds in calls)
        return self._run(batch, len(batch), [params for params, _ in calls], None, lora_request, use_tqdm, adds)

    def embed(self, prompts: Prompt | Sequence[Prompt], **keywords: Any) -> list[EmbeddingRequestOutput]:
        self.model_config.require("embed", "LLM.embed")
        return [*map(EmbeddingRequestOutput.from_base, self.encode(prompts, pooling_task="embed", **keywords))]

    def classify(self, prompts: Prompt | Sequence[Prompt], **keywords: Any) -> list[ClassificationRequestOutput]:
        self.model_config.require("classify", "LLM.classify")
        return [*map(ClassificationRequestOutput.from_base, self.encode(prompts, pooling_task="classify", **keywords))]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        chat_template: str | None = None,
        **keywords: Any,
    ) -> list[ScoringRequestOutput]:
        """One query against each document, or each against its own. With an embedding model, it is their cosine."""
        self.model_config.require("score", "LLM.score")
        scoring = Scoring(self.model_config, queries, documents, template=chat_template)
        inputs: list[Any] = [*scoring.inputs()]
        pooled, scored = self.encode(inputs, pooling_task="score", **keywords), []
        for document in range(len(scoring.documents)):
            score = scoring.score(document, lambda index: pooled[index].outputs.data)
            parts = [pooled[index] for index in scoring.inputs_of(document)]
            tokens = [token for part in parts for token in part.prompt_token_ids]
            cached_tokens = sum(part.num_cached_tokens for part in parts)
            scored.append(ScoringRequestOutput(parts[-1].request_id, ScoringOutput(score), tokens, cached_tokens))
        return scored

    def get_tokenizer(self) -> HfStyleTokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """From the model's generation config. As in vLLM, they apply only when no parameters are passed."""
        return SamplingParams(**self.llm_engine.default_sampling_params)

    def shutdown(self) -> None:
        """Free the model's memory now."""
        self.llm_engine.shutdown()

    def _run(
        self,
        prompts: Iterable[Prompt | ChatPrompt],
        count: int,
        params: Params | Sequence[PoolingParams],
        priority: Sequence[int] | None,
        adapters: Adapters,
        use_tqdm: bool,
        add_special_tokens: bool,
    ) -> list[Any]:
        """Run a batch. `prompts` is read lazily, so an error in making one is also reported with its index."""
        engine = self.llm_engine
        engine.check_health()  # before the lock, which a forked child may have inherited held
        params = self.get_default_sampling_params() if params is None else params
        each_params: Iterator[Any] = _one_each(params, count, "sampling_params")
        each_priority = _one_each(priority or 0, count, "priority")
        each_adapter: Iterator[LoRARequest | None] = _one_each(adapters, count, "lora_request")
        submissions = (
            Submission(prompt, wanted, rank, add_special_tokens, lora_request=adapter)
            for prompt, wanted, rank, adapter in zip(prompts, each_params, each_priority, each_adapter, strict=True)
        )
        with self._lock, _progress_bar(use_tqdm) as progress:
            engine.abort_request(self._batch_ids)  # in case a second Ctrl-C cut the last batch's clean-up short
            self._batch_ids = list(itertools.islice(self._request_ids, count))
            try:
                return _run_batch(engine, self._batch_ids, submissions, progress)
            finally:
                engine.abort_request(self._batch_ids)


def _run_batch(
    engine: LLMEngine, request_ids: list[str], submissions: Iterator[Submission], progress: Progress
) -> list[Any]:
    """Add the requests as room frees, and step until all have finished. An error names the prompt that caused it."""
    finished: dict[str, RequestOutput] = {}
    bar = progress.add_task("Processed prompts", total=len(request_ids))
    culprit: str | None = None

    def step() -> None:
        nonlocal culprit
        try:
            outputs = engine.step()
        except TonnageError:
            culprit = engine.failed_request_id
            raise
        if outputs:
            finished.update((output.request_id, output) for output in outputs)
            progress.update(bar, completed=len(finished))

    try:
        for request_id in request_ids:
            culprit = request_id
            processed = _when_there_is_room(step, partial(engine.process, next(submissions)))
            processed.params.output_kind = RequestOutputKind.FINAL_ONLY
            _when_there_is_room(step, partial(engine.add_processed, request_id, processed))
        while engine.has_unfinished_requests():
            step()
    except TonnageError as error:
        if len(request_ids) == 1 or culprit not in request_ids or isinstance(error, EngineDeadError):
            raise
        named = copy.copy(error)
        named.args = (f"the prompt at index {request_ids.index(culprit)}: {error}",)
        raise named from None
    engine.check_health()  # another thread may have shut the engine down
    return [finished[request_id] for request_id in request_ids]


def _when_there_is_room(step: Callable[[], None], attempt: Callable[[], T]) -> T:
    """An empty engine has room for any valid request, so this ends."""
    while True:
        try:
            return attempt()
        except OverloadedError:
            step()


def _progress_bar(wanted: bool) -> Progress:
    console = Console(stderr=True)
    is_shown = wanted and (console.is_terminal or console.is_jupyter)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, disable=not is_shown)


def _as_batch(prompts: Any) -> Sequence[Prompt]:
    """One prompt, which may be a bare list of token ids, or any collection of prompts."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # type: ignore[list-item]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def _one_each(value: T | Sequence[T], count: int, name: str) -> Iterator[T]:
    if not isinstance(value, Sequence):
        return itertools.repeat(value, count)
    if len(value) != count:
        raise InputError(f"there are {count} prompts but {len(value)} values of {name}", name)
    return iter(value)
