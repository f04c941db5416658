"""Each of vLLM's flags and variables works, is ignored with a warning, or is refused by name."""

import inspect
import os
import re
from collections import Counter
from pathlib import Path

import pytest

import tonnage
from tests.support.flag_lists import MANUAL, updated_manual
from tonnage import EngineArgs, InputError
from tonnage.config.environment import REFUSED, WORKING, check_environment
from tonnage.config.flag_table import flag_name, flags_of
from tonnage.config.server_args import ServerArgs
from tonnage.core.options import Options


def given(*statuses):
    """Each flag with a value that asks for something."""
    table = flags_of(EngineArgs).items()
    values = {"nothing": True, "several": ["7"]}
    return {name: values.get(each.takes, "7") for name, each in table if each.status in statuses and not each.read}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_the_manuals_lists_equal_the_tables():
    assert MANUAL.read_text().count("<!-- flag_lists:") == 4
    assert MANUAL.read_text() == updated_manual(), "run `python -m tests.support.flag_lists`"


def test_no_flag_is_declared_twice():
    tables = [*EngineArgs.__mro__[:-1], ServerArgs]
    counts = Counter(name for table in tables for name in inspect.get_annotations(table))
    assert [name for name, count in counts.items() if count > 1] == []


def test_ignored_flags_change_no_option_and_each_is_named_once(environment, caplog):
    flags = given("ignored", "lacking")
    assert EngineArgs("m", **flags).to_options() == Options()
    assert sorted(re.findall(r"--[\w-]+", " ".join(caplog.messages))) == sorted(map(flag_name, flags))


def test_a_missing_feature_is_named_and_a_value_that_asks_for_nothing_passes_in_silence(caplog):
    quiet = {"nnodes": 1, "enable_expert_parallel": False, "decode_context_parallel_size": "1", "worker_cls": "auto"}
    EngineArgs("m", block_size=16, moe_backend="triton", enable_sleep_mode=True, **quiet).to_options()
    assert caplog.messages == [
        "Ignoring flags that tune vLLM's own machinery: --block-size, --moe-backend",
        "Going on without sleep mode, which Tonnage lacks: --enable-sleep-mode",
    ]


def test_each_refused_flag_is_named():
    for name, value in given("refused").items():
        with pytest.raises(InputError, match=f"^{flag_name(name)} .*not supported: ."):
            EngineArgs("m", **{name: value})


def test_the_variables_that_work_are_those_that_the_code_reads_and_the_manual_names():
    sources = [path for path in Path(tonnage.__file__).parent.rglob("*.py") if path.name != "environment.py"]
    read = {name for path in sources for name in re.findall(r'"(VLLM_\w+)"', path.read_text())}
    assert read == set(WORKING) and not read & set(REFUSED)
    assert [name for name in WORKING if name not in MANUAL.read_text()] == []


def test_other_variables_are_named_without_their_values_unless_kubernetes_set_them(environment, caplog):
    environment.update(VLLM_USE_V1="1", VLLM_TOKEN="s3cret", VLLM_API_KEY="k", VLLM_BATCH_INVARIANT="0", OTHER="1")
    environment.update(VLLM_SERVICE_HOST="10.0.0.1", VLLM_PORT="tcp://10.0.0.1:80", VLLM_A_PORT_80_TCP_PORT="80")
    check_environment()
    assert caplog.messages == ["Ignoring variables of vLLM that Tonnage does not read: VLLM_TOKEN, VLLM_USE_V1"]


def test_a_variable_that_would_change_results_stops_the_start(monkeypatch):
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", "names.json")
    with pytest.raises(InputError, match="VLLM_MODEL_REDIRECT_PATH is not supported"):
        tonnage.LLM("./no/such/model")
