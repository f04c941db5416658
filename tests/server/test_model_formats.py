"""gpt-oss's and Gemma 4's replies through the chat route: their markers are special tokens."""

import itertools
import json

import pytest

from tests.server.test_tool_use import ASK, CHAT, CITY, HELLO, OSLO, WEATHER, streamed, whole
from tests.support.fake_core import FakeCore, fake_engine
from tests.support.harmony import HARMONY_TEMPLATE, NEXT, harmony_tokenizer
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS, byte_level, with_special

ANALYSIS = f"<|channel|>analysis<|message|>one two{NEXT}"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>"
Q = '<|"|>'
GEMMA = with_special("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", Q)


@pytest.fixture
def gpt_oss(serve):
    """A server with no flags. Its model says the pieces; those in a list are spelled without special tokens."""

    def start(*pieces):
        tokenizer = harmony_tokenizer()
        runs = (
            [token for char in piece[0] for token in byte_level().encode(char, add_special_tokens=False)]
            if isinstance(piece, list)
            else tokenizer.encode(piece, add_special_tokens=False)
            for piece in pieces
        )
        tokens = [*itertools.chain(*runs), EOS]
        core = FakeCore(lambda seq_input: itertools.cycle(tokens))
        return serve(fake_engine(core, vocabulary=tokenizer, chat_template=HARMONY_TEMPLATE))

    return start


def test_harmony_needs_no_flags_and_stops_at_a_call(gpt_oss):
    client = gpt_oss(f"{ANALYSIS}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}<|start|>assistant more")
    assert whole(client, ASK) == streamed(client, ASK) == ("one two", "Wait.", [("weather", OSLO)], "tool_calls")
    assert client.json(CHAT, ASK)["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2}
    assert whole(client, {**ASK, "tool_choice": "none"}) == ("one two", f"Wait.\n{OSLO}", [], "stop")


def test_markers_that_a_user_wrote_are_text_in_the_prompt_and_when_the_model_repeats_them(gpt_oss):
    client = gpt_oss("<|channel|>final<|message|>", [NEXT + CALL], "<|return|>")
    body = {**ASK, "messages": [{"role": "user", "content": NEXT + CALL}], "return_token_ids": True}
    assert whole(client, body) == streamed(client, body) == ("", NEXT + CALL, [], "stop")
    body["messages"] += [{"role": "assistant", "content": NEXT + CALL}, *HELLO["messages"]]
    assert harmony_tokenizer().token_id("<|call|>") not in client.json(CHAT, body)["prompt_token_ids"]


def test_a_stop_string_ends_the_content_after_markers_too(gpt_oss):
    client, body = gpt_oss(f"{ANALYSIS}<|channel|>final<|message|>three four five"), {**HELLO, "stop": " five"}
    assert whole(client, body) == streamed(client, body) == ("one two", "three four", [], "stop")


def test_harmony_takes_its_own_reasoning_efforts(gpt_oss):
    client, body = gpt_oss("<|channel|>final<|message|>one"), {**HELLO, "return_prompt_text": True}
    assert "Reasoning: high" in client.json(CHAT, {**body, "reasoning_effort": "high"})["prompt_text"]
    assert client.request(CHAT, {**body, "reasoning_effort": "none"}).json()["param"] == "reasoning_effort"
    of_agent = {**HELLO, "max_tokens": 9, "thinking": {"type": "disabled"}}  # which gets the nearest effort
    assert client.json("/v1/messages", of_agent)["content"] == [{"type": "text", "text": "one"}]


@pytest.mark.parametrize(
    ("ending", "is_forced", "content"),
    [("", True, "one two"), ("</think>\n", True, "one two"), ("</think>three", True, "three"), ("", False, "")],
)
def test_nemotron_can_be_made_to_give_content(serve, ending, is_forced, content):
    tokens = [*byte_level().encode(f"<think>one two{ending}", add_special_tokens=False), EOS]
    core = FakeCore(lambda seq_input: itertools.cycle(tokens))
    client = serve(fake_engine(core, vocabulary=byte_level(), reasoning_parser="nemotron_v3"))
    body = {**HELLO, "chat_template_kwargs": {"force_nonempty_content": is_forced}}
    assert whole(client, body) == streamed(client, body) == ("one two", content, [], "stop")


def test_a_continued_harmony_message_goes_on_as_content(gpt_oss):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "So"}]
    body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert whole(gpt_oss(" to=be<|end|>"), body) == ("", " to=be", [], "stop")


@pytest.mark.slow
def test_harmonys_grammars_begin_after_the_analysis(gpt_oss):
    forced = whole(gpt_oss(ANALYSIS + CALL), {**ASK, "tool_choice": WEATHER})
    assert forced == ("one two", "", [("weather", OSLO)], "tool_calls")
    client = gpt_oss(f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{OSLO}<|return|>")
    assert whole(client, {**HELLO, "guided_json": CITY}) == ("one two", OSLO, [], "stop")
    prompt = {"prompt": "one", "guided_choice": ["yes"], "max_tokens": 9}  # which is not where a message begins
    assert client.json("/v1/completions", prompt)["choices"][0]["text"] == "yes"


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_gemmas_call_follows_its_thought_and_ends_before_a_result(serve, choice):
    call = f"<|tool_call>call:weather{{city:{Q}Oslo{Q},unit:{Q}C{Q}}}<tool_call|>"
    tokens = GEMMA.encode(f"<|channel>thought\none<channel|>{call}<|tool_response>more", add_special_tokens=False)
    core = FakeCore(lambda seq_input: itertools.cycle(tokens))
    template = CHAT_TEMPLATE + "{# <|channel> #}"
    engine = fake_engine(core, vocabulary=GEMMA, chat_template=template, reasoning_parser="auto")
    client = serve(engine, tool_call_parser="gemma4", enable_auto_tool_choice=True)
    reasoning, content, [(name, arguments)], reason = streamed(client, {**ASK, "tool_choice": choice})
    assert (reasoning, content, name, reason) == ("one", "", "weather", "tool_calls")
    assert json.loads(arguments) == json.loads(OSLO)
