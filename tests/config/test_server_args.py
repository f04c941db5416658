import argparse
import subprocess
import sys
from pathlib import Path

import pytest

from tonnage.config.flag_table import flag_name, flags_of
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError


def namespace(*words: str) -> argparse.Namespace:
    return ServerArgs.add_cli_args(argparse.ArgumentParser()).parse_args(words)


def parse(*words: str) -> ServerArgs:
    return ServerArgs.from_cli_args(namespace(*words))


def test_every_field_has_a_flag_and_the_default_is_loopback():
    assert set(vars(namespace())) == set(flags_of(ServerArgs))
    assert (parse().host, parse().port) == ("127.0.0.1", 8000)


def test_keys_come_from_the_flag_then_the_environment_and_are_never_shown(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert parse().api_key == ["secret"]
    assert parse("--api-key", "a", "b").api_key == ["a", "b"]
    assert "secret" not in repr(parse())


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", "70000"),
        ("--api-key", ""),
        ("--root-path", "llm"),
        ("--client-timeout", "0"),
        ("--sse-keep-alive-interval", "nan"),
        ("--drain-timeout", "soon"),
        ("--ssl-cert-reqs", "3"),
        ("--max-log-len", "-1"),
        ("--uvicorn-log-level", "loud"),
        ("--logging-config", '{"level": "debug"}'),
        ("--allowed-origins", "*"),
        ("--allowed-origins", "[1]"),
        ("--default-chat-template-kwargs", "[]"),
    ],
)
def test_a_bad_value_names_its_flag(flag, value):
    with pytest.raises(InputError, match=flag):
        parse(flag, value)


def test_a_private_key_without_a_certificate_is_refused_rather_than_served_in_the_clear():
    with pytest.raises(InputError, match="--ssl-certfile"):
        parse("--ssl-keyfile", "key.pem")


def test_nothing_before_the_load_imports_a_web_framework():
    script = "import sys, tonnage.server.run; sys.exit(bool({'fastapi', 'pydantic', 'uvicorn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_manual_names_every_flag():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert [name for name in map(flag_name, flags_of(ServerArgs)) if name not in manual] == []


def test_settings_without_a_flag_come_from_vllms_variables(monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "2.5")
    monkeypatch.setenv("VLLM_SKIP_MODEL_NAME_VALIDATION", "1")
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "30")
    args = parse("--shutdown-timeout", "3")
    assert (args.stats_interval_seconds, args.takes_any_model_name, args.keep_alive_seconds) == (2.5, True, 30)
    assert args.drain_timeout == 3
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    assert parse().store_responses and not parse("--no-store-responses").store_responses


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_in_the_environment_is_refused_unless_a_flag_gives_one(monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    with pytest.raises(InputError, match="VLLM_API_KEY is empty"):
        ServerArgs.from_cli_args(argparse.Namespace())
    assert ServerArgs.from_cli_args(argparse.Namespace(api_key=["k"])).api_key == ["k"]
