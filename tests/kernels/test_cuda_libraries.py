"""Tiny models match transformers through each library's path, on stand-ins that assert the library's preconditions."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import planning
from tests.support.kernel_rig import Rig, matrix_of, relative_error
from tests.support.model_runs import generate, largest_error, prepare, run_sequences
from tests.support.quantized_models import FORMATS, fp8, quantize
from tests.support.tiny_models import build
from tests.support.triton_rig import mend_interpreter
from tonnage.core.options import Options
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice, offered
from tonnage.kernels.cuda.device import InterpretedDevice
from tonnage.kernels.cuda.libraries import prefill_attention, quantized, sizes
from tonnage.kernels.cuda.libraries.calls import Libraries
from tonnage.kernels.cuda.scratch import CudaScratchSizes
from tonnage.kernels.interface import Routes, StepSize
from tonnage.planner.ladder import make_plan
from tonnage.runner.batch import Batch
from tonnage.runner.metadata import BatchMetadata
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.formats import Affine, Mxfp4, Nvfp4
from tonnage.spec.weights.layout import packed_bytes, spare_bytes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
BF16 = 0.1  # of a logprob
BUFFERS = {"operand": 1 << 20, "sums": 1 << 22, "logits": 1 << 22, "unpacked": 1 << 20, "library_outputs": 1 << 20}
W8A8 = Affine("fp8", 128, "unpacked", fp8_activations=True)


@pytest.fixture
def calls(monkeypatch):
    """How often each library is called. As in the self-test, they take spans too short to gain by them."""
    mend_interpreter()
    counts = Counter()

    def counted(name, method):
        return lambda *arguments: (counts.update([name]), method(*arguments))[1]

    for name in (name for name in vars(Libraries) if not name.startswith("_")):
        monkeypatch.setattr(InterpretedDevice, name, counted(name, getattr(InterpretedDevice, name)))
    monkeypatch.setattr(KernelChoice, "probing", True)
    monkeypatch.setattr(prefill_attention, "_SLAB_KEYS", 64)
    monkeypatch.setattr(sizes, "DELTA_ROWS", 100)
    monkeypatch.setattr(sizes, "EXPANDED_HEADS", 2)
    return counts


def library_rig(choice=None, buffers=BUFFERS):
    rig = Rig("reference")
    rig.backend = CudaBackend(InterpretedDevice(), buffers, choice=choice or offered(90))
    rig.calls = rig.backend.record()
    return rig


def repacked(rig, spec, dtype="bf16"):
    matrix, size = rig.matrix(spec, dtype), spec.count * packed_bytes(spec, dtype)
    room = rig.backend.allocate(size + spare_bytes(spec))
    data = room[:size].view(spec.count, -1).copy_(matrix.data)
    return rig.backend.repack(replace(matrix, data=data, room=room))


def run(rig, size, *results):
    rig.backend.expect(size)
    rig.calls.run(0, len(rig.calls))
    return [result.numpy().copy() for result in results]


@pytest.mark.parametrize(
    ("form", "outputs", "experts", "dtype"),
    [
        (Affine("int4", 32, "gptq", zero_points=True, permuted=True), 128, 3, "fp16"),
        (Affine("int8", None, "unpacked"), 128, 1, "bf16"),
        (Affine("fp8", 32, "mxfp8"), 128, 1, "bf16"),
        (W8A8, 128, 3, "bf16"),
        (replace(W8A8, group=None), 576, 1, "bf16"),
        (Mxfp4("fp4_packed"), 576, 3, "bf16"),
        (Nvfp4("fp4_packed"), 576, 3, "bf16"),
    ],
    ids=str,
)
def test_a_repacked_matrix_multiplies_as_it_did(calls, monkeypatch, form, outputs, experts, dtype):
    """The step is padded as a graph's is. One expert has two tiles, and one has no choice."""
    monkeypatch.setattr(quantized, "_REPACKED_BYTES", outputs * 256 * form.bits // 4)  # two experts at a time

    def scenario(rig):
        matrix = repacked(rig, matrix_of(outputs, 256, form, count=experts, bias=True), dtype)
        out, routes = rig.normal(20, outputs), None
        if experts > 1:
            out = rig.normal(20, 2, outputs)
            routes = Routes(None, rig.tensor(rig.random.permutation(36)), rig.tensor([0, 33, 33, 36]))
        rig.calls.linear(rig.tensor([18]), out, rig.normal(20, 256), matrix, routes=routes, update="add")
        return run(rig, StepSize(20), out)[0]

    actual, expected = scenario(library_rig()), scenario(Rig("reference"))
    error = relative_error(actual, expected)
    assert calls["humming_gemm"] == 1 and (actual[18:] == expected[18:]).all()
    assert 0.005 < error < 0.04 if form.fp8_activations else error < 0.005


@pytest.mark.parametrize(
    ("spec", "dtype", "changes"),
    [
        (matrix_of(192, 256, W8A8), "bf16", {}),
        (matrix_of(128, 192, W8A8), "bf16", {}),
        (matrix_of(128, 192, Affine("int4", 96, "gptq")), "bf16", {}),
        (matrix_of(128, 256, W8A8), "fp16", {}),
        (matrix_of(128, 256, Affine("int4", 32, "gptq")), "fp32", {}),
        (matrix_of(128, 256, W8A8), "bf16", {"choice": KernelChoice()}),
        (matrix_of(128, 256, W8A8), "bf16", {"buffers": {"sums": 128 * 256 - 1}}),
    ],
    ids=["rows", "part of a group", "group", "small scales", "fp32", "not enabled", "no room to repack"],
)
def test_a_matrix_that_humming_cannot_take_keeps_our_layout(calls, spec, dtype, changes):
    assert repacked(library_rig(**changes), spec, dtype).repacked is None and not calls


def test_activations_stay_in_sixteen_bits_unless_the_checkpoint_and_the_card_allow(calls):
    def rounds(form, architecture):
        matrix = repacked(library_rig(offered(architecture)), matrix_of(128, 128, form))
        return matrix.repacked.kernels.layer.fp8_activations

    assert rounds(W8A8, 89) and not rounds(W8A8, 86) and not rounds(replace(W8A8, fp8_activations=False), 89)


@pytest.mark.parametrize(
    ("name", "packer", "settings", "products", "most"),
    [
        ("qwen2", FORMATS["awq"], {}, 4, BF16),
        ("mixtral", FORMATS["modelopt nvfp4"], {"num_local_experts": 2}, 4, BF16),
        ("llama", fp8([128, 128]), {}, 4, 0.5),
    ],
    ids=["int4", "nvfp4 experts", "w8a8"],
)
def test_a_quantized_model_matches_transformers(tmp_path, calls, name, packer, settings, products, most):
    model = quantize(build(name, tmp_path / "floats", **SMALL, **settings), tmp_path / "quantized", packer)
    sequences = generate(model.folder, [4], new_tokens=2, device="cuda", dtype="bf16", enforce_eager=True).sequences
    assert largest_error(model.dequantized, sequences) < most
    assert calls["humming_compile"] == products and calls["humming_gemm"] >= 2 * products


@pytest.mark.parametrize(
    ("window", "sinks", "flash", "cudnn"), [(None, True, 1, 2), (40, False, 1, 0)], ids=["slabs", "window"]
)
def test_a_long_span_attends_beside_short_ones(calls, window, sinks, flash, cudnn):
    spans = ((0, 2, 3), (2, 129, 150), (131, 1, 9))

    def scenario(rig):
        shape, slots = HeadShape(2, 24), rig.random.permutation(12).tolist()
        filled = rig.cache(shape, "fp16", [(0, 384, 0)], [(0, 0, 12)], range(12))
        rig.calls.rope_and_cache(*rig.normal(3, 384, 48), None, Rope(()), filled)
        run(rig, StepSize(384, 1, 384))
        first_page = 3 if window else 0
        ranges = [(0, 0, 1), (1, first_page, 9 - first_page), (11, 0, 1)]
        cache, out, lse = (
            rig.cache(shape, "fp16", spans, ranges, slots, filled.pages),
            *map(rig.normal, (140, 140), (96, 4)),
        )
        rig.calls = rig.backend.record()
        options = {"scale": 0.25, "window": window, "sinks": 3 + rig.normal(4) if sinks else None}
        rig.calls.attend(out, lse, rig.normal(140, 96), cache, **options)
        return run(rig, StepSize(132, 3, 129, spans), out, lse)

    for actual, expected in zip(scenario(library_rig()), scenario(Rig("reference")), strict=True):
        assert relative_error(actual, expected) < 1e-3
    assert (calls["flash_attention"], calls["cudnn_attention"]) == (flash, cudnn)


LATENT = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3, "v_head_dim": 32}
DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("deepseek_v3", LATENT, {"flash_attention": 8, "multiply_heads": 16}),
        ("qwen3_5", DELTA, {"flash_attention": 2, "cudnn_attention": 2, "chunked_delta_rule": 5}),
    ],
    ids=["latent", "delta net"],
)
def test_a_long_prompt_matches_transformers(tmp_path, calls, name, settings, expected):
    """In two chunks, of which the second continues the first. They share their steps with a short prompt."""
    model = build(name, tmp_path, torch.bfloat16, hidden_size=32, intermediate_size=32, **settings)
    settings = {"max_num_batched_tokens": 130, "enforce_eager": True, "enable_prefix_caching": False}
    files, spec, plan, options = prepare(model.folder, device="cuda", **settings)
    prompts = [np.random.default_rng(0).integers(spec.vocab_size, size=length).tolist() for length in (2, 257)]
    with closing(EngineCore(files, spec, plan, options)) as core:
        run = run_sequences(core, [SequenceInput(prompt, 2, Sampling(logprobs=5)) for prompt in prompts])
    for sequence in run.sequences:
        rows = model.logprobs([*sequence.prompt, sequence.scores[0].token], len(sequence.prompt))[-2:]
        for row, score in zip(rows, sequence.scores, strict=True):
            assert list(score.top_logprobs) == pytest.approx(row[list(score.top_tokens)].tolist(), abs=BF16)
    assert calls == expected


def test_streamed_layers_keep_our_layout(tmp_path, calls):
    model = build("llama", tmp_path, torch.bfloat16, **SMALL)
    generate(model.folder, [], device="cuda", offload_weight_bytes=1, enforce_eager=True, quantization="int8")
    assert calls["humming_compile"] == 1  # the head


@pytest.mark.parametrize(("rows", "slot", "is_listed"), [(128, 0, True), (127, 0, False), (128, -1, False)])
def test_a_span_is_offered_to_libraries_if_it_is_long_and_none_of_its_pages_is_spilled(rows, slot, is_listed):
    options, backend, told = Options(max_model_len=256), Rig("reference").backend, []
    spec = planning.spec_of(planning.config("LlamaForCausalLM", num_hidden_layers=1), options)
    backend.expect, spans = told.append, [(0, rows, 0)]
    batch = Batch(**dict.fromkeys(Batch._fields, ()))
    batch = batch._replace(tokens=[0] * rows, spans=spans, lengths=[rows], ranges=[[(0, 0, 2)]], slots=[1, slot])
    BatchMetadata(make_plan(spec, planning.machine(), options).stages[0], backend).write(batch, [])
    assert told[0].spans == (tuple(spans) if is_listed else ())


def test_the_plan_has_room_for_what_the_libraries_allocate():
    def planned(rows, dtype):
        spec = planning.spec_of(planning.config("LlamaForCausalLM"), Options(dtype=dtype))
        return CudaScratchSizes(spec).scratch_bytes(rows, 1).get("library_outputs", 0)

    output_bytes = 2048 * 32 * (128 * 2 + 4)
    assert output_bytes < planned(2048, "bf16") < 1.5 * output_bytes
    assert planned(2048, "fp32") == planned(64, "bf16") == 0
