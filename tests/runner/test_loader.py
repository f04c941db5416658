"""Quantized checkpoints through the engine, against transformers running the dequantized weights."""

import json
import statistics
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.support.model_runs import TOLERANCE, generate, largest_error, prepare, run_batch
from tests.support.quantized_models import gptq, quantize
from tonnage.engine.loop.core import EngineCore
from tonnage.spec.weights.layout import bundle_bytes

LENGTHS = (1, 20, 55)
FAMILIES = ("llama", "phi3", "deepseek_v3")
KINDS = ("gptq, act-order", "awq", "w4a16, asymmetric", "mixed", "gptq v2, 8 bits, act-order", "w8a8", "fp8, per block")


def median_error(model, sequences):
    errors = []
    for sequence in sequences:
        tokens = [sequence.prompt[0], *(score.token for score in sequence.scores)]
        rows = model.logprobs(tokens[:-1], len(sequence.prompt))
        errors += [
            abs(row[score.token].item() - score.logprob) for row, score in zip(rows, sequence.scores, strict=True)
        ]
    return statistics.median(errors)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_those_of_the_dequantized_model(quantized, family, kind):
    model = quantized(family, kind)
    reference, native = (generate(model.folder, LENGTHS, backend=name).sequences for name in ("reference", "cpu"))
    assert largest_error(model.dequantized, reference) < TOLERANCE
    assert largest_error(model.dequantized, native) < 10 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"), [("deepseek_v3", "mixed floats"), ("qwen3_5_moe_vision", "modelopt mixed")]
)
def test_fp4_beside_other_formats(quantized, family, kind):
    test_logprobs_are_those_of_the_dequantized_model(quantized, family, kind)


def test_a_real_bias_is_added_and_a_zero_one_passed_over(plain, tmp_path):
    model = quantize(plain("qwen2"), tmp_path / "q", gptq(bits=8, desc_act=True, everything=True))
    assert model.stored.tensors["model.layers.0.self_attn.k_proj.bias"].any()
    assert not model.stored.tensors["model.layers.0.self_attn.o_proj.bias"].any()
    assert largest_error(model.dequantized, generate(model.folder, LENGTHS).sequences) < 10 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gptq, act-order", "w4a16, asymmetric", "modelopt nvfp4"])
def test_streamed_layers_and_an_embedding_left_in_the_checkpoint(quantized, tmp_path, kind):
    model = quantized("deepseek_v3", kind)
    options = {"backend": "reference", "kv_disk_dir": str(tmp_path)}
    spec = prepare(model.folder, **options)[1]
    every_layer = sum(bundle_bytes(layer.weights, spec.dtype) for layer in spec.layers)
    files, spec, plan, options = prepare(model.folder, offload_weight_bytes=every_layer, **options)
    stage = replace(plan.stages[0], embedding_resident=False)
    assert len(stage.streamed_layers) == 3
    with closing(EngineCore(files, spec, replace(plan, stages=(stage,)), options)) as core:
        assert largest_error(model.dequantized, run_batch(core, spec.vocab_size, LENGTHS).sequences) < TOLERANCE


@pytest.mark.parametrize("kind", ["gptq, act-order", "awq", "w8a8", "fp8, per block", "mixed floats"])
def test_dummy_weights_need_only_the_config(quantized, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps(quantized("deepseek_v3", kind).stored.config))
    scores = generate(tmp_path, [20], dummy_weights=True).sequences[0].scores
    logprobs = torch.tensor([score.logprob for score in scores])
    assert logprobs.isfinite().all() and len(logprobs.unique()) > 10


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_quantizing_while_loading_loses_less_with_more_bits(plain, family, backend):
    model = plain(family)
    int8, int4 = (
        median_error(model, generate(model.folder, LENGTHS, backend=backend, quantization=name).sequences)
        for name in ("int8", "int4")
    )
    assert TOLERANCE < int8 < 0.1 and 4 * int8 < int4 < 1
