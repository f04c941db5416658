"""The data that passes in and out of the engine core: sequence inputs, sequence outputs and statistics."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SEQ_IDS = itertools.count()


class Constraint(Protocol):
    """Structured output for one sequence: a grammar's state, which masks the logits of each next token."""

    def mask(self) -> "NDArray[np.int32]":
        """The `TokenMask` of the tokens that may come next: at least one. Asking changes nothing."""

    def accept(self, token: int) -> bool:
        """Returns whether the output is now complete. Raises InputError if the sequence cannot go on."""

    def close(self) -> None:
        """Free its memory."""


class ReasoningMarks(NamedTuple):
    """The texts at which a sequence's reasoning begins and ends, without their white space."""

    state: Literal["inside", "possible", "over"]  # where the prompt ends
    opening: str
    endings: tuple[str, ...]
    reopens: bool  # it may begin again after it is over
    token_ids: frozenset[int]  # special tokens, which those texts have flagged


class ThinkingBudget(NamedTuple):
    """The most tokens that a sequence may reason for, and those that are then forced, to close its reasoning."""

    marks: ReasoningMarks
    tokens: int
    closing: Sequence[int]
    last_closing: Sequence[int]  # if it opens its reasoning again


@dataclass(frozen=True, slots=True)
class Sampling:
    """One sequence's sampling parameters. Every value is checked, and every token id is in the vocabulary."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # any integer; a sample depends on the seed and the position alone, never on the batch
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()  # token runs that the output must not complete
    stop_token_ids: frozenset[int] = frozenset()  # with the end-of-sequence ids, unless those are ignored
    min_tokens: int = 0  # no stop token is sampled before this many
    logprobs: int | None = None  # alternatives to report beside each new token
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None  # set by the loop, in place of allowed_token_ids; it rules out drafts
    thinking_budget: ThinkingBudget | None = None

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1

    @property
    def reads_output(self) -> bool:
        """Whether the host must know the tokens so far to sample the next."""
        return self.penalizes or bool(self.bad_words) or self.constraint is not None


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How one sequence's tokens are detokenized, and the stop strings that end it."""

    stop: Sequence[str] = ()
    include_stop: bool = False  # the text keeps the stop string or stop token
    skip_special_tokens: bool = True
    marker_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for the chat parsers


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """An image of a prompt, and the range of its placeholders.

    Among the positions `start` to `stop`, those that hold the image token take its embeddings, in order.
    """

    data: bytes = field(repr=False, compare=False)  # as its file holds it
    digest: bytes  # of all that its rows depend on
    start: int
    stop: int
    columns: int = 0  # with M-RoPE, its positions are a grid of embeddings, with this many to a line
    bidirectional: tuple[tuple[int, int], ...] = ()  # the start and stop of each range whose tokens see each other


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that fits the model."""

    folder: str
    digest: bytes  # of its files, as they were when it was checked


# Which of a prompt's final states a sequence wants: one, their mean, or all.
Pooling = Literal["first", "last", "mean", "all"]


@dataclass(frozen=True, slots=True, eq=False)
class SequenceInput:
    """One sequence to generate or to pool.

    A request with n > 1 is n sequences, which share the prompt through the prefix cache.
    """

    prompt: Sequence[int]  # not empty; len(prompt) + max_tokens <= max_model_len
    max_tokens: int  # 0 only scores or pools the prompt
    sampling: Sampling = Sampling()
    priority: int = 0  # lower runs first; equal priorities run in order of arrival
    cache_salt: str | None = None
    images: Sequence[PlacedImage] = ()  # in the prompt's order
    adapter: Adapter | None = None
    pooling: Pooling | None = None  # every sequence of a pooling model has one
    pool_from: int = 0  # the positions before it are left out of the pooling
    second_text: int | None = None  # where a pair's second text starts, for a model with token types
    text: TextOptions = TextOptions()
    seq_id: int = field(kw_only=True, default_factory=_SEQ_IDS.__next__)  # names it in outputs and aborts


BROKEN_RANK = -1  # marks a result whose logits hold a NaN or +infinity; its other fields mean nothing


class TokenLogprobs(NamedTuple):
    """A token and the logprobs at its position: the model's own, before penalties, bias and temperature."""

    token: int
    logprob: float
    rank: int  # 1 for the likeliest, or BROKEN_RANK
    top_tokens: list[int]  # likeliest first
    top_logprobs: list[float]


@dataclass(slots=True)
class SequenceOutput:
    """One sequence's output from one step. Every sequence that ran gets one, even in the middle of its prompt.

    It carries at most one token: a step that accepts drafts gives the sequence several, in order.
    """

    seq_id: int
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # each prompt position from the second on comes once, in order
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    states: "NDArray[np.float32] | None" = None  # [row, hidden], after the final norm; with a pooling sequence's finish
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_string: str | None = None  # the one that ended it
    safe_chars: int = 0  # with stop strings: how much of its text is not part of one, and cannot become so
    error: Exception | None = None  # the sequence has ended with this; other sequences go on


@dataclass(frozen=True, slots=True)
class TierUse:
    """The KV cache usage of one tier."""

    name: Literal["device", "host", "disk"]
    capacity_bytes: int
    used_bytes: int  # held by live sequences
    cached_bytes: int  # held only by the prefix cache, and free for the taking


class DraftTotals(NamedTuple):
    """The counters of speculative decoding."""

    drafts: int = 0  # one for each step in which a sequence had drafts verified
    tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class EngineStats:
    """A snapshot of the engine's statistics. Counts are of sequences; totals are since the start."""

    running: int  # with the spilled ones
    waiting: int
    spilled: int
    tiers: tuple[TierUse, ...]  # the device first
    preemptions_total: int
    prefix_queried_tokens_total: int
    prefix_hit_tokens_total: int
    spill_written_bytes_total: int
    spill_read_bytes_total: int
    weight_read_bytes_total: int
    last_step_tokens: int
    # Of experts on disk. One is looked up in their cache once in each step that uses it.
    expert_read_bytes_total: int = 0
    expert_lookups_total: int = 0
    expert_hits_total: int = 0
    # The resident memory of the ranks that run outside this process, on the machine where they hold most.
    rank_host_bytes: int = 0
    rank_peak_host_bytes: int = 0
    drafted: DraftTotals = field(default_factory=DraftTotals)


class Core(Protocol):
    """An engine core, which turns sequence inputs into tokens a step at a time. One thread uses it at a time."""

    def add(self, seq_input: SequenceInput) -> None: ...
    def abort(self, seq_id: int) -> None: ...
    def has_work(self) -> bool: ...
    def step(self) -> list[SequenceOutput]: ...
    def stats(self) -> EngineStats: ...
    def close(self) -> None: ...
