"""The kernels of a gated delta net, on strided views and scattered pages, against the reference."""

import numpy as np
import pytest

from tests.support.kernel_rig import both, relative_error
from tonnage.core.sizes import round_up
from tonnage.kernels.interface import DeltaInputs, PagedState

# The rows of two sequences in each step: several chunks with a ragged end, single rows, and fewer than the taps.
STEPS = ([41, 1], [1, 2], [2, 24])
# The mean of a, and the spread of all inputs.
REGIMES = {"usual": (-2, 1), "never forgets": (-30, 1), "forgets at once": (100, 1), "tiny keys": (-2, 1e-4)}


def states(rig, blocks, block_bytes, steps):
    """Each step's state and row count. A page holds two blocks, and the state starts at the second."""
    sequence_pages, block_bytes = blocks // 2 + 1, round_up(block_bytes, 128)
    pages = rig.backend.allocate(2 * sequence_pages * 2 * block_bytes).reshape(2 * sequence_pages, -1)
    pages[:] = 0xFF  # the NaNs that an earlier request left
    slots, lengths = rig.tensor(rig.random.permutation(2 * sequence_pages).reshape(2, -1)), np.zeros(2, int)
    for counts in steps:
        spans = rig.tensor([(0, counts[0], lengths[0]), (counts[0], counts[1], lengths[1])])
        yield PagedState(pages, 1, block_bytes, rig.tensor([2]), spans, slots), sum(counts)
        lengths += counts


def assert_same(build, scenario):
    for actual, expected in zip(*both(build, scenario), strict=True):
        assert relative_error(actual, expected) < 2e-5


@pytest.mark.parametrize(
    ("width", "taps", "activation", "has_bias"),
    [(275, 4, "silu", True), (21, 2, "gelu_tanh", False), (16, 6, "silu", False), (259, 3, None, True)],
)
def test_the_convolution_carries_its_inputs_between_steps(build, width, taps, activation, has_bias):
    def scenario(rig):
        weights, bias, results = rig.normal(taps, 2 * width), rig.normal(2 * width) if has_bias else None, []
        for state, rows in states(rig, 2, 4 * (taps - 1) * width, STEPS):
            results.append(rig.normal(rows + 1, 2, width + 3))  # the last row and columns must stay as they are
            rig.calls.causal_conv(results[-1][..., :width], weights, state, activation, bias)
        return rig.run(*results)

    assert_same(build, scenario)


@pytest.mark.parametrize(
    ("key_heads", "group", "key_dim", "value_dim", "regime"),
    [(2, 3, 43, 37, "usual"), (12, 2, 16, 32, "usual"), *((1, 1, 128, 64, regime) for regime in REGIMES)],
)
def test_the_delta_rule_carries_its_state_between_steps(
    build, key_heads, group, key_dim, value_dim, regime, steps=STEPS
):
    def scenario(rig):
        heads, (mean, spread), results = key_heads * group, REGIMES[regime], []
        a_log, dt_bias = rig.normal(2, heads)
        for state, rows in states(rig, heads, 4 * key_dim * round_up(value_dim, 32), steps):
            # Keys that point the same way, as a repeated token's do, make each row depend most on the others.
            qk = rig.tensor(rig.random.normal(2 * spread, spread, (rows, key_heads, 2 * key_dim)))
            v, b = rig.normal(rows, key_heads, group * value_dim), rig.normal(rows, key_heads, group + 1)[..., 1:]
            a = rig.tensor(rig.random.normal(mean, 1, (rows, key_heads, group)))
            inputs = DeltaInputs(qk[..., :key_dim], qk[..., key_dim:], v, b, a, a_log, dt_bias)
            results.append(rig.tensor(np.zeros((rows + 1, key_heads, group * value_dim + 3))))
            rig.calls.gated_delta_rule(results[-1][:rows, :, :-3], inputs, state)
        return rig.run(*results)

    assert_same(build, scenario)


@pytest.mark.parametrize(
    ("gate_width", "norm_size", "activation"), [(42, 21, "silu"), (42, None, "sigmoid"), (1, None, "sigmoid")]
)
def test_a_gate_scales_each_value_or_each_head(build, gate_width, norm_size, activation):
    def scenario(rig):
        out, gates = rig.normal(6, 3, 45), rig.normal(6, 3, 50)[..., -gate_width:]
        rig.calls.apply_gate(rig.tensor([5]), out[..., :42], gates, activation, norm=norm_size and rig.norm(norm_size))
        return rig.run(out)

    assert_same(build, scenario)
