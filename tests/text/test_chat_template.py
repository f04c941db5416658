import json
from datetime import datetime

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.tiny_tokenizer import CHAT_TEMPLATE, SPECIAL_TOKENS, save_tokenizer
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.chat.template_files import read_templates

RICH = """\
{{- bos_token }}
{% set state = namespace(turns=0) %}
{% if tools %}
    {% for tool in tools %}
{{ tool | tojson }}{{ tool | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% for document in documents or [] %}[{{ document.title }}]{% endfor %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}A: {{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
U{{ state.turns }}: {{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}A:{% if thinking is defined and not thinking %}<none>{% endif %}{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is <b> & 'é' fine? {{ 1 }}"},
    {"role": "assistant", "content": " It is "},
]
HI = [{"role": "user", "content": "hi"}]


def template_of(source, **options):
    return ChatTemplate({"default": source}, SPECIAL_TOKENS, **options)


def render(template, messages, /, **options):
    return template.render(ChatInput(messages, **options))


@pytest.mark.parametrize("source", [CHAT_TEMPLATE, RICH], ids=["plain", "rich"])
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_the_prompt_equals_that_of_transformers(source, options):
    (expected,), _ = render_jinja_template(
        [MESSAGES], chat_template=source, thinking=False, **SPECIAL_TOKENS, **options
    )
    assert render(template_of(source), MESSAGES, variables={"thinking": False}, **options) == expected


def test_tools_and_documents_are_written_as_transformers_writes_them():
    options = {"add_generation_prompt": True, "tools": [{"z": "<é>", "a": [1]}], "documents": [{"title": "T"}]}
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=RICH, **SPECIAL_TOKENS, **options)
    assert render(template_of(RICH), MESSAGES, **options) == expected


def test_a_template_can_tell_the_date_and_refuse_messages():
    assert render(template_of("{{ strftime_now('%Y') }}"), HI) == str(datetime.now().year)
    with pytest.raises(InputError, match="roles must alternate"):
        render(template_of("{{ raise_exception('roles must alternate') }}"), HI)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ namespace(__html__=1) }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{{ 'x' * 9999 }}{% endfor %}{% endfor %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(InputError, match="refused"):
        render(template_of(source), HI)


@pytest.mark.parametrize(
    ("source", "of_parts", "of_string"),
    [
        ("{{ '>' + messages[0].content }}", ">a\nb", ">hi"),
        ("{{ messages[0].content | trim }}", "a\nb", "hi"),
        ("{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}", "[a][b]", "[hi]"),
    ],
)
def test_content_is_given_in_the_form_that_the_template_reads(source, of_parts, of_string):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert (render(template_of(source), parts), render(template_of(source), HI)) == (of_parts, of_string)


def test_tool_arguments_reach_the_template_as_objects():
    message = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"x": 1}'}}]}
    source = "{{ messages[0].content }}{{ messages[0].tool_calls[0].function.arguments.x }}"
    assert render(template_of(source), [message]) == "1"
    assert message["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "hi",
        [{"content": "x"}],
        [{"role": "user", "content": 3}],
        [{"role": "user", "content": [{"type": "image"}]}],
    ],
)
def test_bad_messages_name_the_field(messages):
    with pytest.raises(InputError) as caught:
        render(template_of(CHAT_TEMPLATE), messages)
    assert caught.value.param == "messages"


def load(folder, override=None):
    origin, sources = read_templates(ModelFiles.open(str(folder)), override)
    return ChatTemplate(sources, SPECIAL_TOKENS, origin)


def test_templates_are_chosen_by_name_and_by_tools(tmp_path):
    names = ("default", "tool_use", "rag")
    save_tokenizer(tmp_path, chat_template=[{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in names])
    template = load(tmp_path)
    assert (render(template, HI), render(template, HI, tools=[{}]), render(template, HI, template="rag")) == names
    assert render(load(tmp_path, "rag"), HI) == "rag"


def test_the_flag_beats_the_jinja_file_which_beats_the_config(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ 'file' }}")
    (tmp_path / "mine.jinja").write_bytes("{% if true %}\r\nmine\r\n{% endif %}\r\n".encode("utf-8-sig"))
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": "{{ 'json' }}"}))
    overrides = (None, "{{ 'inline' }}", str(tmp_path / "mine.jinja"), str(tmp_path / "mine.json"))
    assert [render(load(tmp_path, override), HI) for override in overrides] == ["file", "inline", "mine\n", "json"]


def test_template_mistakes_are_explained(tmp_path):
    (tmp_path / "bad.jinja").write_text("a\n{% if %}")
    with pytest.raises(InputError, match=r"bad\.jinja, line 2"):
        load(tmp_path, str(tmp_path / "bad.jinja"))
    with pytest.raises(InputError, match="no such file"):
        load(tmp_path, "typo.jinja")
    with pytest.raises(InputError, match="no chat template: give one with --chat-template"):
        render(load(tmp_path), HI)
