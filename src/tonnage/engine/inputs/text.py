"""A prompt and its sampling parameters to a request that is checked, tokenized and admitted."""

import dataclasses
import hashlib
import math
import sys

from tonnage.core.api.pooling_params import PoolingParams
from tonnage.core.api.prompts import as_prompt
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.errors import InputError
from tonnage.core.sequences import Adapter, Sampling, SequenceInput, TextOptions
from tonnage.engine.frontend.request_state import RequestState
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.engine.inputs.grammars import GrammarChecker
from tonnage.engine.inputs.processor import InputProcessor, ProcessedInput, Submission
from tonnage.engine.inputs.prompt_encoder import EncodedPrompt
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.engine.loop.grammars import Grammar
from tonnage.text.grammar.lark import grammar_source, marks_of
from tonnage.text.parsers.layout import ReplyLayout
from tonnage.text.reply_budget import BudgetPlanner
from tonnage.text.reply_plan import ReplyPlanner
from tonnage.text.tokenizer.base import utf8_bytes


@dataclasses.dataclass(frozen=True)
class TextInput(ProcessedInput):
    """A generation request that is checked and tokenized."""

    prompt: EncodedPrompt
    sampling: Sampling
    max_tokens: int
    adapter: Adapter | None
    layout: ReplyLayout | None = None
    grammar: Grammar | None = None


class TextProcessor(InputProcessor[TextInput]):
    """The input processor of a model that generates text."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        vocab_size = model.config.vocab_size
        self._eos_token_ids = frozenset(id_ for id_ in model.generation.eos_token_ids if 0 <= id_ < vocab_size)
        self._suppressed = {id_: -math.inf for id_ in model.generation.suppress_tokens if 0 <= id_ < vocab_size}
        self._replies = ReplyPlanner(model.tokenizer, model.reasoning_parser)
        self._budgets = BudgetPlanner(model.tokenizer, model.reasoning_parser, model.args.reasoning_config or {})
        self._grammars = GrammarChecker(
            model.tokenizer, vocab_size, self._eos_token_ids, self.admission.reserve, self.admission.output
        )

    def compile(self, processed: TextInput) -> TextInput:
        params, layout = processed.params, processed.layout
        if not (layout and (params.is_constrained or layout.rules)):
            return processed
        params.require_grammar_compatible()
        mark = marks_of(self._model.tokenizer)
        source = grammar_source(params.structured_outputs, layout.rules, layout.thinking, mark, layout.reasoning)
        # The grammar says where the output may end. A stop inside its text would cut the output short, and invalid.
        stop_token_ids = processed.sampling.stop_token_ids & self._grammars.special_ids
        own_stop_ids = [token for token in params.stop_token_ids or () if token in stop_token_ids]
        params = dataclasses.replace(params, structured_outputs=None, stop=None, stop_token_ids=own_stop_ids)
        sampling = dataclasses.replace(processed.sampling, min_tokens=0, stop_token_ids=stop_token_ids)
        return dataclasses.replace(processed, params=params, sampling=sampling, grammar=self._grammars.check(source))

    def admit(self, processed: TextInput, request_id: str, arrival_time: float) -> RequestState:
        (text, tokens, cache_salt, images), params = processed.prompt, processed.params
        claim = self.admission.claim(text, tokens, processed.max_tokens, params, processed.grammar, images)
        seed = self._seed(params.seed)
        marker_ids = processed.layout.marker_ids if processed.layout else frozenset()
        text_options = TextOptions(
            tuple(params.stop or ()), params.include_stop_str_in_output, params.skip_special_tokens, marker_ids
        )
        seq_inputs = []
        for index in range(params.n):
            scores = params.prompt_logprobs if index == 0 else None
            sampling = dataclasses.replace(processed.sampling, seed=_seq_seed(seed, index), prompt_logprobs=scores)
            seq_input = SequenceInput(
                tokens,
                processed.max_tokens,
                sampling,
                processed.priority,
                cache_salt,
                images,
                processed.adapter,
                text=text_options,
            )
            seq_inputs.append(seq_input)
        return RequestState(request_id, text, seq_inputs, params, claim, arrival_time, processed.grammar)

    def _process(self, asked: Submission, adapter: Adapter | None) -> TextInput:
        if isinstance(asked.params, PoolingParams):
            raise self._refusal(asked)
        params = self._checked_copy(asked.params)
        keep_tokens = self.encoder.tokens_to_keep(params.truncate_prompt_tokens, params.max_tokens)
        prompt, layout, plan, rendered_bytes = asked.prompt, None, None, 0
        if isinstance(prompt, ChatPrompt):
            rendered = self.renderer.render(prompt.chat, asked.quickly)
            if prompt.tool_choice:
                layout, plan = self._replies.plan(prompt.chat, prompt.tool_choice, rendered, params.is_constrained)
            prompt, rendered_bytes = as_prompt(rendered, prompt.images, prompt.cache_salt), sys.getsizeof(rendered)
        with self.admission.reserve.lease(rendered_bytes, "messages"):
            encoded = self.encoder.encode(prompt, asked.add_special_tokens, keep_tokens, asked.truncation_side)
        max_tokens = self._max_tokens(len(encoded.tokens), params)
        sampling = self._sampling(params, max_tokens)
        if layout is None and (params.is_constrained or params.thinking_token_budget is not None):
            layout = self._replies.layout(encoded.tokens, params.is_constrained)
        if layout and params.thinking_token_budget is not None:
            has_grammar = params.is_constrained or bool(layout.rules)
            budget = self._budgets.budget(params.thinking_token_budget, layout.marks, encoded.tokens, has_grammar)
            sampling = dataclasses.replace(sampling, thinking_budget=budget)
        return TextInput(params, asked.priority, encoded, sampling, max_tokens, adapter, layout, reply_plan=plan)

    def _checked_copy(self, params: SamplingParams) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not a {type(params).__name__}")
        params, config = dataclasses.replace(params), self._model.config
        for name in ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(params, name)) is not None:
                count = config.vocab_size if wanted == -1 else min(wanted, config.vocab_size)
                if count > config.max_logprobs:
                    raise InputError(f"{name} is {wanted}, but --max-logprobs allows {config.max_logprobs}", name)
                setattr(params, name, count)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.encoder.checked_ids(list(getattr(params, name) or ()), name)
        if params.stop and not self._model.tokenizer.vocab_size:
            raise InputError("stop strings need a tokenizer, and --skip-tokenizer-init loads none", "stop")
        utf8_bytes("".join(params.stop or ()), "stop")
        utf8_bytes("".join(params.bad_words or ()), "bad_words")
        return params

    def _max_tokens(self, prompt_tokens: int, params: SamplingParams) -> int:
        room = self._model.config.max_model_len - prompt_tokens
        if room == 0 and params.max_tokens != 0:
            raise self.encoder.too_long(prompt_tokens)
        limits = (room, params.max_tokens, self._model.generation.max_tokens_cap)
        return min(limit for limit in limits if limit is not None)

    def _sampling(self, params: SamplingParams, max_tokens: int) -> Sampling:
        stop_token_ids = frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else self._eos_token_ids)
        bad_words = self._bad_word_tokens(params.bad_words or [])
        if params.allowed_token_ids is not None:
            banned = {word[0] for word in bad_words if len(word) == 1}.union(
                stop_token_ids if params.min_tokens else (), self._suppressed
            )
            if banned.issuperset(params.allowed_token_ids):
                causes = "bad_words or min_tokens"
                if self._suppressed:
                    causes = "bad_words, min_tokens or the model's suppress_tokens"
                raise InputError(f"{causes} rule out all of allowed_token_ids", "allowed_token_ids")
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._model.config.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias | self._suppressed if params.logit_bias else self._suppressed,
            allowed_token_ids=params.allowed_token_ids,
            bad_words=bad_words,
            stop_token_ids=stop_token_ids,
            min_tokens=min(params.min_tokens, max_tokens),
            logprobs=params.logprobs,
        )

    def _bad_word_tokens(self, words: list[str]) -> list[list[int]]:
        """A word has other tokens at the start of a text than after a space. Both spellings are banned."""
        spellings = dict.fromkeys(space + word.lstrip() for word in words if word.strip() for space in ("", " "))
        spellings |= dict.fromkeys(word for word in words if not word.strip())
        runs = (self._model.tokenizer.encode(text, add_special_tokens=False) for text in spellings)
        return [self.encoder.checked_ids(run, "bad_words").tolist() for run in runs if run]


def _seq_seed(seed: int, index: int) -> int:
    """Hashed rather than added, so that seeds 1 and 2 with n > 1 do not share their choices."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()) >> 1
