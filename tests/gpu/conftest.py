"""`make test-gpu` runs these on a GPU. `make test` runs their logic under the interpreter, at the smallest sizes."""

import warnings

import pytest

from benchmarks.gpu import first_gpu
from tests.support.triton_rig import ON_GPU, mend_interpreter
from tonnage.planner.hardware import detect


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Plans are for one GPU, and leave most of it alone. The self-test has tests of its own."""
    monkeypatch.setenv("TONNAGE_SELFTEST", "0")
    mend_interpreter()
    if ON_GPU:
        gpu = first_gpu()
        monkeypatch.setattr(detect, "visible_cards", lambda: [(gpu.name, 6 << 30, 6 << 30, gpu.capability, None)])
    else:
        warnings.simplefilter("ignore", RuntimeWarning)
