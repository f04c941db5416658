"""Tiny models generate through the planner, the runner and the Triton kernels, and match the reference back end."""

import logging

import pytest
import torch

from tests.support.model_runs import FEW_TOKENS, TOLERANCE, generate, largest_error, prepare, spilling
from tests.support.tiny_models import build
from tests.support.triton_rig import mend_interpreter
from tonnage.core.options import Speculation
from tonnage.core.sequences import Sampling
from tonnage.engine.loop.proposers import NgramProposer
from tonnage.kernels.cuda.device import InterpretedDevice
from tonnage.kernels.interface import StepSize
from tonnage.scheduler.drafts import FULL_STEP_TOKENS, Draft

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}
SCORED = Sampling(logprobs=0)


@pytest.fixture(autouse=True)
def interpreter():
    mend_interpreter()


def assert_matches(folder, lengths, most=TOLERANCE, sampling=SCORED, new_tokens=FEW_TOKENS, **options):
    """Returns the statistics of the run."""
    run = generate(folder, lengths, sampling, new_tokens, device="cuda", **options)
    shared = {name: options[name] for name in ("quantization",) if name in options}
    expected = generate(folder, lengths, sampling, new_tokens, backend="reference", **shared)
    for actual, wanted in zip(run.sequences, expected.sequences, strict=True):
        assert [score.token for score in actual.scores] == [score.token for score in wanted.scores]
        assert [s.logprob for s in actual.scores] == pytest.approx([s.logprob for s in wanted.scores], abs=most)
    return run.stats


def test_grouped_attention_matches_transformers_in_padded_graphs(tmp_path, monkeypatch):
    replays = []

    def capture(_, work):
        return lambda: (replays.append(work.args[-1].rows), work())

    monkeypatch.setattr(InterpretedDevice, "capture", capture)
    model = build("qwen3", tmp_path, **ONE_LAYER)
    assert largest_error(model, generate(model.folder, (1, 3, 2), new_tokens=3, device="cuda").sequences) < TOLERANCE
    assert replays == [4] * 2  # for three requests


def test_steps_with_drafts_replay_graphs_that_the_plan_has_counted(tmp_path, monkeypatch):
    replays = []
    monkeypatch.setattr(InterpretedDevice, "capture", lambda _, work: lambda: (replays.append(work.args[-1]), work()))
    monkeypatch.setattr(NgramProposer, "propose", lambda _, seqs: dict.fromkeys(seqs, Draft([5, 5], 1.0)))
    folder, options = build("llama", tmp_path, **ONE_LAYER).folder, {"device": "cuda", "max_num_seqs": 1}
    speculation = Speculation(2, 2, 1)
    stats = assert_matches(folder, [2], new_tokens=6, max_num_seqs=1, speculation=speculation)
    assert stats.drafted.drafts and replays.count(StepSize(4, 4, 4)) == 1 + stats.drafted.drafts  # and the prompt

    plain, drafting = prepare(folder, **options)[2], prepare(folder, speculation=speculation, **options)[2]
    assert drafting.stages[0].draft_graph_sizes == (4, 8, FULL_STEP_TOKENS - 1 + 2)
    assert drafting.devices[0].items["graphs"] == 4 * plain.devices[0].items["graphs"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma2", ONE_LAYER | {"sliding_window": 5}),
        ("deepseek_v3", {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 2}),
        ("minimax", ONE_LAYER | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
    ],
    ids=["sliding", "latent, with experts", "linear"],
)
def test_each_kind_of_mixer(tmp_path, name, settings):
    assert_matches(build(name, tmp_path, **settings).folder, [19], enforce_eager=True)


def test_a_delta_net_with_both_gates(tmp_path):
    settings = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 4}
    assert_matches(build("qwen3_next", tmp_path, **settings).folder, [5], enforce_eager=True)


@pytest.mark.parametrize("name", ["nemotron_h", "lfm2_moe"])
def test_mamba_with_latent_experts_and_the_short_convolution(tmp_path, name):
    settings = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 2}
    if name == "nemotron_h":
        settings = {"num_hidden_layers": 3, "hybrid_override_pattern": "EM*", "mamba_num_heads": 2, "mamba_head_dim": 8}
    model = build(name, tmp_path, **settings, num_key_value_heads=1)
    assert largest_error(model, generate(model.folder, [3], device="cuda", enforce_eager=True).sequences) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss"])
def test_a_layer_that_is_more_than_a_chain(tmp_path, name):
    gemma = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    gemma |= {"attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 2, "top_k_experts": 1}
    model = build(name, tmp_path, **ONE_LAYER | (gemma | {"moe_intermediate_size": 32} if name == "gemma4" else {}))
    run = generate(model.folder, [3], new_tokens=FEW_TOKENS, device="cuda", enforce_eager=True)
    assert largest_error(model, run.sequences) < TOLERANCE


@pytest.mark.parametrize("name", ["ministral3", "minimax_m2", "muse_glimmer"])
def test_scaled_queries_norms_across_heads_and_gates_of_their_own(tmp_path, name):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}
    own = {"ministral3": {"rope_parameters": rope}, "minimax_m2": {"num_experts_per_tok": 1}}.get(name, {})
    model = build(name, tmp_path, **ONE_LAYER, **own)
    assert largest_error(model, generate(model.folder, [3], device="cuda", enforce_eager=True).sequences) < TOLERANCE


def test_a_quantized_model_in_sixteen_bits_with_drawn_tokens(tmp_path):
    model, sampling = build("llama", tmp_path, torch.float16, **ONE_LAYER), Sampling(0.8, top_p=0.9, logprobs=0)
    assert_matches(model.folder, [7], 0.03, sampling, quantization="int4", enforce_eager=True)


def test_a_request_spills_while_its_weights_stream(tmp_path):
    model = build("llama", tmp_path, **ONE_LAYER, num_attention_heads=1, head_dim=32)
    options = spilling(model.folder, max_num_batched_tokens=256, offload_weight_bytes=1, enforce_eager=True)
    stats = assert_matches(model.folder, [300], **options)
    assert stats.spill_written_bytes_total and stats.spill_read_bytes_total and stats.weight_read_bytes_total


def test_it_carries_on_without_graphs_if_their_capture_runs_out_of_memory(tmp_path, monkeypatch, caplog):
    outcomes = iter([pytest.fail, None])  # the first graph is dropped too
    monkeypatch.setattr(InterpretedDevice, "capture", lambda *_: next(outcomes))
    with caplog.at_level(logging.WARNING, "tonnage"):
        assert_matches(build("llama", tmp_path, **ONE_LAYER).folder, [2], max_num_seqs=2)
    assert "CUDA graphs ran out of memory" in caplog.text
