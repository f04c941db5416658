"""`make bench-gpu` at tiny sizes, under Triton's interpreter. Run as a module, every part has its own process.

TRITON_INTERPRET=1 python -m tests.support.rehearsal
"""

import sys
from dataclasses import replace

import pytest

from benchmarks.gpu import TARGETS, Run, run_all
from tests.support.self_testing import in_mended_children, tiny
from tonnage.cli.selftest.report import Report
from tonnage.cli.selftest.samples import HYBRID


def smallest():
    """Only the bf16 model's kernels are checked and timed."""
    dense = [tiny(sample, rows=2, context=32, enforce_eager=True) for sample in Run.dense]
    sizes = {"rates": (1024, 32), "flush_bytes": 64, "gemm_rows": [1], "contexts": [2], "long_prompt": 2}
    offloaded = tiny(Run.offloaded, rows=2, context=32, enforce_eager=True)
    return Run(dense[:1], dense, [], offloaded, layers=1, batches=[(1, 1)], steps=1, repeats=1, **sizes)


def rehearse(run, lines=None):
    report = Report(sys.stdout, lines)
    run_all(report, run)
    return report


if __name__ == "__main__":
    in_mended_children(pytest.MonkeyPatch())
    small, hybrid = smallest(), tiny(HYBRID.with_config(full_attention_interval=2, num_hidden_layers=2), 2, 32)
    whole = replace(small, checked=[*small.dense, hybrid], others=[hybrid], layers=2)
    sys.exit(any(problem["part"] != TARGETS for problem in rehearse(whole).problems))
