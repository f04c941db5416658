"""Experts that are off the device give the logprobs of resident ones, wherever they are and whoever multiplies them."""

import errno
import os
import random
import re
from dataclasses import replace

import pytest

from tests.support.experts_off import (
    ALL_EXPERTS,
    BEHIND_A_GPU,
    MIXTURES,
    engine_with_experts_off,
    generate_with_experts_off,
)
from tests.support.model_runs import (
    NEW_TOKENS,
    SCORING,
    TOLERANCE,
    assert_same_scores,
    generate,
    largest_error,
    layout,
    run_sequences,
    spilling,
)
from tests.support.tiny_models import VOCABULARY, build
from tonnage.core.errors import SpillError
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.kernels.reference.backend import ReferenceBackend
from tonnage.models.registry import load_spec
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.formats import Ggml

LENGTHS = (1, 51, 9)


@pytest.fixture
def reference_as_gpu(monkeypatch):
    """A plan for a GPU runs on the reference back end, whose memory is as far from the host's as a GPU's."""
    monkeypatch.setattr("tonnage.runner.runner.choose_backend", lambda *_, **__: ReferenceBackend())


@pytest.mark.parametrize("name", MIXTURES)
def test_a_family_matches_its_reference_with_experts_on_disk(plain, tmp_path, name):
    run = generate_with_experts_off(plain(name).folder, tmp_path, LENGTHS)
    assert run.stats.expert_read_bytes_total and largest_error(plain(name), run.sequences) < TOLERANCE


@pytest.mark.usefixtures("reference_as_gpu")
@pytest.mark.parametrize("name", MIXTURES)
def test_a_family_matches_its_reference_with_experts_behind_a_gpu(plain, tmp_path, name):
    for place in BEHIND_A_GPU if name in ("gpt_oss", "nemotron_h") else ("in RAM", "on disk"):
        run = generate_with_experts_off(plain(name).folder, tmp_path, (2, 9), device="cuda", **BEHIND_A_GPU[place])
        assert bool(run.stats.expert_read_bytes_total) == ("disk" in place)
        assert largest_error(plain(name), run.sequences) < TOLERANCE, place


@pytest.mark.usefixtures("reference_as_gpu")
def test_resident_and_offloaded_layers_run_in_one_model(plain):
    options = ALL_EXPERTS | {"offload_weight_bytes": 1}
    with engine_with_experts_off(plain("deepseek_v3").folder, device="cuda", **options) as core:
        assert core._plan.stages[0].experts.layers == (2,)
        run = run_sequences(core, [SequenceInput([3, 4, 5], NEW_TOKENS, SCORING)])
    assert largest_error(plain("deepseek_v3"), run.sequences) < TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kind", ["gptq, act-order", "awq", "fp8, per block", "mixed floats"])
def test_quantized_experts_give_what_resident_ones_do(quantized, tmp_path, kind, backend):
    folder = quantized("mixtral", kind).folder
    run = generate_with_experts_off(folder, tmp_path, [9], backend=backend, cache_slots=3)
    assert_same_scores(run, generate(folder, [9], backend=backend), 0.01)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the reference also dequantizes experts that were not copied
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_experts_in_ggml_blocks_may_differ_in_size_between_layers(plain, tmp_path, monkeypatch, backend):
    def in_blocks(matrix):
        quantized = Ggml("q5_1" if ".layers.0." in matrix.parts[0].module else "iq4_nl")
        parts = tuple(replace(part, quantized=quantized) for part in matrix.parts)
        return replace(matrix, parts=parts) if matrix.count > 1 else matrix

    monkeypatch.setattr("tests.support.model_runs.load_spec", lambda *args: map_matrices(load_spec(*args), in_blocks))
    folder, options = plain("mixtral").folder, {"backend": backend, "dummy_weights": True}
    assert_same_scores(
        generate_with_experts_off(folder, tmp_path, [9], **options), generate(folder, [9], **options), 0.01
    )


def test_experts_that_are_quantized_while_they_load_have_files_of_their_own(plain, tmp_path):
    for quantization in (None, "int8"):
        run = generate_with_experts_off(plain("gpt_oss").folder, tmp_path, [9], quantization=quantization)
        assert_same_scores(run, generate(plain("gpt_oss").folder, [9], quantization=quantization), 0.01)


def test_spilled_pages_and_cached_prefixes_work_beside_them(plain, tmp_path):
    model, prompt = plain("qwen3_moe"), random.Random(0).choices(range(VOCABULARY), k=400)
    with engine_with_experts_off(model.folder, tmp_path, **spilling(model.folder, **ALL_EXPERTS)) as core:
        first, again = (run_sequences(core, [SequenceInput(prompt, 3, Sampling(logprobs=1))]) for _ in range(2))
    assert again.stats.spill_read_bytes_total and again.stats.prefix_hit_tokens_total
    assert_same_scores(again, first)
    tokens = [score.token for score in first.sequences[0].scores]
    expected = model.logprobs(prompt + tokens[:-1], len(prompt))[-3:]
    for row, score in zip(expected.tolist(), first.sequences[0].scores, strict=True):
        assert abs(row[score.token] - score.logprob) < TOLERANCE


def test_each_rank_offloads_its_own_share(plain, tmp_path, thread_ranks):
    run = generate_with_experts_off(plain("mixtral").folder, tmp_path, LENGTHS, **layout(2, 2))
    assert len(list(tmp_path.glob("experts/*"))) == 4
    assert largest_error(plain("mixtral"), run.sequences) < TOLERANCE


def test_a_second_start_writes_nothing_unless_the_checkpoint_changed(tmp_path, monkeypatch):
    model = build("mixtral", tmp_path / "model")
    generate_with_experts_off(model.folder, tmp_path, [2])
    names = set(tmp_path.glob("experts/*"))
    with monkeypatch.context() as patch:
        patch.delattr(os, "pwritev")
        assert largest_error(model, generate_with_experts_off(model.folder, tmp_path, [9]).sequences) < TOLERANCE

    model.rewrite(
        tensors={name: -tensor if ".experts.3." in name else tensor for name, tensor in model.tensors.items()}
    )
    assert_same_scores(generate_with_experts_off(model.folder, tmp_path, [9]), generate(model.folder, [9]))
    assert len(names) == len(now := set(tmp_path.glob("experts/*"))) == 2 and not names & now


def test_dummy_weights_leave_no_file(plain, tmp_path):
    run = generate_with_experts_off(plain("mixtral").folder, tmp_path, [2], dummy_weights=True)
    assert run.stats.expert_read_bytes_total and not list(tmp_path.iterdir())


def test_a_full_disk_stops_the_start_and_leaves_nothing(plain, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwritev", full)
    with pytest.raises(SpillError, match=r"cannot write the packed experts in .*No space left.*--kv-disk-dir"):
        generate_with_experts_off(plain("mixtral").folder, tmp_path)
    assert not list(tmp_path.glob("experts/*"))


@pytest.mark.parametrize("sampling", [SCORING, Sampling(logprobs=1)], ids=["every row", "the last rows"])
def test_a_failed_read_ends_only_the_requests_that_chose_the_expert(tmp_path, monkeypatch, sampling):
    model, read = build("mixtral", tmp_path / "model", num_local_experts=8, num_hidden_layers=1), os.preadv

    def outputs_of(core):
        for token in range(2, 10):
            core.add(SequenceInput([5, token], 1, sampling))
        return sorted((output for _ in iter(core.has_work, False) for output in core.step()), key=lambda o: o.seq_id)

    with engine_with_experts_off(model.folder, tmp_path, max_num_seqs=8) as core:
        expected, size_bytes = outputs_of(core), core._plan.stages[0].experts.slot_bytes
        counts = set()
        for expert in range(8):
            with monkeypatch.context() as patch:
                patch.setattr(os, "preadv", lambda *call, at=expert * size_bytes: 0 if call[2] == at else read(*call))
                outputs = outputs_of(core)
            for output, wanted in zip(outputs, expected, strict=True):
                if output.error:
                    assert isinstance(output.error, SpillError)
                    assert re.match("cannot read the packed experts.*; check that disk", str(output.error))
                else:
                    assert output.logprobs.logprob == pytest.approx(wanted.logprobs.logprob, abs=TOLERANCE)
            counts.add(sum(bool(output.error) for output in outputs))
        assert counts - {0, 8} and not any(output.error for output in outputs_of(core))
