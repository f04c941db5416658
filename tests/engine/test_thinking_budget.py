"""`thinking_token_budget` closes the reasoning after just so many tokens, however the steps are scheduled."""

from contextlib import closing

import pytest

from tests.soak.tiny_llama import write_tiny_llama
from tests.support.fake_core import fake_engine, fake_model
from tests.support.harmony import HARMONY_TEMPLATE, NEXT, harmony_tokenizer
from tests.support.model_runs import prepare
from tests.support.tiny_tokenizer import byte_level, save_tokenizer, tokens_of
from tonnage import LLM, InputError, LLMEngine, SamplingParams, StructuredOutputsParams
from tonnage.core.options import Speculation
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.text.chat.messages import ChatInput
from tonnage.text.parsers.reasoning_tracker import BudgetKeeper
from tonnage.text.reply_budget import BudgetPlanner
from tonnage.text.reply_plan import ReplyPlanner, ToolChoice

CLOSING = tokens_of("</think>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("budget") / "model")
    save_tokenizer(folder)
    return folder


def budget_of(tokens, prompt, parser="qwen3", tokenizer=None, tool_parser=None, **config):
    tokenizer = tokenizer or byte_level()
    choice = ToolChoice({"f": None} if tool_parser else {})
    layout, _ = ReplyPlanner(tokenizer, parser).plan(ChatInput([], tool_parser=tool_parser), choice, prompt, False)
    return BudgetPlanner(tokenizer, parser, config).budget(tokens, layout.marks, tokens_of(prompt), False)


def kept(budget, script, tokenizer=None):
    """What a model writes that would like to write the script."""
    tokenizer, tokens = tokenizer or byte_level(), []
    keeper = BudgetKeeper(budget, tokenizer)
    for wanted in tokenizer.encode(script, add_special_tokens=False):
        while (forced := keeper.forced_token) is not None:
            tokens.append(forced)
            keeper.push(forced)
        tokens.append(wanted)
        keeper.push(wanted)
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("tokens", "prompt", "script", "expected"),
    [
        (2, "<think>\n", "one two three", "one two</think> three"),
        (0, "assistant", "<think>one", "<think></think>one"),
        (1, "<think>", "€ one", "€</think> one"),
        (1, "assistant", "one two <think> three four", "one two <think> three four"),
        (20, "<think>", "one</think>" + " two" * 30, "one</think>" + " two" * 30),
        (30, "<think>", "<tool_call>\n<function=f>" + " two" * 30, "<tool_call>\n<function=f>" + " two" * 30),
    ],
)
def test_only_open_reasoning_is_closed_and_never_inside_a_character_or_a_call(tokens, prompt, script, expected):
    assert kept(budget_of(tokens, prompt, tool_parser="qwen3_coder"), script) == expected


@pytest.mark.parametrize("parser", ["qwen3", None])
def test_the_reasoning_config_may_put_a_sentence_before_the_closing_marker(parser):
    config = {"reasoning_start_str": "<think>", "reasoning_end_str": " So.</think>"}
    assert kept(budget_of(1, "<think>", parser, **config), "one two") == "one So.</think> two"
    assert "So." not in kept(budget_of(12, "<think>", parser, **config), "one</think>" + " two" * 12)


def test_harmony_is_sent_to_its_answer_if_it_reasons_again():
    tokenizer, opening = harmony_tokenizer(), "<|channel|>analysis<|message|>"
    budget = budget_of(1, "<|start|>assistant", "openai_gptoss", tokenizer, "openai")
    written = kept(budget, f"{opening}one{opening}one", tokenizer)
    assert written == f"{opening}one{NEXT}{opening}{NEXT}<|channel|>final<|message|>one"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"speculation": Speculation(7, 3, 1)}, {"backend": "reference"}],
    ids=["plain", "drafts", "runs ahead"],
)
def test_the_budget_is_exact_and_leaves_drafts_and_async_scheduling_on(folder, options):
    """The model may say only one token, so every draft is right but for the budget."""
    [one], budgets = tokens_of("one"), (0, 1, 2, 30)
    samplings = [Sampling(allowed_token_ids=[one], thinking_budget=budget_of(n, "<think>")) for n in budgets]
    outputs, steps = [], 0
    with closing(EngineCore(*prepare(folder, **options), byte_level())) as core:
        for sampling in samplings:
            core.add(SequenceInput([one] * 9, 50, sampling))
            outputs.append([])
            while core.has_work():
                outputs[-1] += [output.token for output in core.step() if output.token is not None]
                steps += 1
    assert outputs == [([one] * n + CLOSING + [one] * 50)[:50] for n in budgets]
    assert (steps < 160) == ("speculation" in options)


@pytest.mark.slow
def test_each_choice_is_closed_and_then_follows_its_grammar(folder):
    llm = LLM(str(folder), reasoning_parser="deepseek_r1", max_model_len=256, device="cpu")
    structure = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(n=3, seed=1, max_tokens=60, thinking_token_budget=5, structured_outputs=structure)
    for output in llm.generate("one", params)[0].outputs:
        reasoning, closing_marker, answer = output.text.partition("</think>")
        assert closing_marker and answer.strip() in ("yes", "no") and output.finish_reason == "stop"
        assert byte_level().decode(output.token_ids[:5]).rstrip("\ufffd") in reasoning and len(output.token_ids) < 25


def test_a_budget_needs_to_know_how_reasoning_is_marked():
    with pytest.raises(InputError, match="--reasoning-parser or --reasoning-config"):
        LLMEngine(fake_model()).add_request("a", "one", SamplingParams(thinking_token_budget=1))
    with pytest.raises(InputError, match="at least -1"):
        SamplingParams(thinking_token_budget=-2)
    assert SamplingParams(thinking_token_budget=-1).thinking_token_budget is None


@pytest.mark.parametrize(
    "flags",
    [
        {"reasoning_config": {"reasoning_end_str": "</think>"}},
        {"reasoning_config": {"reasoning_end_str": "Done."}, "reasoning_parser": "qwen3"},
        {"reasoning_config": {"reasoning_start_str": "<think>"}, "chat_template": HARMONY_TEMPLATE},
        {"reasoning_config": {"end": "</think>"}},
    ],
)
def test_a_reasoning_config_that_could_not_close_the_reasoning_is_refused(flags):
    with pytest.raises(InputError, match="--reasoning-config"):
        fake_engine(**flags)
