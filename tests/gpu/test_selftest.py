"""The self-test on the Triton kernels, and the ten-minute run. On a GPU, every sample has its real shapes."""

import io
import json
import logging
from contextlib import closing
from importlib.util import find_spec

import pytest

from benchmarks.gpu import TARGETS, first_gpu
from tests.support.rehearsal import rehearse, smallest
from tests.support.self_testing import GPU, in_this_process, tiny
from tests.support.triton_rig import ON_GPU
from tonnage.cli.selftest.kernels import check_samples
from tonnage.cli.selftest.report import Report
from tonnage.cli.selftest.samples import LLAMA, SAMPLES
from tonnage.engine.loop.core import EngineCore
from tonnage.kernels.cuda.attention import paged_attention

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take hours")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kernels", ["auto", "builtin", "fallback"])
def test_every_sample_passes(monkeypatch, kernels):
    monkeypatch.setenv("TONNAGE_KERNELS", kernels)
    report = Report(io.StringIO())
    samples = [sample for sample in SAMPLES if not sample.gguf_types or find_spec("gguf")]
    assert len(check_samples(report, samples, first_gpu(), 3000)) == len(samples)
    assert not report.problems


@pytest.mark.skipif(ON_GPU, reason="it changes a kernel in this process")
def test_a_start_replaces_a_wrong_candidate(monkeypatch, caplog):
    attend, used = paged_attention.attend, []

    def wrong_if_granted(device, scratch, out, lse, queries, cache, scale, *rest):
        used.append(device.choice.uses("decode_attention", "triton_by_page"))
        return attend(device, scratch, out, lse, queries, cache, scale * (2 if used[-1] else 1), *rest)

    monkeypatch.setattr(paged_attention, "attend", wrong_if_granted)
    monkeypatch.setenv("TONNAGE_SELFTEST", "1")
    in_this_process(monkeypatch)
    with caplog.at_level(logging.INFO, "tonnage"), closing(EngineCore(*tiny(LLAMA, 2, 8).prepare(GPU))):
        assert used[0] and not used[-1]
    assert "The triton_by_page kernel for decode_attention is replaced" in caplog.text
    assert "in layer 0, attend at 2 rows was wrong" in caplog.text
    assert "Self-test passed: triton_by_page for prefill_attention, " in caplog.text


@pytest.mark.skipif(ON_GPU, reason="`make bench-gpu` is the real one")
def test_the_ten_minute_run(monkeypatch):
    in_this_process(monkeypatch)
    lines = io.StringIO()
    report = rehearse(smallest(), lines)
    assert [(each["part"], each["problem"]) for each in report.problems if each["part"] != TARGETS] == []
    assert sum("measured" in each for each in report.results if each["part"] == TARGETS) == 5
    assert [json.loads(line) for line in lines.getvalue().splitlines()] == [{"schema": 1} | r for r in report.results]
