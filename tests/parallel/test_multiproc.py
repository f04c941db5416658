"""Ranks as processes, over gloo. Each takes seconds to start, so a case covers several things at once."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support.http_client import wait_until
from tests.support.model_runs import assert_same_scores, generate, layout, prepare, run_batch, spilling
from tests.support.processes import children, is_alive, listening_hosts
from tests.support.tiny_models import VOCABULARY, build
from tonnage.core.errors import EngineDeadError, InputError, TonnageError
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.core import EngineCore

pytestmark = pytest.mark.slow

SAMPLINGS = [
    Sampling(temperature=0.9, top_p=0.9, seed=1),
    Sampling(frequency_penalty=0.7, logit_bias={3: 2.0}, allowed_token_ids=range(300), bad_words=[[3, 3]]),
    Sampling(min_tokens=9, stop_token_ids=frozenset(range(0, VOCABULARY, 3))),
]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = children()
    yield
    assert children() == before


def sampled(core):
    seq_inputs = [SequenceInput([5, 6, 7], 20, sampling) for sampling in SAMPLINGS]
    tokens = {seq_input.seq_id: [] for seq_input in seq_inputs}
    for seq_input in seq_inputs:
        core.add(seq_input)
    while core.has_work():
        for output in core.step():
            tokens[output.seq_id].append(output.token)
    return list(tokens.values())


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 3)])
def test_ranks_give_the_tokens_of_one_and_outlive_the_thread_that_started_them(llama, tensor, pipeline):
    with closing(EngineCore(*prepare(llama.folder))) as core:
        expected, expected_samples = run_batch(core, VOCABULARY), sampled(core)
    before = children()
    with ThreadPoolExecutor(1) as thread:
        core = thread.submit(EngineCore, *prepare(llama.folder, async_scheduling=True, **layout(tensor, pipeline)))
        core = core.result()
    assert_same_scores(run_batch(core, VOCABULARY), expected)
    assert sampled(core) == expected_samples
    ranks = children() - before
    assert len(ranks) == tensor * pipeline and listening_hosts(ranks) == {"127.0.0.1"}
    del core
    gc.collect()


def test_spilling_ranks_give_the_tokens_of_one(tmp_path):
    """tests/models/test_sharding.py has the other kinds of cache, with threads for ranks."""
    folder = build("deepseek_v3", tmp_path / "model", moe_intermediate_size=96).folder
    tiers = {"kv_host_bytes": 0, "kv_disk_bytes": 64 * MIB, "kv_disk_dir": str(tmp_path / "spill")}
    run = generate(folder, **spilling(folder, **tiers, **layout(2, 2)))
    assert_same_scores(run, generate(folder))
    assert run.stats.spill_read_bytes_total and not any((tmp_path / "spill").iterdir())


def test_a_broken_checkpoint_is_refused_before_any_rank_starts(tmp_path, monkeypatch):
    model = build("llama", tmp_path)
    model.rewrite(tensors={name: tensor for name, tensor in model.tensors.items() if "1.mlp.up" not in name})
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(InputError, match=r"lacks the tensor 'model\.layers\.1\.mlp\.up_proj"):
        generate(model.folder, **layout(1, 2))


def test_a_rank_that_cannot_start_says_why_in_one_line(llama, tmp_path, capfd):
    files, spec, plan, options = prepare(llama.folder, offload_weight_bytes=1, **layout(1, 2))
    (tmp_path / "file").touch()
    plan = replace(plan, stages=(plan.stages[0], replace(plan.stages[1], disk_folder=tmp_path / "file")))
    with pytest.raises(TonnageError, match=r"^rank 1 \(process \d+\) failed: cannot create the spill file [^\n]*$"):
        EngineCore(files, spec, plan, options)
    assert not capfd.readouterr().err


def test_a_rank_that_stops_is_named_and_the_others_are_ended(llama, monkeypatch):
    monkeypatch.setenv("TONNAGE_RANK_TIMEOUT", "3")
    before = children()
    with closing(EngineCore(*prepare(llama.folder, **layout(2, 1)))) as core:
        ranks = children() - before
        os.kill(max(ranks), signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match=rf"\(process {max(ranks)}\) has given no sign of life for 3 s"):
            run_batch(core, VOCABULARY)
        wait_until(lambda: not any(map(is_alive, ranks)))
