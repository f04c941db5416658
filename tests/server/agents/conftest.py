import itertools

import pytest

from tests.support.fake_core import FakeCore, fake_engine
from tests.support.tiny_tokenizer import EOS, with_special

_TOKENIZER = with_special("<think>", "</think>", "<tool_call>", "</tool_call>")
# It shows all that a message holds, and refuses what the strictest published templates refuse.
_TEMPLATE = (
    "{% if reasoning_effort is defined and reasoning_effort not in ('none', 'low', 'xhigh') %}"
    "{{ raise_exception('bad effort') }}{% endif %}"
    "{% if reasoning_effort is defined %}effort {{ reasoning_effort }}|{% endif %}"
    "{% if enable_thinking is defined %}thinking {{ enable_thinking }}|{% endif %}"
    "{% for tool in tools or [] %}{{ tool.function | tojson }}|{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system must be first') }}{% endif %}"
    "{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}:{% if m.reasoning %}({{ m.reasoning }}){% endif %}"
    "{{ '' + m.content }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}|"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Model:
    """A server whose model says `text`, which a test may change."""

    def __init__(self, serve, text, engine_flags=None, **flags):
        self.text = text
        self.core = FakeCore(lambda seq_input: itertools.cycle([*self.tokens, EOS]))
        engine_flags = {"reasoning_parser": "qwen3", "chat_template": _TEMPLATE, **(engine_flags or {})}
        self.engine = fake_engine(self.core, vocabulary=_TOKENIZER, **engine_flags)
        self.client = serve(self.engine, tool_call_parser="hermes", enable_auto_tool_choice=True, **flags)
        self.url = f"http://127.0.0.1:{self.client.port}"

    @property
    def tokens(self):
        return _TOKENIZER.encode(self.text, add_special_tokens=False)

    def prompt_of(self, path, body):
        self.client.json(path, body)
        return _TOKENIZER.decode(list(self.core.added[-1].prompt))


@pytest.fixture
def saying(serve):
    return lambda *arguments, **flags: Model(serve, *arguments, **flags)
