"""Logs in the forms that engines print, with made-up figures."""

import io

from tonnage.doctor.diagnose import diagnose


def header(version, model="org/my_Model-7B", context=32768, **changes):
    engine = "an" if version.startswith(("0.4", "0.5", "0.6")) else "a V0" if version.startswith("0.7") else "a V1"
    settings = {"dtype": "torch.bfloat16", "max_seq_len": context, "tensor_parallel_size": 1, "quantization": None}
    listed = ", ".join(f"{name}={value}" for name, value in (settings | changes | {"kv_cache_dtype": "auto"}).items())
    return f"Initializing {engine} LLM engine (v{version}) with config: model='{model}', {listed}\n"


def read(log, **given):
    return diagnose(io.BytesIO(log if isinstance(log, bytes) else log.encode()), **given)


def too_few_tokens(context, tokens):
    return (
        f"ValueError: The model's max seq len ({context}) is larger than the maximum number of tokens that can be "
        f"stored in KV cache ({tokens}). Try increasing `gpu_memory_utilization` or decreasing `max_model_len`.\n"
    )


def too_few_gib(context, needed, available):
    return (
        f"ValueError: To serve at least one request with the model's max seq len ({context}), ({needed} GiB KV cache "
        f"is needed, which is larger than the available KV cache memory ({available} GiB).\n"
    )


def frame(function):
    return f'Traceback (most recent call last):\n  File "/opt/vllm/worker.py", line 7, in {function}\n'


def stats(running, waiting, usage, more=""):
    return (
        f"Avg prompt throughput: 9.0 tokens/s, Running: {running} reqs, Waiting: {waiting} reqs, {more}"
        f"GPU KV cache usage: {usage}%, Prefix cache hit rate: 0.0%\n"
    )


OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB. GPU 0 has a total capacity of 23.64 GiB "
    "of which 310.50 MiB is free. Process 41 has 23.30 GiB memory in use. Of the allocated memory 22.70 GiB is "
    "allocated by PyTorch, and 90.00 MiB is reserved by PyTorch but unallocated.\n"
)
OLD_OOM = (
    "RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (GPU 3; 15.78 GiB total capacity; 14.00 GiB already "
    "allocated; 512 bytes free; 14.20 GiB reserved in total by PyTorch)\n"
)
WEIGHTS = "Model loading took 13.5000 GiB memory and 4.2 seconds\n"
BLOCKS = "Loading model weights took 13.5000 GB\n# GPU blocks: 1500, # CPU blocks: 2048\n"
CACHE = WEIGHTS + "Available KV cache memory: 6.00 GiB\nGPU KV cache size: 49,152 tokens\n"
HEALTHY = (
    header("0.11.0")
    + CACHE
    + "Capturing CUDA graphs (decode, FULL): 100%\nIf out-of-memory error occurs during cudagraph capture, consider\n"
    "CUDA graphs can take additional 1~3 GiB memory per GPU. If you are running out of memory, consider\n"
    "Possibly too large swap space. 8.00 GiB out of the 15.00 GiB total CPU memory is allocated for the swap space.\n"
    "The object store is using /tmp instead of /dev/shm because /dev/shm has only 67108864 bytes available.\n"
    "Graph capturing finished in 9 secs, took 0.50 GiB\nFree memory on device (23.1/23.64 GiB) on startup. Desired GPU "
    'memory utilization is (0.9, 21.28 GiB).\n"OOMKilled": false\nApplication startup complete.\n' + stats(9, 0, 99.0)
)
SGLANG = "server_args=ServerArgs(model_path='org/m', tp_size=1, mem_fraction_static=0.88)\n"

# By name: the log, its kind, and some of its figures.
FAILURES = {
    "v0": (
        header("0.6.3") + BLOCKS + frame("initialize_cache") + too_few_tokens(32768, 24000),
        "context_exceeds_kv",
        {"max_model_len": 32768, "kv_tokens": 24000, "gpu_blocks": 1500, "cpu_blocks": 2048, "weights_gib": 13.5},
    ),
    "v1": (
        header("0.9.2") + WEIGHTS + too_few_gib(32768, "4.00", "3.10") + "Killed\n",
        "context_exceeds_kv",
        {"kv_needed_gib": 4, "kv_available_gib": 3.1},
    ),
    "no blocks": (
        WEIGHTS + "Available KV cache memory: -0.75 GiB\nValueError: No available memory for the cache blocks.\n",
        "no_memory_for_cache_blocks",
        {"kv_available_gib": -0.75},
    ),
    "busy": (
        "ValueError: Free memory on device cuda:1 (9.5/23.64 GiB) on startup is less than desired GPU memory "
        "utilization (0.92, 21.75 GiB).\n",
        "free_memory_below_utilization",
        {"total_gpu_gib": 23.64, "free_gib": 9.5, "utilization": 0.92},
    ),
    "loading": (header("0.6.3") + frame("load_model") + OLD_OOM, "oom_loading_weights", {"total_gpu_gib": 15.78}),
    "loading, said": ("Failed to load model - not enough GPU memory. " + OOM, "oom_loading_weights", {}),
    "loading, wrapped": (
        "Application startup complete.\n" + header("0.10.1") + OOM,
        "oom_loading_weights",
        {},
    ),
    "profiling": (header("0.6.3") + frame("profile_run") + OOM, "oom_profiling", {"total_gpu_gib": 23.64}),
    "allocating": (header("0.10.1") + CACHE + frame("_allocate_kv_cache_tensors") + OOM, "oom_allocating_kv", {}),
    "graphs": (
        header("0.10.1") + CACHE + "Capturing CUDA graph shapes: 40%\nRuntimeError: CUDA error: out of memory\n",
        "oom_cuda_graphs",
        {},
    ),
    "sampler": (
        OOM + "RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests.\n",
        "oom_sampler_warmup",
        {"total_gpu_gib": 23.64},
    ),
    "serving": (HEALTHY + "Added request cmpl-1.\n" + frame("execute_model") + OOM, "oom_at_runtime", {}),
    "swap": ("RuntimeError: Aborted due to the lack of CPU swap space.\n", "oom_at_runtime", {}),
    "disturbed": (
        "AssertionError: Error in memory profiling. Initial free memory 9.1 GiB, current free memory 12.4 GiB.\n",
        "profiling_disturbed",
        {},
    ),
    "state": ("max_num_seqs (1024) exceeds available Mamba cache blocks (345).\n", "max_num_seqs_exceeds_state", {}),
    "killed": (header("0.6.3") + "Killed\n", "host_oom_killed", {}),
    "ray": ("Task was killed due to the node running low on memory\n", "host_oom_killed", {}),
    "heads": (
        "Value error, Total number of attention heads (28) must be divisible by tensor parallel size (8).\n",
        "tp_heads_not_divisible",
        {},
    ),
    "limit": (
        "User-specified max_model_len (65536) is greater than the derived max_model_len "
        "(max_position_embeddings=40960.0 or model_max_length=None in model's config.json).\n",
        "max_len_over_model_limit",
        {"max_model_len": 65536},
    ),
    "prompt": (
        "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens (7000 in the "
        "messages, 2000 in the completion).\n",
        "prompt_too_long",
        {"max_model_len": 8192},
    ),
    "prompt, offline": (
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.\n",
        "prompt_too_long",
        {"max_model_len": 4096},
    ),
    "prompt, passed": (
        "You passed 3000 input tokens and requested 1500 output tokens. However, the model's context length is only "
        "4096 tokens, resulting in a maximum input length of 2596 tokens.\n",
        "prompt_too_long",
        {"max_model_len": 4096},
    ),
    "prompt, input length": (
        "ValueError: Input length (5000) exceeds model's maximum context length (4096).\n",
        "prompt_too_long",
        {"max_model_len": 4096},
    ),
    "prompt, output": (
        "max_tokens=9000 cannot be greater than max_model_len=max_total_tokens=4096. Please request fewer\n",
        "prompt_too_long",
        {"max_model_len": 4096},
    ),
    "prompt, sglang": (
        "Input length (50000 tokens) exceeds the maximum allowed length (41000 tokens). Use a shorter input\n",
        "prompt_too_long",
        {"max_model_len": 41000},
    ),
    "prompt, llama.cpp": (
        "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it\n",
        "prompt_too_long",
        {"max_model_len": 8192},
    ),
    "cpu": (
        "ValueError: Available memory on node 1 (20.5/64.0 GiB) on startup is less than desired CPU memory "
        "utilization (0.9, 57.6 GiB).\n",
        "free_memory_below_utilization",
        {"free_gib": 20.5, "utilization": 0.9},
    ),
    "cpu cache": (
        "ValueError: Available memory on node 0 (12.5/64.0 GiB) on kv cache allocation is less than requested memory "
        "for kv (40.0 GiB). Decrease --kv-cache-memory-bytes, VLLM_CPU_KVCACHE_SPACE, or reduce\n",
        "free_memory_below_utilization",
        {"free_gib": 12.5},
    ),
    "cpu weights": (
        "ValueError: The worker already uses 17.2 GiB (model weights and runtime), more than the 16.0 GiB of CPU\n",
        "no_memory_for_cache_blocks",
        {"weights_gib": 17.2},
    ),
    "npu": (
        frame("load_model") + "RuntimeError: NPU out of memory. Tried to allocate 1.00 GiB (NPU 0; 29.50 GiB total "
        "capacity; 28.60 GiB already allocated; 28.60 GiB current active; 300.00 MiB free; 28.70 GiB reserved in total",
        "oom_loading_weights",
        {"total_gpu_gib": 29.5},
    ),
    "warm-up": ("CUDA graph capture and warmup left no memory for the KV cache.\n", "no_memory_for_cache_blocks", {}),
    "graph estimate": (
        header("0.27.0", context=8192) + "Model loading took 20.00 GiB memory and 9 seconds\nEstimated CUDA graph "
        "memory: 60.00 GiB total\nAvailable KV cache memory: -9.50 GiB\nNo available memory for the cache blocks.\n",
        "no_memory_for_cache_blocks",
        {"kv_available_gib": -9.5},
    ),
    "preempted": (
        HEALTHY + stats(20, 0, 41.5) + stats(48, 90, 99.6, "Preemptions: 7, ") + stats(3, 0, 5.0),
        "requests_preempted",
        {},
    ),
    "preempted, v0": (
        "Sequence group 7 is preempted by PreemptionMode.RECOMPUTE mode because\n",
        "requests_preempted",
        {},
    ),
    "full": (stats(48, 90, 100.0), "requests_preempted", {}),
    "sglang retracts": ("KV cache pool is full. Retract requests. #retracted_reqs: 2\n", "requests_preempted", {}),
    "sglang weights": (
        "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.90. Raise "
        "--mem-fraction-static above 0.912 (minimum viable\n",
        "no_memory_for_cache_blocks",
        {},
    ),
    "shm": ("Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)\n", "shm_too_small", {}),
    "sglang": (
        SGLANG + "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.\n",
        "no_memory_for_cache_blocks",
        {"utilization": 0.88},
    ),
    "sglang graphs": (SGLANG + "Exception: Capture cuda graph failed: " + OOM, "oom_cuda_graphs", {}),
    "tgi": ("Not enough memory to handle 8192 prefill tokens. You need to decrease\n", "oom_profiling", {}),
    "llama.cpp": (
        "cudaMalloc failed: out of memory\nfailed to allocate buffer for kv cache\n",
        "oom_allocating_kv",
        {},
    ),
    "ollama": ("model requires more system memory (9.1 GiB) than is available (6.2 GiB)\n", "host_oom_killed", {}),
}
