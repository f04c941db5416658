import io
import itertools
import signal

import pytest

from tests.support.fake_core import FakeCore, fake_model, says
from tests.support.tiny_tokenizer import byte_level, tokens_of
from tonnage.cli import chat


@pytest.fixture
def talk(monkeypatch, capsys):
    def run(core, typed, *flags, **keywords):
        monkeypatch.setattr(chat, "prepare_model", lambda args: fake_model(core, **keywords))
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert chat.run(["fake", *flags]) == 0
        return capsys.readouterr().out, [byte_level().decode(job.prompt.tolist()) for job in core.added]

    return run


def test_each_line_is_answered_with_the_history_until_it_is_cleared(talk):
    shown, prompts = talk(FakeCore(says("Hello")), "one\n\ntwo\n/clear\nthree\n", "--system-prompt", "ten")
    assert shown == "Hello\n" * 3
    assert all(word in prompts[1] for word in ("ten", "one", "Hello", "two")) and prompts[1].count("<s>") == 1
    assert "ten" in prompts[2] and "Hello" not in prompts[2]


def test_the_models_text_cannot_drive_the_terminal(talk):
    shown, _ = talk(FakeCore(says("a\x1b[2J\r\x07\x9b\u202e\tb\n日")), "", "--quick", "one")
    assert shown == "a[2J\tb\n日\n"


def test_old_turns_are_forgotten_when_the_context_is_full(talk):
    shown, prompts = talk(FakeCore(says("Hello")), "".join(f"{n}{' two' * 9}\n" for n in range(9)), max_model_len=64)
    assert shown == "Hello\n" * 9 and "7 two" in prompts[-1] and "0 two" not in prompts[-1]


def test_ctrl_c_ends_the_answer_and_not_the_talk(talk):
    def interrupted(job):
        yield from tokens_of("one")
        signal.raise_signal(signal.SIGINT)
        yield from itertools.cycle(tokens_of(" two"))

    core = FakeCore(interrupted)
    assert talk(core, "a\nb\n")[0] == "one two\n" * 2 and len(core.aborted) == 2
