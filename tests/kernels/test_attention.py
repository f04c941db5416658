import numpy as np
import pytest

from tests.support.kernel_rig import Rig, both, relative_error
from tonnage.kernels.interface import PagedState
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.rope import Rope

GROUPED, LATENT = HeadShape(2, 40), HeadShape(1, 56, latent=40)
ROPE = Rope(tuple(0.7**i for i in range(8)), amplitude=1.1)
MROPE = Rope(ROPE.frequencies, axes=(0, 1, 2, 0, 1, 2, 0, 0))


class Sequences:
    """Sequences that grow step by step, in scattered pages."""

    def __init__(self, rig, shape, dtype, count, query_heads=6, rope=ROPE):
        self.rig, self.shape, self.dtype, self.query_heads, self.rope = rig, shape, dtype, query_heads, rope
        self.lengths, self.slots, self.pages = [0] * count, rig.random.permutation(count * 24).tolist(), None

    def step(self, counts, *, tiers=1, sinks=False, shares=False, ranges_of=0, distances=0, **attention):
        """With several tiers, each holds some of the pages, and the results are merged.

        If it `shares`, the results are those of a second layer, which has only queries.
        With `ranges_of`, every other run of that many positions sees itself whole.
        """
        rig, shape, total = self.rig, self.shape, sum(counts)
        spans = [(sum(counts[:i]), count, self.lengths[i]) for i, count in enumerate(counts)]
        positions = [start + i for _, count, start in spans for i in range(count)]
        lengths = [start + count for _, count, start in spans for _ in range(count)]
        if ranges_of:
            lasts = [at + (ranges_of - 1 - at % ranges_of) * (at // ranges_of % 2) for at in positions]
            attention["last_visible"] = rig.tensor(np.minimum(lasts, np.array(lengths) - 1))
        if distances:
            attention["distance_bias"] = rig.normal(self.query_heads, distances)
        if self.rope.axes:
            positions = rig.random.integers(500, size=(3, total))
        self.lengths = [start + count for _, count, start in spans]
        ranges = [(24 * i, 0, -(-length // PAGE_TOKENS)) for i, length in enumerate(self.lengths)]
        cache = rig.cache(shape, self.dtype, spans, ranges, self.slots, self.pages)
        self.pages = cache.pages

        queries, cos_sin = rig.normal(total, self.query_heads * shape.size), rig.normal(total, 16)
        keys, values = rig.normal(2, total, shape.heads * shape.size)
        out = rig.normal(total, self.query_heads * (shape.latent or shape.size))
        lse = rig.normal(total, self.query_heads)
        if self.rope.frequencies:
            rig.calls.rope_cos_sin(rig.tensor([total]), cos_sin, rig.tensor(positions), rig.tensor(lengths), self.rope)
        else:
            cos_sin = None
        rig.calls.rope_and_cache(queries, keys, None if shape.latent else values, cos_sin, self.rope, cache)
        if shares:
            queries = rig.normal(*queries.shape)
            rig.calls.rope_and_cache(queries, None, None, cos_sin, self.rope, cache)
        for tier in range(tiers):
            attention["sinks"] = rig.tensor(rig.random.normal(2, 2, self.query_heads)) if sinks and not tier else None
            slots = [slot if slot % tiers == tier else -1 for slot in self.slots]
            part = rig.cache(shape, self.dtype, spans, ranges, slots, self.pages)
            rig.calls.attend(out, lse, queries, part, **{"scale": 0.25, "window": None, **attention}, merge=tier > 0)
        return rig.run(out, lse)


def prefill_then_decode(
    shape, dtype, rope=ROPE, steps=([330, 1, 31], [70, 33, 1], [1, 1, 1], [1]), query_heads=6, **attention
):
    def scenario(rig):
        sequences = Sequences(rig, shape, dtype, 3, query_heads, rope)
        return [result for counts in steps for result in sequences.step(counts, **attention)]

    return scenario


def assert_close(build, dtype, scenario):
    # A key that lies on the edge between two stored values may round either way.
    most = {"fp32": 1e-4, "fp16": 1e-3, "bf16": 2e-2 if Rig(build).rounds_to_bf16 else 4e-3}.get(dtype, 3e-2)
    if (build, dtype) == ("triton", "fp16"):  # queries are rounded too
        most = 3e-3
    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < most


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32", "fp8_e4m3", "fp8_e5m2", "int8"])
@pytest.mark.parametrize("shape", [GROUPED, LATENT], ids=["grouped", "latent"])
def test_prefill_and_split_decode_match_the_reference(build, shape, dtype):
    assert_close(build, dtype, prefill_then_decode(shape, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        {"window": 1},
        {"window": 45},
        {"window": 150},
        {"cap": 1.5},
        {"tiers": 3},
        {"tiers": 2, "window": 20},
        {"rope": Rope(ROPE.frequencies, interleaved=True)},
        {"rope": Rope(ROPE.frequencies, long_frequencies=tuple(f / 3 for f in ROPE.frequencies), short_tokens=32)},
        {"rope": MROPE},
        {"ranges_of": 75},
        {"ranges_of": 50, "window": 20, "tiers": 2},
    ],
    ids=[
        *("window 1", "window", "wide", "soft cap", "merged tiers", "merged window", "interleaved", "long rope"),
        *("m-rope", "bidirectional", "bidirectional in a window"),
    ],
)
def test_variants_match_the_reference(build, variant):
    assert_close(build, "fp32", prefill_then_decode(GROUPED, "fp32", **variant))


@pytest.mark.parametrize("variant", [{"sinks": True, "tiers": 2}, {"shares": True}], ids=["sinks", "shared cache"])
def test_sinks_count_once_and_a_second_reader_writes_nothing(build, variant, steps=([130, 1], [1])):
    assert_close(build, "fp32", prefill_then_decode(GROUPED, "fp32", steps=steps, **variant))


@pytest.mark.parametrize(("size", "dtype"), [(32, "fp32"), (64, "bf16"), (32, "fp16")])
def test_an_encoder_sees_its_whole_span_unrotated(build, size, dtype, steps=([300, 1, 5, 32, 33, 2], [40, 1], [9])):
    def scenario(rig):
        sequences = Sequences(rig, HeadShape(2, size), dtype, len(steps[0]), query_heads=2, rope=Rope(()))
        return [result for counts in steps for result in sequences.step(counts, causal=False)]

    assert_close(build, dtype, scenario)


@pytest.mark.parametrize(
    "variant",
    [{"window": 1}, {"window": 66}, {"distances": 81}, {"distances": 3, "window": 20, "cap": 1.5}],
    ids=["window 1", "window", "bias", "bias after a cap"],
)
def test_an_encoders_window_has_two_sides_and_its_bias_goes_by_distance(build, variant, counts=(300, 1, 34)):
    assert_close(build, "fp32", prefill_then_decode(GROUPED, "fp32", steps=[counts], causal=False, **variant))


def test_more_heads_on_one_key_than_a_band_holds(build):
    assert_close(build, "fp32", lambda rig: Sequences(rig, LATENT, "fp32", 1, query_heads=128).step([35]))


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_is_textbook_attention(causal):
    rig = Rig("reference")
    q, k, v = rig.random.normal(size=(3, 50, 8)).astype(np.float32)
    cache = rig.cache(HeadShape(1, 8), "fp32", [(0, 50, 0)], [(0, 0, 2)], [1, 0])
    out, lse, queries = rig.normal(50, 8), rig.normal(50, 1), rig.tensor(q)
    rig.calls.rope_and_cache(queries, rig.tensor(k), rig.tensor(v), None, Rope(()), cache)
    rig.calls.attend(out, lse, queries, cache, scale=0.3, window=None, causal=causal)
    out, lse = rig.run(out, lse)
    weights = np.tril(np.exp(q @ k.T * 0.3), 0 if causal else 50)
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(lse[:, 0], np.log(weights.sum(1)), atol=1e-5)


def test_a_reused_page_does_not_leak_infinities(build):
    rig = Rig(build)
    sequences = Sequences(rig, GROUPED, "fp16", 1)
    sequences.step([1])
    sequences.pages[:], sequences.lengths = 0xFF, [0]
    assert all(np.isfinite(result).all() for result in sequences.step([3]))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8_e5m2", "int8"])
def test_the_cache_keeps_a_nan(build, dtype):
    rig = Rig(build)
    cache = rig.cache(GROUPED, dtype, [(0, 2, 0)], [(0, 0, 1)], [0], None)
    keys, out, queries = np.ones((2, 80)), rig.normal(2, 80), rig.normal(2, 80)
    keys[0, 3] = np.nan
    rig.calls.rope_and_cache(queries, rig.tensor(keys), rig.normal(2, 80), None, Rope(()), cache)
    rig.calls.attend(out, rig.normal(2, 2), queries, cache, scale=0.25, window=None)
    assert np.isnan(rig.run(out)[0][1, :40]).all()


def test_linear_attention_carries_its_state_between_steps(build):
    def scenario(rig):
        head_bytes, results = 4 * 40 * 64, []
        pages = rig.backend.allocate(6 * 2 * head_bytes).reshape(6, -1)
        pages[:] = 0xFF  # the NaNs that an earlier request left
        for spans in ([(0, 9, 0), (9, 1, 0)], [(0, 1, 9), (1, 4, 1)]):
            state = PagedState(pages, 1, head_bytes, rig.tensor([2]), rig.tensor(spans), rig.tensor([[5, 0], [2, 3]]))
            results.append(rig.normal(10, 3 * 40))
            rig.calls.linear_attention(results[-1], rig.normal(10, 9 * 40), state, (0.5, 0.9, 0.999))
        return rig.run(*results)

    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < 1e-5
