"""Runs in OpenVINO's environment. Reads [prompts, new tokens] from each line, and answers with each step's seconds."""

import itertools
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

scheduling = openvino_genai.SchedulerConfig()
scheduling.cache_size, scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = 2, False, 512
# Its default for the KV cache on a CPU is 8 bits.
has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
settings = {"INFERENCE_NUM_THREADS": int(sys.argv[2]), "KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16"}
pipeline = openvino_genai.ContinuousBatchingPipeline(sys.argv[1], scheduling, "CPU", settings)
ids = itertools.count()

for line in sys.stdin:
    prompts, new = json.loads(line)
    config = openvino_genai.GenerationConfig(max_new_tokens=new, ignore_eos=True)
    handles = [pipeline.add_request(next(ids), openvino.Tensor(np.array([prompt])), config) for prompt in prompts]
    seconds = []
    while pipeline.has_non_finished_requests():
        started = time.perf_counter()
        pipeline.step()
        seconds.append(time.perf_counter() - started)
    assert all(len(handle.read_all()[0].generated_ids) == new for handle in handles)
    print(json.dumps(seconds), flush=True)
