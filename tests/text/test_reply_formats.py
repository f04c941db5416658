"""`auto` chooses parsers by what the chat template writes, and history is fitted to what the template can write."""

import logging

import pytest

from tests.support.harmony import HARMONY_TEMPLATE
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, SPECIAL_TOKENS
from tonnage import InputError
from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.reply_formats import choose_reasoning_parser, choose_tool_parser

AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
PAIRS = "{% for key, value in f.arguments.items() %}PAIR{% endfor %}"
AS_PYTHON = "[{{ f.name }}(" + PAIRS.replace("PAIR", "{{ key }}={{ value }}") + ")]"
AS_TAGS = "<function={{ f.name }}>" + PAIRS.replace("PAIR", "<parameter={{ key }}>{{ value }}</parameter>")
AS_INVOKE = '<invoke name="{{ f.name }}"><parameter name="x">{{ f.arguments.x }}</parameter></invoke>'
AS_KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
    "<|tool_call_end|><|tool_calls_section_end|>"
)


def template_of(source):
    return ChatTemplate({"default": source}, SPECIAL_TOKENS)


def writing(call):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + calls + "</s>{% endfor %}"
    return template_of("{{ tools }}" + turns + "{{ 'assistant:' if add_generation_prompt }}")


@pytest.mark.parametrize(
    ("call", "parser"),
    [
        (f"<tool_call>{AS_JSON}</tool_call>", "hermes"),
        (AS_JSON, "llama3_json"),
        (f"<tool_call>{AS_TAGS}</function></tool_call>", "qwen3_coder"),
        ("<tool_call>{{ f.name }}<arg_key>x</arg_key><arg_value>{{ f.arguments.x }}</arg_value></tool_call>", "glm45"),
        ("<|tool_call>call:{{ f.name }}{x:{{ f.arguments.x }}}<tool_call|>", "gemma4"),
        (AS_PYTHON, "pythonic"),
        (AS_KIMI, "kimi_k2"),
        (f"<minimax:tool_call>{AS_INVOKE}</minimax:tool_call>", "minimax_m2"),
        (f"<|tool_call_start|>{AS_PYTHON}<|tool_call_end|>", "lfm2"),
    ],
)
def test_the_tool_parser_is_the_one_that_reads_the_templates_calls(call, parser, caplog):
    with caplog.at_level(logging.INFO, "tonnage"):
        logging.getLogger("tonnage").addHandler(caplog.handler)
        assert choose_tool_parser("auto", None, writing(call)) == parser
        logging.getLogger("tonnage").removeHandler(caplog.handler)
    assert f"Tool call parser: {parser}" in caplog.text


def test_a_template_that_only_explains_its_calls_is_evidence_too():
    template = template_of(r'{{ "Write <tool_call>\n{\"name\": ...} after </think>" }}' + CHAT_TEMPLATE)
    assert (choose_tool_parser("auto", None, template), choose_reasoning_parser("auto", template)) == (
        "hermes",
        "qwen3",
    )


def test_nemotron_is_told_from_qwen_by_a_variable_of_its_template():
    template = template_of("{{ '<think></think>' if truncate_history_thinking }}" + CHAT_TEMPLATE)
    assert choose_reasoning_parser("auto", template) == "nemotron_v3"


def test_lfm2_is_known_by_its_list_of_tools_and_reads_results_in_their_own_role():
    template = template_of("List of tools: {{ tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    assert choose_tool_parser("auto", None, template) == "lfm2"
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": true}'}}
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]
    chat = ChatInput([*messages, {"role": "tool", "tool_call_id": "1", "content": "7"}], tool_parser="lfm2")
    assert template.render(chat).endswith("<assistant><|tool_call_start|>[f(x=True)]<|tool_call_end|><tool>7")


@pytest.mark.parametrize("call", [f"<|calls|>{AS_JSON}", f"<seed:call>{AS_TAGS}</function></seed:call>", ""])
def test_where_no_parser_fits_auto_is_refused(call):
    with pytest.raises(InputError, match=r"--tool-call-parser auto found no parser.*hermes"):
        choose_tool_parser("auto", None, writing(call))
    with pytest.raises(InputError, match=r"--reasoning-parser auto found no parser.*qwen3"):
        choose_reasoning_parser("auto", writing(call))


def test_harmony_gets_its_parsers_with_no_flag_and_takes_no_others():
    template = template_of(HARMONY_TEMPLATE)
    assert choose_reasoning_parser(None, template) == "openai_gptoss"
    assert choose_tool_parser(None, "openai_gptoss", template) == "openai"
    assert choose_reasoning_parser(None, template_of(CHAT_TEMPLATE)) is None
    with pytest.raises(InputError, match="give openai_gptoss"):
        choose_reasoning_parser("qwen3", template)
    with pytest.raises(InputError, match="give openai,"):
        choose_tool_parser("hermes", "openai_gptoss", template)


def test_a_template_that_writes_one_call_gets_each_with_its_own_result():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in "gf"]
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "reasoning": "Hm.", "tool_calls": calls}]
    text = template_of(HARMONY_TEMPLATE).render(ChatInput([*messages, *results]))
    order = ["Hm.", "to=functions.f", "functions.f to=assistant", "of f", "to=functions.g", "of g"]
    assert sorted(order, key=text.index) == order and text.count("Hm.") == 1


def test_an_enums_default_becomes_text_for_a_template_that_needs_that():
    parameters = {"properties": {"x": {"enum": [1, 2], "default": 2}}}
    chat = ChatInput([{"role": "user", "content": "q"}], [{"function": {"name": "f", "parameters": parameters}}])
    assert "x default 2" in template_of(HARMONY_TEMPLATE).render(chat)
