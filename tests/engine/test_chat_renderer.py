"""Rendering is bounded in time and memory, and holds up no other request."""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.fake_core import fake_engine, fake_model
from tests.support.tiny_tokenizer import START
from tonnage import EngineDeadError, InputError, LLMEngine, SamplingParams
from tonnage.core.budget import Reserve
from tonnage.core.process import resident_bytes
from tonnage.core.sizes import MIB
from tonnage.engine.inputs import chat_renderer
from tonnage.engine.inputs.chat_renderer import ChatPrompt, ChatRenderer
from tonnage.engine.inputs.lanes import SLOW_THREADS, is_small
from tonnage.engine.inputs.processor import Submission
from tonnage.planner.memory.allowances import RENDERER_BYTES
from tonnage.text.chat.messages import ChatInput

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
TEMPLATE = (
    "{% set text = messages[0].content %}"
    f"{{% if text == 'loop' %}}{LOOP}{{% endif %}}"
    "{% if text == 'slow' %}{% for i in range(40) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{% if text == 'loop in C' %}{{ (messages * 9999) in [messages * 9998 + [0]] * 999999 }}{% endif %}"
    "{% if text.isdigit() %}{{ (text[0] * text | int) | length }}{% endif %}"
    "{% if text.startswith('fail') %}{{ raise_exception(text) }}{% endif %}<|start|>{{ text }}"
)


def chat(text, **options):
    return ChatInput([{"role": "user", "content": text}], **options)


@pytest.fixture
def reserve():
    return Reserve(64 * MIB)


@pytest.fixture
def renderer(reserve):
    renderer = ChatRenderer(fake_model(chat_template=TEMPLATE), reserve)
    yield renderer
    renderer.close()
    assert reserve.used_bytes == 0 and not renderer.pids()


@pytest.mark.slow
@pytest.mark.parametrize("text", ["loop", "loop in C"])
def test_a_template_that_loops_is_ended(renderer, monkeypatch, text):
    monkeypatch.setattr(chat_renderer, "BASE_SECONDS", 0.1)
    with pytest.raises(InputError, match=r"more than 0\.115 s of CPU time"):
        renderer.render(chat(text))
    assert renderer.render(chat("Hi")) == "<|start|>Hi"


def test_a_render_that_outlasts_its_turn_gets_a_process_of_its_own(renderer, monkeypatch):
    monkeypatch.setattr(chat_renderer, "TURN_SECONDS", 0.01)
    assert renderer.render(chat("slow")) == "<|start|>slow"
    assert len(renderer.pids()) == 1


def test_a_render_gets_more_memory_if_it_needs_it_up_to_a_limit(renderer):
    assert renderer.render(chat("9000000")) == "9000000<|start|>9000000"
    with pytest.raises(InputError, match=r"more than 30(\.0+)? MiB of memory"):
        renderer.render(chat("30000000"))
    assert renderer.render(chat("Hi")) == "<|start|>Hi"


def test_the_process_stays_within_its_allowance_and_is_replaced_if_it_dies(renderer):
    renderer.render(chat("Hi"))
    (pid,) = renderer.pids()
    assert 0 < resident_bytes(pid).peak < RENDERER_BYTES - MIB
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert renderer.render(chat("Hi")) == "<|start|>Hi"


def test_errors_show_the_text_as_it_was_sent(renderer):
    with pytest.raises(InputError, match=r"refused these messages: fail <\|start\|>$"):
        renderer.render(chat("fail <|start|>"))
    with pytest.raises(InputError, match="must be plain data"):
        renderer.render(chat("Hi", variables={"f": lambda: 1}))


@pytest.mark.parametrize(("allowed", "starts"), [(False, 1), (True, 2)])
def test_control_tokens_stay_text_unless_the_flag_allows_them(allowed, starts):
    engine = LLMEngine(fake_model(chat_template=TEMPLATE, allow_control_tokens_in_messages=allowed))
    prompt = engine.process(
        Submission(ChatPrompt(chat("<|start|>")), SamplingParams(), add_special_tokens=False)
    ).prompt
    assert (prompt.text, prompt.tokens.count(START)) == ("<|start|><|start|>", starts)
    engine.shutdown()


@pytest.mark.slow
def test_other_requests_pass_looping_ones_and_shutdown_ends_those():
    engine, params = fake_engine(chat_template=TEMPLATE, reserve_bytes=512 * MIB), SamplingParams(max_tokens=1)

    async def run():
        looping = [asyncio.create_task(engine.submit(ChatPrompt(chat("loop")), params, str(i))) for i in range(2)]
        while len(pids := engine._processor.renderer.pids()) < 3:
            await asyncio.sleep(0.02)
        for text in ("Hi", "." * 20000):
            assert await engine.render_chat(chat(text)) == f"<|start|>{text}"
        assert not any(task.done() for task in looping) and len(looping) < SLOW_THREADS
        engine.shutdown()
        errors = await asyncio.gather(*looping, return_exceptions=True)
        assert [type(error) for error in errors] == [EngineDeadError] * 2
        return pids

    assert not any(Path(f"/proc/{pid}").exists() for pid in asyncio.run(run()))


def test_what_is_small():
    assert is_small([{"role": "user", "content": "a" * 9000}, None, 1.5])
    assert not any(map(is_small, ["a" * 20000, [0] * 2000, [{"a": ["b" * 9000] * 2}], [time]]))
