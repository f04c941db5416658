import io
import itertools
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from tests.server.conftest import _serving
from tests.soak.tiny_llama import write_tiny_llama
from tests.support.fake_core import FakeCore, fake_engine, fake_model, says
from tests.support.tiny_tokenizer import byte_level, tokens_of
from tonnage.cli.chat import command as chat
from tonnage.cli.main import main


@pytest.fixture(params=["local", "remote"])
def talk(request, monkeypatch, capsys):
    def run(core, typed, *flags, **keywords):
        monkeypatch.setattr("tonnage.cli.chat.local.prepare_model", lambda args: fake_model(core, **keywords))
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        if request.param == "local":
            assert chat.run(["fake", *flags]) == 0
        else:
            with _serving(fake_engine(core, **keywords), api_key=["k"]) as client:
                assert chat.run(["--url", f"127.0.0.1:{client.port}", "--api-key", "k", *flags]) == 0
        return capsys.readouterr().out, [byte_level().decode(seq_input.prompt.tolist()) for seq_input in core.added]

    return run


def test_each_line_is_answered_with_the_history_until_it_is_cleared(talk):
    shown, prompts = talk(
        FakeCore(says("Hello")), "one\n\n/help\ntwo\n/clear\n/celar\nthree\n", "--system-prompt", "ten"
    )
    assert shown == "Hello\n" * 3
    assert all(word in prompts[1] for word in ("ten", "one", "Hello", "two")) and prompts[1].count("<s>") == 1
    assert "ten" in prompts[2] and "Hello" not in prompts[2]


def test_the_models_text_cannot_drive_the_terminal(talk):
    shown, _ = talk(FakeCore(says("a\x1b[2J\r\x07\x9b\u202e\tb\n日")), "", "--quick", "one")
    assert shown == "a[2J\tb\n日\n"


def test_old_turns_are_forgotten_when_the_context_is_full(talk):
    shown, prompts = talk(FakeCore(says("Hello")), "".join(f"{n}{' two' * 9}\n" for n in range(9)), max_model_len=64)
    assert shown == "Hello\n" * 9 and "7 two" in prompts[-1] and "0 two" not in prompts[-1]


@pytest.mark.parametrize("talk", ["local"], indirect=True)
def test_ctrl_c_ends_the_answer_and_not_the_talk(talk):
    def interrupted(seq_input):
        yield from tokens_of("one")
        signal.raise_signal(signal.SIGINT)
        yield from itertools.cycle(tokens_of(" two"))

    core = FakeCore(interrupted)
    assert talk(core, "a\nb\n")[0] == "one two\n" * 2 and len(core.aborted) == 2


def test_ctrl_c_ends_a_servers_answer_and_keeps_what_there_is(monkeypatch, capsys):
    def interrupt(text, file):
        if text:
            print(text, end="")
            if len(core.added) == 1:
                raise KeyboardInterrupt

    core = FakeCore(says("Hello"), step_seconds=0.002)
    monkeypatch.setattr("tonnage.cli.chat.remote.show_piece", interrupt)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    with _serving(fake_engine(core)) as client:
        assert chat.run([f"--url=http://127.0.0.1:{client.port}/v1/"]) == 0
    assert capsys.readouterr().out == "Hello\n" * 2 and "Hello" in byte_level().decode(core.added[1].prompt.tolist())


def test_a_servers_refusal_or_absence_is_one_line(capsys, monkeypatch):
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with _serving(fake_engine(), api_key=["k"]) as client:
        command = ["chat", "--url", f"http://user:s3cret@127.0.0.1:{client.port}", "-q", "Hello"]
        assert main(command) == 1 and "give --api-key" in capsys.readouterr().err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main([*command[:2], f"http://user:s3cret@127.0.0.1:{closed.getsockname()[1]}"]) == 1
    said = capsys.readouterr().err
    assert "cannot connect" in said and "s3cret" not in said and said.count("\n") == 1


@pytest.mark.slow
def test_a_terminal_gets_a_prompt_survives_a_bad_message_and_leaves_on_ctrl_d(tmp_path):
    keyboard, terminal = pty.openpty()
    model = write_tiny_llama(tmp_path)
    command = [sys.executable, "-m", "tonnage", "chat", model, "--max-model-len", "64", "--max-tokens", "1"]
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)

    def shown_before_the_prompt():
        shown = b""
        while not shown.endswith(b"\n> "):
            shown += os.read(keyboard, 4096).replace(b"\x1b[?2004h", b"")
        return shown.decode()

    try:
        assert "Ctrl-D leaves" in shown_before_the_prompt()
        os.write(keyboard, b"x" * 70 + b"\n")
        assert "maximum context length is 64 tokens" in shown_before_the_prompt()
        os.write(keyboard, b"Hello\n")
        assert "cut off" in shown_before_the_prompt()
        # Each line fits the context, and the two together do not.
        for paste in (b"%b\n%b\n", b"\x1b[200~%b\r%b\x1b[201~\n"):
            os.write(keyboard, paste % (b"y" * 30, b"z" * 30))
            assert "maximum context length is 64 tokens" in shown_before_the_prompt()
        os.write(keyboard, b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(keyboard)
