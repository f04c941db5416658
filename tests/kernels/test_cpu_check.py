"""The check of a CPU build at each start."""

import pytest

from tests.support.kernel_rig import ALL_BUILDS
from tonnage.core.errors import TonnageError
from tonnage.kernels.cpu import check
from tonnage.kernels.cpu.backend import CpuBackend, CpuProgram


@pytest.mark.parametrize("build", ALL_BUILDS)
def test_every_build_passes(build):
    assert check.wrong_kernels(build) == []


@pytest.fixture
def break_build(monkeypatch):
    """With two builds to choose from, makes one kind of call do nothing in some of them."""
    monkeypatch.setattr(check, "runnable_builds", lambda: ["emulated", "portable"])
    monkeypatch.setattr(check, "choose_build", lambda: "emulated")
    monkeypatch.setattr(check, "wrong_kernels", check.wrong_kernels.__wrapped__)
    record = CpuBackend.record

    def break_build(call, *builds):
        def faulty(backend):
            program = record(backend)
            if any(build in backend.name for build in builds):
                setattr(program, call, lambda *_, **__: None)
            return program

        assert hasattr(CpuProgram, call)
        monkeypatch.setattr(CpuBackend, "record", faulty)

    return break_build


@pytest.mark.parametrize(
    ("call", "named"),
    [("linear", "bf16 GEMM"), ("attend", "attention in bf16"), ("act_and_mul", "silu"), ("gated_delta_rule", "delta")],
)
def test_a_wrong_build_gives_way_to_the_next(break_build, caplog, call, named):
    break_build(call, "emulated")
    assert check.checked_build() == "portable"
    assert f"The emulated build of the CPU kernels is not used, as it gives wrong results here ({named}" in caplog.text


def test_with_no_right_build_nothing_starts(break_build):
    break_build("linear", "emulated", "portable")
    with pytest.raises(TonnageError, match="no build of the CPU kernels gives right results"):
        check.checked_build()
