from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.kernel_rig import Rig, as_bytes, both, matrix_of, relative_error
from tonnage.core.sizes import round_up
from tonnage.kernels.interface import Routes
from tonnage.kernels.weight_tiles import CodesByColumn, WeightTile
from tonnage.spec.sublayers.mlps import ClampedSwiglu, Routing
from tonnage.spec.weights.formats import GGML_BLOCKS, Affine, Ggml, Mxfp4, Nvfp4

FORMATS = {
    "bf16": None,
    "fp16": None,
    "fp32": None,
    "int4": Affine("int4", 64, "gptq"),
    "int4_a8": Affine("int4", 64, None, zero_points=True, int8_activations=True),
    "int4_a8 with act-order": Affine("int4", 32, "gptq", permuted=True, int8_activations=True),
    "int4 with zeros and act-order": Affine("int4", 32, "gptq", zero_points=True, permuted=True),
    "int8 by row": Affine("int8", None, "unpacked"),
    "int8 with zeros and act-order": Affine("int8", 128, "gptq", zero_points=True, permuted=True),
    "fp8": Affine("fp8", 128, "unpacked"),
    "mxfp4": Mxfp4("fp4_packed"),
    "nvfp4": Nvfp4("fp4_packed"),
    **{number: Ggml(number) for number in GGML_BLOCKS},
    **{f"{number}_a8": Ggml(number, int8_activations=True) for number in ("q4_1", "q4_k")},
}


def width(form, inputs):
    """ggml's rows are whole blocks. They get one more, so that there are always several."""
    return round_up(inputs, FORMATS[form].group) + FORMATS[form].group if isinstance(FORMATS[form], Ggml) else inputs


def weight(rig, form, outputs, inputs, **fields):
    return rig.matrix(matrix_of(outputs, inputs, FORMATS[form], **fields), "bf16" if FORMATS[form] else form)


def tolerance(build, form):
    """Rows are rounded to 16 or 8 bits for integer codes, and to bf16 where the processor multiplies that."""
    if build == "triton":  # rows and unpacked weights are rounded to the model's type
        return {"fp32": 1e-5, "fp16": 1e-3}.get(form, 1e-2)
    if form == "bf16" and Rig(build).rounds_to_bf16:
        return 1e-2
    if "_a8" in form:
        return 2e-2
    return 1e-5 if form in ("bf16", "fp16", "fp32", "fp8") else 1e-4


@pytest.mark.parametrize("form", FORMATS)
def test_products_of_every_height_match_the_reference(build, form):
    inputs = width(form, 200)

    def scenario(rig):
        matrix, results = weight(rig, form, 77, inputs, bias=True), []
        for count in (*range(1, 14), 16, 17, 25, 32, 210):
            results.append(rig.normal(count + 1, 77))
            rig.calls.linear(rig.tensor([count]), results[-1], rig.normal(count + 1, inputs), matrix, update="add")
        return rig.run(*results)

    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < tolerance(build, form)
        assert (actual[-1] == expected[-1]).all(), "the row past the count was touched"


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["bf16", "int4_a8", "int8 with zeros and act-order", "fp8", "mxfp4", "nvfp4", "q5_0", "q4_k"]
)
def test_wide_rows_are_summed_in_runs(build, form):
    inputs = width(form, 4200)

    def scenario(rig):
        out = rig.normal(100, 300)
        rig.calls.linear(rig.tensor([100]), out, rig.normal(100, inputs), weight(rig, form, 300, inputs))
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < tolerance(build, form)


@pytest.mark.parametrize("form", ["fp32", "int8 with zeros and act-order"])
@pytest.mark.parametrize(
    "fused",
    [
        {"activation": "silu"},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "sigmoid", "update": "multiply"},
        {"cap": 0.7},
    ],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
def test_norm_selection_gate_and_activation_are_fused(build, form, fused, gated):
    def scenario(rig):
        out, matrix = rig.normal(5, 43), weight(rig, form, 86 if gated else 43, 72, bias=True, gated=gated)
        select = rig.tensor([8, 0, 3, 3, 1])
        rig.calls.linear(rig.tensor([5]), out, rig.normal(9, 72), matrix, select=select, norm=rig.norm(72), **fused)
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 5 * tolerance(build, form)


@pytest.mark.parametrize("form", ["bf16", "int4", "int4_a8", "int8 by row", "q4_1_a8", "q6_k"])
def test_a_row_does_not_depend_on_its_neighbours(build, form):
    rig, inputs = Rig(build), width(form, 2400)
    matrix, x, together, alone = weight(rig, form, 64, inputs), rig.normal(130, inputs), *rig.normal(2, 130, 64)
    rig.calls.linear(rig.tensor([130]), together, x, matrix)
    rig.calls.linear(rig.tensor([1]), alone[77:], x[77:], matrix)
    together, alone = rig.run(together, alone)
    assert (together[77] == alone[77]).all()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp32", "int4 with zeros and act-order", "fp8"])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    "routing",
    [
        Routing(2),
        Routing(3, normalize=False, scale=16, groups=4, top_groups=2),
        Routing(4, "sigmoid", scale=2.5, groups=4, top_groups=2, group_best=2),
    ],
    ids=["plain", "grouped", "sigmoid"],
)
def test_experts_run_as_grouped_products(build, form, count, routing):
    def scenario(rig):
        rows, top_k = rig.tensor([count]), routing.top_k
        routes = Routes(rig.normal(41, top_k), rig.tensor([0] * 41 * top_k), rig.tensor([0] * 21))
        bias = rig.tensor(rig.random.uniform(-0.8, -0.6, 20)) if routing.score == "sigmoid" else None
        inner, parts, out = rig.normal(41, top_k, 40), rig.normal(41, top_k, 72), rig.normal(41, 72)
        rig.calls.moe_route(rows, routes, rig.normal(41, 20), bias, routing)
        gate_up = weight(rig, form, 80, 72, gated=True, count=20)
        rig.calls.linear(rows, inner, out, gate_up, routes=routes, norm=rig.norm(72), activation="silu")
        rig.calls.linear(rows, parts, inner, weight(rig, form, 72, 40, count=20, bias=True), routes=routes)
        rig.calls.moe_combine(rows, out, parts, routes, "add")
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 2 * tolerance(build, form)


def test_experts_take_a_clamped_swiglu_biases_and_scales_of_their_own(build):
    def scenario(rig):
        rows, routes = rig.tensor([5]), Routes(rig.normal(5, 2), rig.tensor([0] * 10), rig.tensor([0] * 4))
        inner, out = rig.normal(5, 2, 43), rig.normal(5, 43)
        rig.calls.moe_route(rows, routes, rig.normal(5, 3), None, Routing(2), rig.normal(3))
        gate_up = weight(rig, "fp32", 86, 40, gated=True, count=3, bias=True)
        rig.calls.linear(rows, inner, rig.normal(5, 40), gate_up, routes=routes, activation=ClampedSwiglu(1.7, 0.8))
        rig.calls.moe_combine(rows, out, inner, routes, "set")
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 1e-5


@pytest.mark.parametrize("form", ["mxfp4", "nvfp4", *GGML_BLOCKS])
def test_experts_each_have_their_own_scales(build, form):
    inputs = width(form, 80)

    def scenario(rig):
        out, matrix = rig.normal(5, 1, 21), weight(rig, form, 42, inputs, gated=True, bias=True, count=3)
        routes = listing(rig, [2, 0, 1, 2, 2], 3)
        rig.calls.linear(rig.tensor([5]), out, rig.normal(5, inputs), matrix, routes=routes, activation="silu")
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 2 * tolerance(build, form)


def test_a_block_of_the_largest_fp4_products_does_not_overflow(build):
    rig = Rig(build)
    matrix, out = rig.blank_matrix(matrix_of(2, 32, FORMATS["mxfp4"])), rig.normal(1, 2)
    rig.backend.pack_tile(matrix, WeightTile("codes", 0, 0, np.array([[0x77777777] * 4, [0xFFFFFFFF] * 4], np.uint32)))
    rig.backend.pack_tile(matrix, WeightTile("scales", 0, 0, np.full((2, 1), 127, np.uint8)))
    rig.calls.linear(rig.tensor([1]), out, rig.tensor(np.ones((1, 32))), matrix)
    np.testing.assert_allclose(rig.run(out)[0], [[192, -192]], 1e-6)


def listing(rig, slots, experts):
    """Routes as the host writes them. A row with a negative slot is not listed, and the order ends in rubbish."""
    order = sorted((row for row, slot in enumerate(slots) if slot >= 0), key=slots.__getitem__)
    starts = [sum(0 <= slot < expert for slot in slots) for expert in range(experts + 1)]
    return Routes(None, rig.tensor(order + [1 << 30] * (len(slots) - len(order))), rig.tensor(starts))


@pytest.mark.parametrize(("form", "inputs", "rank"), [("fp32", 72, 8), ("bf16", 1100, 192)])
@pytest.mark.parametrize(
    ("experts", "slots"),
    [(1, [0, -1, 0]), (1, [-1, -1]), (3, [-1]), (3, [2]), (4, [3, -1, 1, 1, -1, 1] * 12)],
    ids=["one expert", "one unused expert", "no row", "one row", "many rows"],
)
def test_an_adapter_changes_only_the_listed_rows(build, form, inputs, rank, experts, slots):
    count = len(slots)

    def scenario(rig):
        rows, routes = rig.tensor([count]), listing(rig, [*slots, -1], experts)
        x, thin, out = (
            rig.normal(count + 1, inputs + 9),
            rig.normal(count + 1, 1, rank + 5),
            rig.normal(count + 1, 1, 150),
        )
        down, up = (weight(rig, form, *shape, count=experts) for shape in ((rank, inputs), (70, rank)))
        rig.calls.linear(rows, thin[..., 5:], x[:, 3:-6], down, routes=routes, norm=rig.norm(inputs))
        rig.calls.linear(rows, out[..., 3:73], thin[..., 5:], up, routes=routes, update="add")
        rig.calls.linear(rows, out[..., 75:145], thin[:, 0, 5:], up, routes=routes, activation="silu", update="add")
        before = [rig.backend.read(each) for each in (thin, out)]
        return rig.run(thin, out), [read() for read in before]

    (actual, before), (expected, _) = both(build, scenario)
    for result, wanted, old in zip(actual, expected, before, strict=True):
        assert relative_error(result, wanted) < 2 * tolerance(build, form)
        assert (result != old).any(axis=(1, 2)).tolist() == [slot >= 0 for slot in [*slots, -1]]
        assert ((result == old) | (wanted != old)).all(), "a column beside the slice was touched"


def test_a_product_reads_the_rows_that_other_routes_left_alone(build):
    def scenario(rig):
        rows, (x, inner, out) = rig.tensor([3]), rig.normal(3, 3, 1, 24)
        matrix = weight(rig, "fp32", 24, 24, count=2)
        rig.calls.linear(rows, inner, x, matrix, routes=listing(rig, [1, -1, -1], 2))
        rig.calls.linear(rows, out, inner, matrix, routes=listing(rig, [0, 1, 0], 2))
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 1e-5


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_member_is_overwritten_in_place(build, dtype):
    rig = Rig(build)
    grouped, values = weight(rig, dtype, 9, 33, count=3), rig.random.integers(-9, 9, (9, 33)).astype(np.float32)
    values[4:] = 0
    before, after = rig.normal(2, 33, 3, 9)
    rig.calls.linear(rig.tensor([33]), before, rig.tensor(np.eye(33)), grouped)
    (expected,) = rig.run(before)
    expected[:, 1] = values.T
    rig.backend.pack(
        replace(grouped, spec=grouped.spec.expert(1), data=grouped.data[1:2]), 0, as_bytes(values, "fp32"), "fp32"
    )
    rig.calls.linear(rig.tensor([33]), after, rig.tensor(np.eye(33)), grouped)
    np.testing.assert_array_equal(rig.run(after)[0], expected)


def test_a_stack_without_routes_multiplies_each_head_by_its_own_member(build):
    def scenario(rig):
        out = rig.normal(9, 5, 50)
        matrix = weight(rig, "fp16", 40, 24, count=5)
        rig.calls.linear(rig.tensor([8]), out[..., :40], rig.normal(9, 5, 32)[..., :24], matrix)
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < tolerance(build, "fp16")


@pytest.mark.parametrize("form", FORMATS)
def test_embedding_rows_are_read_back_exactly(build, form):
    def scenario(rig):
        out = rig.normal(4, width(form, 200))
        rig.calls.embed(rig.tensor([4]), out, rig.tensor([0, 69, 33, 33]), weight(rig, form, 70, out.shape[1]))
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < (2e-7 if form == "nvfp4" else 1e-7)  # it has two scales


@pytest.mark.parametrize("form", ["bf16", "int8 with zeros and act-order"])
@pytest.mark.parametrize("update", ["add", "multiply"])
def test_an_embedding_updates_its_rows(build, form, update):
    def scenario(rig):
        out = rig.normal(4, 200)
        rig.calls.embed(rig.tensor([3]), out, rig.tensor([69, 70, 0, 1]), weight(rig, form, 70, 200), update)
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 1e-6


@pytest.mark.parametrize(("form", "skipped", "rows"), [("int4", 0, 256), ("int4_a8", 5, 281), ("int4", 6, 1)])
def test_codes_by_column_are_turned_as_they_are_packed(build, form, skipped, rows):
    def scenario(rig):
        matrix, out = weight(rig, form, 300, 320), rig.normal(300, 320)
        octets = rig.random.integers(0, 1 << 32, (8 * 35, 40), np.uint32)[:, 2 : 2 + -(-(skipped + rows) // 8)]
        rig.backend.pack_tile(
            matrix, WeightTile("codes", 16, 3, CodesByColumn(octets, (3, 4, 1, 5, 7, 6, 0, 2), skipped, rows))
        )
        rig.calls.embed(rig.tensor([300]), out, rig.tensor(range(300)), matrix)
        return rig.run(out)[0]

    assert relative_error(*both(build, scenario)) < 1e-7


@pytest.mark.parametrize(("source", "target"), [("fp32", "bf16"), ("fp32", "fp16"), ("bf16", "fp16"), ("fp16", "fp32")])
def test_weights_are_converted_as_torch_rounds_them(build, source, target):
    def scenario(rig):
        matrix, out = rig.blank_matrix(matrix_of(8, 33), target), rig.normal(8, 33)
        values = rig.random.normal(size=(8, 33)) * 10.0 ** np.arange(-7, 1)[:, None]
        rig.backend.pack(matrix, 0, as_bytes(values, source), source)
        rig.calls.embed(rig.tensor([8]), out, rig.tensor(range(8)), matrix)
        return rig.run(out)[0]

    np.testing.assert_array_equal(*both(build, scenario))


@pytest.mark.parametrize(
    ("quantized", "most"), [(Affine("int8", 64, None), 0.0065), (Affine("int4", 64, None, True), 0.088)]
)
def test_quantizing_loses_little_and_keeps_zeros(build, quantized, most):
    values = np.random.default_rng(1).normal(0, 0.03, (45, 200)).astype(np.float32)
    values[7] = 0

    def scenario(rig):
        matrix, out = rig.blank_matrix(matrix_of(45, 200, quantized)), rig.normal(45, 200)
        rig.backend.pack(matrix, 0, as_bytes(values, "fp32"), "fp32")
        rig.calls.embed(rig.tensor([45]), out, rig.tensor(range(45)), matrix)
        return rig.run(out)[0]

    actual, expected = both(build, scenario)
    assert not actual[7].any() and np.std(actual - values) < most * np.std(values)
    assert np.mean(np.isclose(actual, expected, atol=1e-4)) > 0.98


@pytest.mark.parametrize("keep", [0, 3.5])
def test_norm_add_normalizes_each_head(build, keep):
    def scenario(rig):
        out, heads = rig.normal(4, 50), rig.normal(4, 3, 21)
        rig.calls.norm_add(rig.tensor([3]), out, rig.normal(4, 50), scale=0.5, keep=keep)
        rig.calls.norm_add(rig.tensor([3]), heads, heads, norm=rig.norm(21), keep=keep)
        return rig.run(out, heads)

    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("keep", [0, 3.5])
def test_a_norm_with_a_bias_centers_rows_that_lie_far_from_zero(build, keep):
    def scenario(rig):
        out, heads, x = rig.normal(4, 50), rig.normal(4, 3, 21), rig.tensor(rig.random.normal(100, 1, (4, 50)))
        rig.calls.norm_add(rig.tensor([3]), out, x, norm=rig.norm(50, centered=True), scale=0.5, keep=keep)
        rig.calls.norm_add(rig.tensor([3]), heads, heads, norm=rig.norm(21, centered=True), keep=keep)
        return rig.run(out, heads)

    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < 2e-5


def test_a_product_refuses_a_norm_with_a_bias(build):
    for rig in (Rig(build), Rig("reference")):
        matrix, norm = weight(rig, "fp32", 8, 8), rig.norm(8, centered=True)
        with pytest.raises(ValueError, match="only an RMS norm"):
            rig.calls.linear(rig.tensor([1]), rig.normal(1, 8), rig.normal(1, 8), matrix, norm=norm)
            rig.run()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_gate_may_write_over_its_first_half(build, activation):
    def scenario(rig):
        rows, x, apart, out = rig.tensor([3]), rig.normal(4, 86), rig.normal(4, 43), rig.normal(4, 20)
        rig.calls.act_and_mul(rows, apart, x, activation)
        rig.calls.act_and_mul(rows, x[:, :43], x, activation)
        rig.calls.linear(rows, out, x[:, :43], weight(rig, "fp32", 20, 43))
        return rig.run(apart, x, out)

    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_gelu_is_exact_to_a_millionth(build):
    rig, x = Rig(build), np.array([*np.linspace(-9, 9, 1801), -1e30, -1e4, 1e4, 1e30], np.float32)
    out = rig.normal(1, len(x))
    rig.calls.act_and_mul(rig.tensor([1]), out, rig.tensor([[*x, *np.ones_like(x)]]), "gelu")
    np.testing.assert_allclose(rig.run(out)[0][0], torch.nn.functional.gelu(torch.tensor(x).double()), 0, 1e-6)


def test_rows_are_read_as_they_were_when_the_read_started(build):
    for rig in (Rig(build), Rig("reference")):
        x = rig.tensor(np.arange(12.0).reshape(3, 4))
        read = rig.backend.read(x[1:, :3])
        rig.calls.norm_add(rig.tensor([3]), x, x, scale=2)
        assert rig.run(x)[0][1, 0] == 8 and read().tolist() == [[4, 5, 6], [8, 9, 10]]


def test_buffers_of_the_wrong_shape_or_type_are_refused():
    rig = Rig("portable")
    matrix, rows = weight(rig, "bf16", 32, 64), rig.tensor([1])
    with pytest.raises(ValueError, match="wrong shape"):
        rig.calls.linear(rows, rig.normal(2, 32), rig.normal(2, 63), matrix)
    with pytest.raises(TypeError):
        rig.calls.linear(rows, rig.normal(2, 32), torch.zeros(2, 64).double().numpy(), matrix)
    with pytest.raises(ValueError, match="outside"):
        rig.backend.pack(matrix, 31, as_bytes(np.zeros((2, 64)), "bf16"), "bf16")
