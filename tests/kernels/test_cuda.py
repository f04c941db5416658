"""The Triton kernels agree with the reference. The interpreter is slow, so it takes a choice of the shared cases.

On a GPU, tests/gpu runs them all.
"""

import numpy as np
import pytest
import torch

from tests.kernels import test_attention as attention
from tests.kernels import test_delta_net as delta_net
from tests.kernels import test_linear as linear
from tests.kernels import test_sample as sample
from tests.kernels import test_selective_scan as scan
from tests.support.kernel_rig import Rig, both, matrix_of, relative_error
from tests.support.triton_rig import triton_backend
from tonnage.kernels.cuda import launch
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.kernels.cuda.program import Sizes
from tonnage.kernels.cuda.scratch import REQUEST_WORDS
from tonnage.kernels.interface import SampleRequest, StepSize
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.mlps import Routing
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.formats import Affine, Mxfp4
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about the log of zero and masked lanes
]

ACT_ORDER_4, ACT_ORDER_8 = "int4 with zeros and act-order", "int8 with zeros and act-order"
SHORT_STEPS = ([67, 1], [1])  # both launches, then decoding alone


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (linear.test_norm_selection_gate_and_activation_are_fused, ("fp32", {"activation": "gelu_tanh"}, True)),
        (linear.test_norm_selection_gate_and_activation_are_fused, ("fp32", {"cap": 0.7}, False)),
        (linear.test_norm_selection_gate_and_activation_are_fused, (ACT_ORDER_8, {"activation": "silu"}, True)),
        (
            linear.test_norm_selection_gate_and_activation_are_fused,
            (ACT_ORDER_8, {"activation": "sigmoid", "update": "multiply"}, False),
        ),
        (linear.test_experts_run_as_grouped_products, ("fp8", 40, Routing(2))),
        (linear.test_experts_run_as_grouped_products, ("fp32", 1, Routing(3, "softmax", False, 16, 4, 2))),
        (linear.test_experts_run_as_grouped_products, (ACT_ORDER_4, 1, Routing(4, "sigmoid", True, 2.5, 4, 2, 2))),
        (linear.test_experts_take_a_clamped_swiglu_biases_and_scales_of_their_own, ()),
        *((linear.test_experts_each_have_their_own_scales, (form,)) for form in ("mxfp4", "nvfp4")),
        (linear.test_a_stack_without_routes_multiplies_each_head_by_its_own_member, ()),
        *((linear.test_embedding_rows_are_read_back_exactly, (form,)) for form in linear.FORMATS),
        (linear.test_norm_add_normalizes_each_head, (3.5,)),
        (linear.test_a_norm_with_a_bias_centers_rows_that_lie_far_from_zero, (3.5,)),
        (linear.test_a_product_refuses_a_norm_with_a_bias, ()),
        (linear.test_norm_selection_gate_and_activation_are_fused, ("fp32", {"activation": "gelu"}, False)),
        (linear.test_gelu_is_exact_to_a_millionth, ()),
        (linear.test_a_gate_may_write_over_its_first_half, ("silu",)),
        (linear.test_an_embedding_updates_its_rows, ("bf16", "add")),
        (linear.test_an_embedding_updates_its_rows, (ACT_ORDER_8, "multiply")),
        (linear.test_an_adapter_changes_only_the_listed_rows, ("bf16", 1100, 24, 1, [0, -1, 0])),
        (linear.test_an_adapter_changes_only_the_listed_rows, ("fp32", 72, 8, 3, [-1, -1])),
        (linear.test_an_adapter_changes_only_the_listed_rows, ("fp32", 72, 8, 4, [3, -1, 1, 1, -1, 1] * 6)),
        (linear.test_a_product_reads_the_rows_that_other_routes_left_alone, ()),
        (linear.test_codes_by_column_are_turned_as_they_are_packed, ("int4", 6, 1)),
        (linear.test_a_member_is_overwritten_in_place, ("bf16",)),
        (linear.test_rows_are_read_as_they_were_when_the_read_started, ()),
        (attention.test_an_encoder_sees_its_whole_span_unrotated, (32, "fp32", ([35, 1, 3],))),
        (attention.test_an_encoder_sees_its_whole_span_unrotated, (64, "bf16", ([140, 2], [9]))),
        (
            attention.test_sinks_count_once_and_a_second_reader_writes_nothing,
            ({"sinks": True, "tiers": 2, "shares": True}, ([35], [1])),
        ),
        (
            attention.test_an_encoders_window_has_two_sides_and_its_bias_goes_by_distance,
            ({"distances": 9, "window": 20, "cap": 1.5}, (70, 1)),
        ),
        (attention.test_a_reused_page_does_not_leak_infinities, ()),
        *((attention.test_the_cache_keeps_a_nan, (dtype,)) for dtype in ("fp16", "fp8_e5m2", "int8")),
        (attention.test_linear_attention_carries_its_state_between_steps, ()),
        (delta_net.test_the_convolution_carries_its_inputs_between_steps, (21, 4, "silu", True)),
        (delta_net.test_the_delta_rule_carries_its_state_between_steps, (2, 2, 11, 6, "usual", ([2, 1], [1, 1]))),
        (delta_net.test_a_gate_scales_each_value_or_each_head, (42, 21, "silu")),
        (delta_net.test_a_gate_scales_each_value_or_each_head, (1, None, "sigmoid")),
        (scan.test_the_scan_carries_its_state_between_steps, (2, 2, 11, 6, "clamped", ([19, 1], [1, 2]))),
        (scan.test_the_scan_carries_its_state_between_steps, (1, 1, 16, 35, "sometimes forgets at once", ([33, 2],))),
        (scan.test_each_head_is_normalized_with_weights_of_its_own, ()),
        (scan.test_a_squared_relu_ends_a_gemm_or_runs_alone, ()),
        *((sample.test_draws_match_the_reference, (name, 4)) for name in sample.SETTINGS),
        *((sample.test_broken_logits_still_give_a_token, (value,)) for value in (np.nan, np.inf, -np.inf)),
        *((sample.test_one_broken_logit_marks_its_row_alone, (value,)) for value in (np.nan, np.inf)),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value)[:40],
)
def test_a_shared_case(case, arguments):
    case("triton", *arguments)


@pytest.mark.parametrize(
    ("form", "rows", "inputs"),
    [
        ("fp16", 9, 200),
        ("int4", 3, 1096),
        ("int8 by row", 70, 200),
        (ACT_ORDER_4, 260, 2000),
        ("fp8", 260, 200),
        ("nvfp4", 3, 1040),
        ("nvfp4", 260, 80),
    ],
    ids=["cuBLAS", "split inputs", "larger tiles", "unpacked in slabs", "unpacked whole", "split fp4", "unpacked fp4"],
)
def test_each_way_to_multiply(form, rows, inputs):
    def scenario(rig):
        out, matrix = rig.normal(rows + 1, 45), linear.weight(rig, form, 45, inputs, bias=True)
        rig.calls.linear(rig.tensor([rows]), out, rig.normal(rows + 1, inputs), matrix, update="add")
        return rig.run(out)[0]

    actual, expected = both("triton", scenario)
    assert relative_error(actual, expected) < linear.tolerance("triton", form)
    assert (actual[-1] == expected[-1]).all(), "the row past the count was touched"


@pytest.mark.parametrize(("dtype", "rows", "inputs"), [("bf16", 3, 608), ("fp16", 11, 512)])
@pytest.mark.parametrize(
    "quantized",
    [
        Affine("int4", 128, None),
        Affine("int4", 32, None, zero_points=True),
        Affine("int4", 192, None),
        Affine("int8", 96, None, zero_points=True),
        Affine("int8", None, None),
        Affine("fp8", 128, None),
        Mxfp4("fp4_packed"),
    ],
    ids=lambda quantized: f"{quantized.number} {quantized.group}",
)
def test_few_rows_lose_nothing_but_the_rounding_of_x(quantized, dtype, rows, inputs):
    def scenario(rig):
        out, x = rig.normal(rows, 45), torch.tensor(rig.random.normal(1, 3, (rows, inputs))).bfloat16().float()
        matrix = rig.matrix(matrix_of(45, inputs, quantized), dtype)
        rig.calls.linear(rig.tensor([rows]), out, rig.tensor(x.numpy()), matrix)
        return rig.run(out)[0]

    assert relative_error(*both("triton", scenario)) < 2e-4


@pytest.mark.parametrize(
    ("shape", "dtype", "variant"),
    [
        (attention.GROUPED, "bf16", {"steps": ([45, 1, 3], [1, 1, 1])}),
        (attention.GROUPED, "fp16", {"window": 20, "tiers": 2}),
        (attention.GROUPED, "int8", {"cap": 1.5, "rope": Rope(attention.ROPE.frequencies, interleaved=True)}),
        (attention.GROUPED, "fp8_e5m2", {"steps": ([67], [9])}),
        (attention.GROUPED, "fp32", {"rope": attention.MROPE, "ranges_of": 30, "window": 20, "steps": ([67, 1],)}),
        (attention.LATENT, "fp8_e4m3", {}),
        (attention.LATENT, "int8", {"tiers": 2, "steps": ([67], [3])}),
        (attention.LATENT, "fp32", {"steps": ([35], [1])}),
    ],
    ids=str,
)
def test_attention(shape, dtype, variant):
    scenario = attention.prefill_then_decode(shape, dtype, **{"steps": SHORT_STEPS} | variant)
    attention.assert_close("triton", dtype, scenario)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (1, {}),
        (3, {}),
        (1, {"window": 100}),
        (5, {}),
        (70, {"window": 250}),
        (70, {"sees_ahead": 40}),
        (5, {"absent": 7}),
        (300, {"window": 150, "causal": False}),
    ],
    ids=str,
)
def test_a_long_sequence_is_split_and_its_inner_blocks_are_not_masked(monkeypatch, rows, options):
    monkeypatch.setattr(triton_backend(), "_sizes", Sizes((), (3,)))  # three rows are a draft step

    def scenario(rig, window=None, sees_ahead=0, absent=None, causal=True):
        shape, length, slots = HeadShape(1, 32), 600, rig.random.permutation(19).tolist()
        cache = rig.cache(shape, "fp16", [(0, length, 0)], [(0, 0, 19)], slots)
        rig.calls.rope_and_cache(*rig.normal(3, length, 32), None, Rope(()), cache)
        slots = [-1 if page == absent else slot for page, slot in enumerate(slots)]
        cache = rig.cache(shape, "fp16", [(0, rows, length - rows)], [(0, 0, 19)], slots, cache.pages)
        last = rig.tensor(np.minimum(np.arange(length - rows, length) + sees_ahead, length - 1)) if sees_ahead else None
        out, lse, queries = rig.normal(rows, 32), rig.normal(rows, 1), rig.normal(rows, 32)
        mask = {"window": window, "causal": causal, "last_visible": last}
        rig.calls.attend(out, lse, queries, cache, scale=0.3, sinks=rig.normal(1), **mask)
        return rig.run(out, lse)

    attention.assert_close("triton", "fp16", lambda rig: scenario(rig, **options))


@pytest.mark.parametrize("ranges_of", [0, 4])
def test_a_draft_graph_takes_any_split_of_its_rows(monkeypatch, ranges_of):
    monkeypatch.setattr(triton_backend(), "_sizes", Sizes((), (7,)))
    steps = ([2, 2, 2], [1, 5, 1], [7])
    scenario = attention.prefill_then_decode(HeadShape(1, 32), "fp16", steps=steps, ranges_of=ranges_of)
    attention.assert_close("triton", "fp16", scenario)


def test_the_fallback_kernels(monkeypatch):
    monkeypatch.setattr(triton_backend()._device, "choice", KernelChoice())
    test_each_way_to_multiply("int4", 3, 200)
    monkeypatch.setattr(triton_backend()._sampler, "_kernels", {})
    sample.test_draws_match_the_reference("triton", "all filters", 2)
    sample.test_one_broken_logit_marks_its_row_alone("triton", np.nan)
    test_attention(attention.GROUPED, "bf16", {"window": 20, "steps": ([35, 1], [1])})


def test_the_heads_of_one_decoding_token_may_fill_several_tiles():
    def scenario(rig):
        sequences = attention.Sequences(rig, attention.LATENT, "fp32", 1, query_heads=20)
        return [*sequences.step([2]), *sequences.step([1])]

    attention.assert_close("triton", "fp32", scenario)


@pytest.mark.parametrize(("dtype", "stored"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_keys_round_to_fp8_as_torch_rounds_them(dtype, stored):
    """Every code, the ties between neighbours and what lies just beside those, and values out of range."""
    codes = torch.arange(128, dtype=torch.uint8).view(stored).float()
    codes = codes[codes.isfinite()]
    ties = (codes[1:] + codes[:-1]) / 2
    values = torch.cat([codes, ties, ties * 1.0001, -ties * 0.9999, torch.tensor([1e9, -1e9, 1e-30])])
    values = torch.nn.functional.pad(values, (0, 512 - len(values)))
    rig = Rig("triton")
    cache = rig.cache(HeadShape(1, 512), dtype, [(0, 1, 0)], [(0, 0, 1)], [0])
    rows = [rig.tensor(values[None].numpy()) for _ in range(3)]
    rig.calls.rope_and_cache(*rows, rig.tensor([[1.0, 0.0]]), Rope((0,)), cache)
    written = torch.from_numpy(rig.run(cache.pages)[0][0, :512]).view(stored)
    assert torch.equal(written.float(), values.clamp(-codes[-1], codes[-1]).to(stored).float())


def test_below_sm_89_fp8_is_decoded_from_bytes(monkeypatch):
    device = triton_backend()._device
    monkeypatch.setattr(device, "chip", device.chip._replace(architecture=75))
    linear.test_embedding_rows_are_read_back_exactly("triton", "fp8")
    test_each_way_to_multiply("fp8", 3, 200)
    test_attention(attention.GROUPED, "fp8_e4m3", {"steps": ([3],)})


def test_tokens_outside_a_share_of_the_table_are_zeros():
    def scenario(rig):
        out, share = rig.normal(4, 64), Matrix((ModuleSlice("m", 40, 50, 200, quantized=linear.FORMATS["int4"]),), 64)
        rig.calls.embed(rig.tensor([4]), out, rig.tensor([49, 50, 89, 90]), rig.matrix(share))
        return rig.run(out)[0]

    actual, expected = both("triton", scenario)
    assert actual.any(axis=1).tolist() == [False, True, True, False] and relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize(
    ("settings", "suffice"),
    [
        ({"temperature": 0.0}, True),
        ({}, True),
        ({"top_k": 3}, True),
        ({"top_k": 3, "top_p": 0.7, "min_p": 0.01}, True),
        ({"top_p": 0.3}, True),
        ({"min_p": 0.5}, True),
        ({"top_k": 40, "top_p": 0.3}, False),
        ({"top_p": 0.3, "min_p": 0.001}, False),
        ({"top_p": 0.95}, False),
        ({"min_p": 1.0}, False),
    ],
    ids=str,
)
def test_candidates_give_the_token_of_the_whole_row_or_leave_it_to_the_search(settings, suffice):
    """Three tokens stand out of a tail that has half of the weight. The best two are equal."""

    def scenario(rig):
        logits = rig.random.normal(0, 1, (3, sample.VOCABULARY))
        logits[:, [40, 700, 1002]] = 6, 6.5, 6.5
        requests = [SampleRequest(uniform=at, **{"temperature": 1.0} | settings) for at in (0.1, 0.45, 0.9)]
        return [result.token for result in rig.sample(rig.tensor(logits), requests)]

    actual, expected = both("triton", scenario)
    targets = triton_backend()._sampler._requests[: 3 * REQUEST_WORDS : REQUEST_WORDS].tolist()
    assert actual == expected and targets == (expected if suffice else [-1] * 3)


def test_results_keep_until_they_are_read():
    """More batches are under way than there is room for, and one wants more alternatives than a result holds."""

    def scenario(rig):
        logits, sampled, reads = rig.normal(1, 50), rig.tensor([0, 0]), []
        for count in (0, 1, 2, 1, 40, -1):
            rig.backend.write(logits, rig.random.normal(size=(1, 50)).astype(np.float32))
            reads.append(rig.backend.sample(logits, [SampleRequest(top_count=count)], sampled[1:]))
        tokens = rig.tensor([7, -2])
        rig.backend.feed(tokens, sampled)
        return rig.run(tokens)[0].tolist(), [(each.token, each.top_tokens) for read in reads for each in read()]

    actual, expected = both("triton", scenario)
    assert actual == expected


def test_uploads_survive_a_device_that_runs_late(monkeypatch):
    """Each copy is made only when the host waits for it, by which time its source has been overwritten."""
    device, queue, done = triton_backend()._device, [], []

    def mark():
        count = len(queue)
        return lambda: done.extend(torch.Tensor.__setitem__(to, ..., source) for to, source in queue[len(done) : count])

    monkeypatch.setattr(launch, "_HALF_BYTES", 256)
    monkeypatch.setattr(device, "mark", mark)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, source, non_blocking: queue.append((to, source)))
    sender, sizes = launch.Uploads(device), (100, 1, 300, 256, 64, 64, 64, 65, 900)
    targets, source = [device.allocate(size) for size in sizes], np.zeros(900, np.uint8)
    for value, target in enumerate(targets, 1):
        source[:] = value
        sender.send(target, source[: len(target)])
    mark()()
    assert [target.unique().tolist() for target in targets] == [[value] for value in range(1, 10)]


def test_a_padded_graph_follows_the_routes_of_each_step():
    def scenario(rig):
        rows, routes, results = rig.tensor([0]), linear.listing(rig, [-1] * 8, 2), []
        x, thin, out = rig.normal(8, 40), rig.normal(8, 1, 8), rig.normal(8, 1, 40)
        calls = rig.backend.record()
        calls.linear(rows, thin, x, linear.weight(rig, "fp32", 8, 40, count=2), routes=routes, norm=rig.norm(40))
        calls.linear(rows, out, thin, linear.weight(rig, "fp32", 40, 8, count=2), routes=routes, update="add")
        for slots in ([1, 0, -1, 1, 0], [-1, 1], [-1]):
            listed = linear.listing(rig, slots + [-1] * (8 - len(slots)), 2)
            rows[:], routes.order[:], routes.starts[:] = len(slots), listed.order, listed.starts
            rig.backend.expect(StepSize(8, 8, 1))
            calls.run(0, 2)
            results.append(rig.backend.read(out))
        return np.stack([read() for read in results])

    assert relative_error(*both("triton", scenario)) < 1e-5


def test_an_exchange_gets_the_size_of_the_graph_that_stands_in():
    backend, counts = CudaBackend(triton_backend()._device, {}, graph_rows=(1, 4), draft_graph_rows=(6,)), []
    calls = backend.record()
    calls.exchange(None, counts.append)
    for size in (StepSize(3, 3, 1), StepSize(3, 2, 2), StepSize(7, 2, 6), StepSize(5, 5, 1), StepSize(3)):
        backend.expect(size)
        calls.run(0, 1)
    assert counts == [4, 6, 7, 5, 3]
