"""Mamba-2's scan and the norm after it, on strided views and scattered pages, against the reference."""

import math

import numpy as np
import pytest

from tests.kernels.test_delta_net import STEPS, assert_same, states
from tests.kernels.test_linear import weight
from tonnage.core.sizes import round_up
from tonnage.kernels.interface import NormWeight, ScanInputs

# The mean and the spread of dt, and the limits of a step.
REGIMES = {
    "usual": (-2, 1, 0, math.inf),
    "clamped": (0, 1, 0.4, 1.1),
    "never forgets": (-12, 1, 0, math.inf),
    "sometimes forgets at once": (-3, 300, 0, math.inf),
}


@pytest.mark.parametrize(
    ("groups", "group_heads", "state_dim", "head_dim", "regime"),
    [(2, 3, 43, 37, "usual"), (12, 1, 16, 32, "usual"), *((1, 2, 128, 64, regime) for regime in REGIMES)],
)
def test_the_scan_carries_its_state_between_steps(build, groups, group_heads, state_dim, head_dim, regime, steps=STEPS):
    def scenario(rig):
        heads, width = groups * group_heads, group_heads * head_dim
        (mean, spread, *limits), results = REGIMES[regime], []
        a_log, dt_bias, d = rig.normal(3, heads)
        for state, rows in states(rig, heads, 4 * state_dim * round_up(head_dim, 32), steps):
            xz, bc = rig.normal(rows, groups, 2 * width), rig.normal(rows, groups, 2 * state_dim)
            dt = rig.tensor(rig.random.normal(mean, spread, (rows, groups, group_heads + 1)))[..., 1:]
            x, z, b, c = xz[..., :width], xz[..., width:], bc[..., :state_dim], bc[..., state_dim:]
            inputs = ScanInputs(x, z, b, c, dt, a_log, dt_bias, d, *limits)
            results.append(rig.tensor(np.zeros((rows + 1, groups, width + 3))))  # the last row and columns stay zero
            rig.calls.selective_scan(results[-1][:rows, :, :-3], inputs, state)
        return rig.run(*results)

    assert_same(build, scenario)


def test_each_head_is_normalized_with_weights_of_its_own(build):
    def scenario(rig):
        x = rig.normal(6, 3, 45)
        rig.calls.norm_add(rig.tensor([5]), x[..., :42], x[..., :42], norm=NormWeight(rig.normal(3, 42), 0.1))
        return rig.run(x)

    assert_same(build, scenario)


def test_a_squared_relu_ends_a_gemm_or_runs_alone(build):
    def scenario(rig):
        rows, x, out = rig.tensor([3]), rig.normal(4, 43), rig.normal(4, 20)
        rig.calls.linear(rows, out, x, weight(rig, "fp32", 20, 43), activation="relu2")
        rig.calls.act_and_mul(rows, x, x, "relu2")
        return rig.run(x, out)

    assert_same(build, scenario)
