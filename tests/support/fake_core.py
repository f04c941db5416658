"""A scriptable stand-in for EngineCore, and the real engines built on it.

engine = fake_engine(FakeCore(says("Hello world")), max_model_len=64)   # any EngineArgs keyword
"""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, byte_level, tokens_of
from tonnage.config.engine_args import AsyncEngineArgs
from tonnage.config.generation_config import GenerationConfig
from tonnage.core.sequences import EngineStats, SequenceInput, SequenceOutput, TierUse, TokenLogprobs
from tonnage.core.sizes import MIB
from tonnage.core.token_mask import tokens_in
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.engine.frontend.pooling_head import LayerWeights, PoolingHead
from tonnage.engine.inputs.served_model import ModelConfig, ServedModel
from tonnage.scheduler.stop_checker import StopChecker
from tonnage.spec.pooler import Dense, Pooler
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.tokenizer.base import Tokenizer

# A sequence's tokens. An exception fails that sequence alone.
Script = Callable[[SequenceInput], Iterable[int | Exception]]

WORDS = " two three four five six seven eight nine ten"
TOKEN_BYTES = 1024
HIDDEN = 16

EMBEDDER = Pooler("mean")
CROSS_ENCODER = Pooler("mean", (Dense("score", HIDDEN, 1, False, "identity"),), "sigmoid", ("relevant",))
CLASSIFIER = Pooler("mean", (Dense("score", HIDDEN, 3, False, "identity"),), "softmax", ("red", "green", "blue"))


def counts(seq_input: SequenceInput) -> Iterator[int]:
    """WORDS for ever, a token each: in order at temperature 0, and otherwise drawn by the sequence's seed."""
    words, draws = tokens_of(WORDS), random.Random(seq_input.sampling.seed)
    return (draws.choice(words) if seq_input.sampling.temperature else word for word in itertools.cycle(words))


def says(text: str) -> Script:
    """The text, then the end-of-sequence token; and again, for a sequence that ignores it."""
    return lambda seq_input: itertools.cycle([*tokens_of(text), EOS])


def logprobs_of(token: int, alternatives: int) -> TokenLogprobs:
    """The token is the likeliest, at -0.5; the ids after it follow, at -1.5, -2.5 and so on."""
    top = [(token + rank) % byte_level().vocab_size for rank in range(alternatives)]
    return TokenLogprobs(token, -0.5, 1, top, [-0.5 - rank for rank in range(alternatives)])


def states_of(tokens: Iterable[int]) -> np.ndarray:
    """Final states, which depend on each token alone. A fake classifier's logits are their first values."""
    return np.sin(np.outer(list(tokens), np.arange(1, HIDDEN + 1))).astype(np.float32)


@dataclass
class _Progress:
    input: SequenceInput
    stop_checker: StopChecker
    script: Iterator[int | Exception]
    computed: int = 0
    generated: int = 0


class FakeCore:
    """Each step prefills `chunk_tokens` of, or adds one token to, each of the first `max_running` sequences.

    Where a sequence's constraint does not allow the script's token, one that it allows is drawn by the sequence's seed.
    """

    def __init__(
        self,
        script: Script = counts,
        *,
        step_seconds: float = 0.0,
        chunk_tokens: int = 512,
        max_running: int = 256,
        cached_tokens: int = 0,
    ) -> None:
        self.script = script
        self.step_seconds = step_seconds
        self.chunk_tokens = chunk_tokens
        self.max_running = max_running
        self.cached_tokens = cached_tokens
        self.failure: Exception | None = None  # set it, and the next step raises it
        self.gate = threading.Event()  # clear it, and steps do nothing until it is set again
        self.gate.set()
        self.added: list[SequenceInput] = []
        self.aborted: list[int] = []
        self.tokenizer: Tokenizer | None = None
        self.steps = 0
        self.closed = False
        self._last_step_seqs = 0
        self._seqs: dict[int, _Progress] = {}

    def add(self, seq_input: SequenceInput) -> None:
        self.added.append(seq_input)
        stop_checker = StopChecker(seq_input, self.tokenizer)
        self._seqs[seq_input.seq_id] = _Progress(seq_input, stop_checker, iter(self.script(seq_input)))

    def abort(self, seq_id: int) -> None:
        if self._seqs.pop(seq_id, None) is not None:
            self.aborted.append(seq_id)

    def has_work(self) -> bool:
        return bool(self._seqs)

    def step(self) -> list[SequenceOutput]:
        time.sleep(self.step_seconds)  # even at 0 this lets go of the GIL, as a real step does
        if self.failure is not None:
            raise self.failure
        if not self.gate.wait(0.002):
            return []
        self.steps += 1
        running = sorted(self._seqs.values(), key=lambda each: each.input.priority)[: self.max_running]
        self._last_step_seqs = len(running)
        outputs = [self._advance(progress) for progress in running]
        for output in outputs:
            if output.finish_reason or output.error:
                del self._seqs[output.seq_id]
        return outputs

    def stats(self) -> EngineStats:
        running = min(len(self._seqs), self.max_running)
        used = TOKEN_BYTES * sum(each.computed + each.generated for each in self._seqs.values())
        tiers = (TierUse("device", 64 * MIB, min(used, 64 * MIB), 0), TierUse("disk", 256 * MIB, 0, 0))
        return EngineStats(running, len(self._seqs) - running, 0, tiers, 0, 0, 0, 0, 0, 0, self._last_step_seqs)

    def close(self) -> None:
        self.closed = True

    def _advance(self, progress: _Progress) -> SequenceOutput:
        seq_input, sampling = progress.input, progress.input.sampling
        output = SequenceOutput(seq_input.seq_id, cached_tokens=min(self.cached_tokens, len(seq_input.prompt) - 1))
        start, progress.computed = progress.computed, min(len(seq_input.prompt), progress.computed + self.chunk_tokens)
        if sampling.prompt_logprobs is not None:
            scored = seq_input.prompt[max(1, start) : progress.computed]
            output.prompt_logprobs = [logprobs_of(token, sampling.prompt_logprobs) for token in scored]
        if progress.computed < len(seq_input.prompt):
            return output
        if seq_input.pooling:
            states = states_of(seq_input.prompt)
            pooled = {"first": states[:1], "last": states[-1:], "mean": states.mean(0, keepdims=True), "all": states}
            output.states, output.finish_reason = pooled[seq_input.pooling], "stop"
            return output
        if seq_input.max_tokens:
            banned = sampling.stop_token_ids if progress.generated < sampling.min_tokens else ()
            token = next((token for token in progress.script if token not in banned), EOS)
            if sampling.constraint and token not in (allowed := tokens_in(sampling.constraint.mask())):
                token = int(random.Random(f"{sampling.seed} {progress.generated}").choice(allowed))
            if isinstance(token, Exception):
                output.error = token
                return output
            progress.generated += 1
            output.token = token
            output.logprobs = None if sampling.logprobs is None else logprobs_of(token, sampling.logprobs)
            progress.stop_checker.check_token(output)
        else:
            progress.stop_checker.check_prefill(output, progress.computed, all_reported=True)
        return output


def fake_plan(max_model_len: int, reserve_bytes: int) -> Any:
    host = {"budget_bytes": 4096 * MIB, "peak_bytes": 512 * MIB + reserve_bytes, "reserve_bytes": reserve_bytes}
    items = {"runtime": 128 * MIB, "weights": 300 * MIB, "activations": 20 * MIB, "graphs": 0, "kv_cache": 64 * MIB}
    top = {"fits": True, "max_model_len": max_model_len, "resident_tokens": max_model_len}
    document = {
        "schema": 1,
        **top,
        "model": {"architecture": "Fake", "parameters": 1, "weight_bytes": 300 * MIB, "kv_bytes": 8 * MIB},
        "parallel": {"tensor": 1, "pipeline": 1},
        "devices": [{"name": "CPU", "budget_bytes": 4096 * MIB, "items": items}],
        "host": host,
        "spill": {"host_bytes": 0, "disk_bytes": 256 * MIB, "weight_bytes": 0},
        "decisions": [],
        "options": [],
    }
    parts = {"host": SimpleNamespace(**host), "step": SimpleNamespace(rows=512)}
    return SimpleNamespace(**top, **parts, page_tokens=16, pool_pages=4096, gpu_warning=None, to_json=lambda: document)


def fake_model(
    core: FakeCore | None = None,
    *,
    reserve_bytes: int = 128 * MIB,
    defaults: dict[str, Any] | None = None,
    suppress_tokens: frozenset[int] = frozenset(),
    vocabulary: Tokenizer | None = None,
    pooler: Pooler | None = None,
    **flags: Any,
) -> ServedModel:
    """A model named "fake", with 1,024 tokens of context. `defaults` stands for generation_config.json."""
    core = core or FakeCore()
    args = AsyncEngineArgs(**{"model": "fake", "max_model_len": 1024, **flags})
    tokenizer = core.tokenizer = vocabulary or byte_level()
    name = (args.served_model_name or [args.model])[0]
    layers = pooler.layers if pooler else ()
    weights = [LayerWeights(np.eye(layer.outputs, HIDDEN, dtype=np.float32)) for layer in layers]
    return ServedModel(
        args,
        fake_plan(args.max_model_len, reserve_bytes),
        ModelConfig(args.model, name, args.max_model_len, tokenizer.vocab_size, args.max_logprobs, pooler),
        GenerationConfig(defaults or {}, frozenset([EOS]), None, suppress_tokens),
        tokenizer,
        ChatTemplate({"default": args.chat_template or CHAT_TEMPLATE}, SPECIAL_TOKENS),
        lambda: core,
        pooler and PoolingHead(pooler, HIDDEN, weights, marks_pairs=True),
    )


def fake_engine(core: FakeCore | None = None, **keywords: Any) -> AsyncLLMEngine:
    """Takes `fake_model`'s keywords."""
    return AsyncLLMEngine(fake_model(core, **keywords))
