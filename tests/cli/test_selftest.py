"""`tonnage selftest` on a machine without a GPU."""

import io
import json

import pytest

from tests.support.self_testing import tiny
from tonnage.cli.main import main
from tonnage.cli.selftest import kernels, samples
from tonnage.cli.selftest.report import Report
from tonnage.selftest.child import Task


@pytest.mark.slow
def test_the_report_has_the_builds_the_memory_and_the_speeds(monkeypatch, capsys):
    monkeypatch.setattr(samples, "ON_CPU", tiny(samples.ON_CPU, 256, 512, max_num_seqs=16))
    monkeypatch.setattr(kernels, "runnable_builds", lambda: ["portable"])
    assert main(["selftest", "--json"]) == 0
    output = capsys.readouterr()
    report = json.loads(output.out)
    results = {result["name"]: result for result in report["results"]}
    assert (report["schema"], report["passed"], results["portable build"]["result"]) == (1, True, "passed")
    assert 0 < results["host memory"]["measured_mib"] <= results["host memory"]["planned_mib"]
    assert all(results[name]["tokens_per_s"] > 0 for name in ("decode of 1", "decode of 16", "prefill of 256"))
    assert "GPU: none is used, as" in output.err and " MiB, planned " in output.err


@pytest.mark.parametrize(("words", "reason"), [(["org/model"], "org/model"), (["--device", "cuda"], "needs a GPU")])
def test_a_mistake_is_one_line(monkeypatch, capsys, words, reason):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert main(["selftest", *words]) == 2
    assert reason in capsys.readouterr().err


def test_a_part_that_fails_or_has_no_time_is_reported_and_the_next_runs():
    text = io.StringIO()
    report = Report(text)
    report.run("first", Task("builtins:len"), 60)
    report.run("second", Task("builtins:id"), 0)
    assert [result["problem"][:14] for result in report.problems] == ["TypeError: obj", "ran out of tim"]
    assert "| Traceback" in text.getvalue()
