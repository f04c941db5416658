import gc
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest

# The tests' tensors are tiny, and torch's threads would spin against the engine's.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Triton's kernels run under its interpreter, and a machine's GPUs stay out of plans. `make test-gpu` sets this to 0.
if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # transformers would spend seconds on importing FLA, which cannot run here. The interpreter has its own stand-in.
    sys.modules.setdefault("fla", module_from_spec(ModuleSpec("fla", None)))

# Importing the libraries makes a million objects that never die. Walking them took a fifth of the collection's time.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def thread_ranks(monkeypatch):
    """An engine's ranks start as threads of this process."""
    from tests.support.thread_ranks import ThreadRanks  # which imports torch

    monkeypatch.setattr("tonnage.engine.loop.core.start_ranks", ThreadRanks)
