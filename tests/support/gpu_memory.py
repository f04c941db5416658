"""Loads and runs a model of random weights in a fresh process, and measures its memory."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from benchmarks.gpu import first_gpu
from tests.support.triton_rig import ON_GPU, mend_interpreter
from tonnage.cli.selftest.engine_run import add_random_sequence, drain, random_engine
from tonnage.cli.selftest.samples import Sample
from tonnage.core.process import resident_bytes
from tonnage.core.sequences import Sampling
from tonnage.kernels.cuda import device


def measure_apart(config, prompts, **options):
    """The plan's JSON, and figures in bytes."""
    command = [sys.executable, "-m", __name__, json.dumps([config, prompts, options])]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def _measure(config, prompts, options):
    mend_interpreter()
    gpu, figures = first_gpu(), Counter()
    kind = type(device.open_device())
    allocate = kind.allocate

    def counted(self, size_bytes):
        figures["buffers"] += size_bytes
        return allocate(self, size_bytes)

    figures["host_before_load"] = resident_bytes().now
    with mock.patch.object(kind, "allocate", counted), random_engine(Sample("", config, options), gpu) as engine:
        figures["host_peak_in_load"] = resident_bytes().peak
        figures["buffers_at_start"] = figures["buffers"]
        if ON_GPU:
            figures["torch_at_start"] = torch.cuda.memory_allocated()
            figures["torch_peak_in_load"] = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        for index, tokens in enumerate(prompts):
            sampling = Sampling(0.8, 50, 0.9, repetition_penalty=1.1, logprobs=2, prompt_logprobs=None if index else 1)
            add_random_sequence(engine, tokens, 8 if ON_GPU else 2, sampling)
        drain(engine.core)
        figures["host_peak"] = resident_bytes().peak
        if ON_GPU:
            figures["torch_peak"] = torch.cuda.max_memory_allocated()
            figures["device"] = gpu.free_bytes - torch.cuda.mem_get_info()[0]
        return engine.plan.to_json(), figures


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
