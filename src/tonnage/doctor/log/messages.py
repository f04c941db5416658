"""The table of log patterns: the fragments of text that engines print about memory, and what each one tells.

Each fragment is short and stands alone, so a message that was cut short still tells what is left of it.
"""

import re

from tonnage.doctor.log.patterns import LogPattern, Phase, Version

_CONTEXT, _NO_BLOCKS, _FREE = "context_exceeds_kv", "no_memory_for_cache_blocks", "free_memory_below_utilization"
_KILLED, _LONG, _OVER = "host_oom_killed", "prompt_too_long", "max_len_over_model_limit"
_V1: Version = (0, 7)

_HEADERS = (
    LogPattern("Initializing an LLM engine with config", opens=True, sign="v0", before=(0, 4)),
    LogPattern("Initializing an LLM engine (v", opens=True, sign="v0", before=(0, 7, 3)),
    LogPattern("Initializing a V0 LLM engine", opens=True, sign="v0", since=_V1, before=(0, 11)),
    LogPattern("Initializing a V1 LLM engine", opens=True, sign="v1", since=_V1),
    LogPattern("vLLM API server version", opens=True),
    LogPattern("args: Namespace(", opens=True, engine=None),
    LogPattern("non-default args:", opens=True, since=(0, 9)),
    LogPattern("server_args=ServerArgs(", opens=True, engine="sglang"),
)

_ACCOUNTING = (
    LogPattern("Starting to load model", phase=Phase.LOADING, since=(0, 5, 3)),
    LogPattern("Loading [safetensors|pt] checkpoint shards", phase=Phase.LOADING),
    LogPattern("Using max model len {max_model_len}"),
    LogPattern("model weights took {weights_gib:size}", phase=Phase.PROFILING, since=(0, 4), before=(0, 8)),
    LogPattern("Model loading took {weights_gib:size}", phase=Phase.PROFILING, since=(0, 7, 3)),
    LogPattern("total_gpu_memory={total_gpu_gib:size}", sign="v0", since=(0, 6, 4)),
    LogPattern("peak_torch_memory={peak_gib:size}"),
    LogPattern("non_torch_memory[=|takes]{non_torch_gib:size}"),
    LogPattern("kv_cache_size={kv_available_gib:size} gpu_memory_utilization={utilization}"),
    LogPattern(
        "total_gpu_memory ({total_gpu_gib:size}) x gpu_memory_utilization ({utilization})", sign="v0", since=(0, 6, 5)
    ),
    LogPattern("model weights take {weights_gib:size}"),
    LogPattern("activation peak memory takes {activations_gib:size}"),
    LogPattern("reserved for KV Cache is {kv_available_gib:size}", sign="v0", since=(0, 6, 5)),
    LogPattern("[GPU|CUDA] blocks: {gpu_blocks}, CPU blocks: {cpu_blocks}", sign="v0", phase=Phase.ALLOCATING),
    LogPattern("Available KV cache memory: {kv_available_gib:size}", sign="v1", since=(0, 9)),
    LogPattern("GPU KV cache size: {kv_tokens} tokens", sign="v1", phase=Phase.ALLOCATING, since=_V1),
    LogPattern("Maximum concurrency for {max_model_len} tokens per request"),
    LogPattern("Estimated CUDA graph memory: {graphs_gib:size}", sign="graphs_counted", since=(0, 18)),
    LogPattern("The current --gpu-memory-utilization={utilization} is", since=(0, 18)),
    LogPattern("within gpu_memory_utilization={utilization}; increase it"),
    LogPattern("KV cache already takes all device memory", sign="extensible"),
    LogPattern("Chunked prefill is enabled", sign="chunked", since=(0, 4, 1)),
    LogPattern("is enabled with max_num_batched_tokens={batched_tokens}"),
    LogPattern("Setting attention block size to", sign="hybrid"),
    LogPattern("Encoder cache will be initialized", sign="multimodal"),
    LogPattern("Starting profile run for multi-modal", sign="multimodal"),
    LogPattern("[Memory after warmup|Extended KV cache to]", sign="extensible"),
    LogPattern("/{total_gpu_gib} GiB) on startup. Desired GPU memory utilization is ({utilization},"),
    LogPattern("Actual usage is {weights_gib:size} for weight"),
    LogPattern("Capturing [the model for CUDA|cuda]graph", phase=Phase.CAPTURING),
    LogPattern("Graph capturing finished", phase=Phase.SERVING),
    LogPattern("[Added request|Received request|Avg prompt throughput]", phase=Phase.SERVING, sign="started"),
    LogPattern("[Application startup complete|completions HTTP/1.1]", phase=Phase.SERVING, sign="started", engine=None),
    LogPattern("Possibly too large swap space. {swap_gib:size} out of the {host_gib:size}"),
    LogPattern("/dev/shm has only", sign="small_shm", engine=None),
    LogPattern("VLLM_CPU_KVCACHE_SPACE[ or| (GB) for CPU backend]", sign="cpu"),
    LogPattern("[Automatically detected platform cpu|/cpu_worker.py|desired CPU memory utilization]", sign="cpu"),
    LogPattern("[Automatically detected platform rocm|HIP out of memory]", sign="amd", engine=None),
    LogPattern("Automatically detected platform [tpu|xpu|hpu|npu|neuron]", sign="other_device"),
    LogPattern("[vllm_ascend/|plugin ascend is activated|torch_npu/|vllm_gaudi/|tpu_inference/]", sign="other_device"),
    LogPattern("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", sign="allows_long", not_after="set the env var"),
    LogPattern("Traceback (most recent call last)", sign="traceback", engine=None),
    LogPattern("[/swift/llm/|/swift/cli/|/swift/infer_engine/|INFO:swift]", sign="swift", engine=None),
    LogPattern("[/xinference/|.xinference/|xinference-local|/xoscar/]", sign="xinference", engine=None),
    LogPattern("Error: address={*}, pid=", sign="xinference", engine=None),
    LogPattern("server_vllm.py", sign="functionary", engine=None),
    LogPattern("Running: {running} reqs, {*}[Waiting|Pending]: {waiting} reqs,{*}{*}KV cache usage: {cache_usage}"),
    LogPattern("is preempted by PreemptionMode", sign="preempted", phase=Phase.SERVING),
    LogPattern(", Preemptions: {preemptions},", sign="preempted", phase=Phase.SERVING),
    LogPattern("[KV cache pool is full. Retract|Decode out of memory happened]", sign="preempted", engine="sglang"),
    LogPattern("/vllm/"),
    LogPattern("/sglang/srt/", engine="sglang"),
    LogPattern("Load weight begin. avail mem={free_at_start_gib:size}", phase=Phase.LOADING, engine="sglang"),
    LogPattern("Load weight end", phase=Phase.PROFILING, engine="sglang"),
    LogPattern("GB, mem usage={weights_gib:size}", engine="sglang"),
    LogPattern("KV Cache is allocated", phase=Phase.ALLOCATING, engine="sglang"),
    LogPattern("allocated. #tokens: {kv_tokens},", engine="sglang"),
    LogPattern("Capture cuda graph [begin|failed]", phase=Phase.CAPTURING, engine="sglang"),
    LogPattern("max_total_num_tokens={kv_tokens},", phase=Phase.SERVING, engine="sglang"),
    LogPattern(", context_len={max_model_len}", engine="sglang"),
    LogPattern(
        "[Prefill|Decode] batch[.|,] [new-seq|running-req]", phase=Phase.SERVING, engine="sglang", sign="started"
    ),
    LogPattern("text_generation_launcher", engine="tgi"),
)

# Frames of a traceback, which show where an out-of-memory error struck.
_FRAMES = (
    LogPattern("[in |.]load_model", sign="in_loading", engine=None),
    LogPattern("[in make_layers|in create_weights|in process_weights_after_loading]", sign="in_loading", engine=None),
    LogPattern("[in |.]profile_run", sign="in_profiling"),
    LogPattern("[determine|profile]_num_available_blocks", sign="in_profiling"),
    LogPattern("determine_available_memory", sign="in_profiling"),
    LogPattern(
        "[initialize_kv_cache_tensors|allocate_kv_cache|allocate_gpu_cache|in init_memory_pool]",
        sign="in_allocating",
        engine=None,
    ),
    LogPattern("[capture_model|capture_end|profile_cudagraph_memory]", sign="in_capturing", engine=None),
    LogPattern("dummy_sampler_run", sign="in_sampler"),
    LogPattern("[Error in model execution|in run_engine_loop|in run_busy_loop]", sign="in_serving"),
    LogPattern("failed to allocate buffer for kv cache", sign="in_allocating", engine="llama.cpp"),
    LogPattern("failed to allocate compute buffers", sign="in_profiling", engine="llama.cpp"),
)

_FAILURES = (
    LogPattern("max seq len ({max_model_len})", _CONTEXT),
    LogPattern("larger than the maximum number of tokens that can", _CONTEXT, sign="v0", before=(0, 11)),
    LogPattern("stored in KV cache ({kv_tokens})", _CONTEXT, sign="v0", before=(0, 11)),
    LogPattern("({kv_needed_gib:size} KV cache is needed", _CONTEXT, sign="v1", since=_V1),
    LogPattern("than the available KV cache memory ({kv_available_gib:size}", _CONTEXT, sign="v1", since=_V1),
    LogPattern("estimated maximum model length is {estimated_len}", _CONTEXT, since=(0, 8, 4)),
    LogPattern("No available memory for the cache blocks", _NO_BLOCKS, not_after="raise ValueError("),
    LogPattern("Cannot auto-fit max_model_len", _NO_BLOCKS, since=(0, 14)),
    LogPattern("warmup left no memory for the KV cache", _NO_BLOCKS, sign="extensible"),
    LogPattern("worker already uses {weights_gib:size} (model weights and runtime)", _NO_BLOCKS, sign="cpu"),
    LogPattern("gpu-memory-utilization to more than {least_utilization}"),
    LogPattern(
        "({free_gib}/{total_gpu_gib} GiB) on kv cache allocation is less than requested memory for kv ({cache_gib}",
        _FREE,
        sign="cpu",
    ),
    LogPattern(
        "({free_gib}/{total_gpu_gib} GiB) on startup is less than desired {*}memory utilization ({utilization},",
        _FREE,
        since=(0, 9, 1),
    ),
    LogPattern("startup is less than desired {*}memory utilization", _FREE, since=(0, 9, 1)),
    LogPattern("Failed to load model - not enough GPU memory", "oom_loading_weights", since=(0, 14)),
    LogPattern(
        "when warming up [sampler|pooler] with {max_num_seqs} dummy", "oom_sampler_warmup", sign="v1", since=(0, 8)
    ),
    LogPattern(
        "max_num_seqs ({max_num_seqs}) exceeds available Mamba cache blocks ({state_blocks})",
        "max_num_seqs_exceeds_state",
        since=(0, 14),
    ),
    LogPattern("Error in memory profiling", "profiling_disturbed"),
    LogPattern(
        "Initial free memory {free_before_gib:size}, current free memory {free_gib:size}", "profiling_disturbed"
    ),
    LogPattern(
        "attention heads ({heads}) must be divisible by tensor parallel size ({tensor})", "tp_heads_not_divisible"
    ),
    LogPattern("max_model_len ({max_model_len}) is greater than the derived", _OVER),
    LogPattern("derived max_model_len ({*}={model_limit}[ or|in |)]", _OVER),
    LogPattern(
        "context_length ({max_model_len}) is greater than the derived context_length ({model_limit})",
        _OVER,
        engine="sglang",
    ),
    LogPattern("maximum context length is {max_model_len} tokens", _LONG),
    LogPattern("you requested {requested} tokens ({prompt} in the messages", _LONG),
    LogPattern("[you|and] requested {output} output tokens", _LONG),
    LogPattern("You passed {prompt} input tokens", _LONG),
    LogPattern("context length is only {max_model_len} tokens", _LONG),
    LogPattern("Input length ({prompt}) exceeds model's maximum context length ({max_model_len})", _LONG),
    LogPattern("engine prompt length {prompt} exceeds the max_model_len {max_model_len}", _LONG),
    LogPattern("tokens={output} cannot be greater than max_model_len={*}{max_model_len}", _LONG),
    LogPattern("max_completion_tokens is too large: {output}. This", _LONG),
    LogPattern("[your request has|prompt contains|prompt contains at least] {prompt} input tokens", _LONG),
    LogPattern("Input prompt ({prompt} tokens) is too long and exceeds limit of {max_model_len}", _LONG),
    LogPattern("length {prompt}) is longer than the maximum model length of {max_model_len}", _LONG),
    LogPattern("length {prompt}) plus the number of {*}than the maximum model length of {max_model_len}", _LONG),
    LogPattern(
        "Too large swap space. {swap_gib:size} out of the {host_gib:size}", _KILLED, sign="swap", not_after="Possibly"
    ),
    LogPattern("due to the lack of CPU swap space", "oom_at_runtime", sign="swap"),
    LogPattern("[CUDA|HIP][| error:] out of memory", "oom", engine=None),
    LogPattern("[NPU|XPU|HPU|MLU|MUSA|MPS backend] out of memory", "oom", sign="other_device", engine=None),
    LogPattern("Ran out of memory in memory space hbm", "oom", sign="other_device", engine=None),
    LogPattern("Tried to allocate {tried_gib:size}", engine=None),
    LogPattern("total [capacity|capacty] of {total_gpu_gib:size} of which {free_gib:size} is free", "oom", engine=None),
    LogPattern("{total_gpu_gib:size} total capacity", engine=None),
    LogPattern(
        "[already allocated|current active]; {free_gib:size} free; {reserved_gib:size} reserved in total", engine=None
    ),
    LogPattern("this process has {process_gib:size} memory in use", engine=None),
    LogPattern("memory {allocated_gib:size} is allocated by PyTorch", engine=None),
    LogPattern("and {unallocated_gib:size} is reserved by PyTorch but", engine=None),
    LogPattern("Not enough memory. Please try to increase --mem-fraction", _NO_BLOCKS, engine="sglang"),
    LogPattern("leave no GPU memory for the KV cache", _NO_BLOCKS, engine="sglang"),
    LogPattern("Raise --mem-fraction-static above {least_utilization}", engine="sglang"),
    LogPattern("in AlignedAllocator", "oom", sign="workspace", engine=None),
    LogPattern(
        "maximum context length of {max_model_len} tokens. You requested a total of {requested} tokens",
        _LONG,
        engine="sglang",
    ),
    LogPattern("tokens: {prompt} tokens from the input messages", _LONG, engine="sglang"),
    LogPattern(
        "The input ({prompt} tokens) is longer than the model's context length ({max_model_len} tokens",
        _LONG,
        engine="sglang",
    ),
    LogPattern(
        "Input length ({prompt} tokens) exceeds the maximum allowed length ({max_model_len} tokens",
        _LONG,
        sign="pool_limit",
        engine="sglang",
    ),
    LogPattern(
        "request ({prompt} tokens) exceeds the available context size ({max_model_len} tokens",
        _LONG,
        engine="llama.cpp",
    ),
    LogPattern("request exceeds the available context size", _LONG, engine="llama.cpp"),
    LogPattern("Not enough memory to handle {batched_tokens} prefill tokens", "oom_profiling", engine="tgi"),
    LogPattern(
        "to handle {batch_total_tokens} total tokens with {batched_tokens} prefill", "oom_profiling", engine="tgi"
    ),
    LogPattern("must be <= {max_model_len}. Given: {prompt} inputs tokens and {output} max_new", _LONG, engine="tgi"),
    LogPattern("cudaMalloc failed: out of memory", "oom", engine="llama.cpp"),
    LogPattern(
        "requires more system memory ({needed_gib:size}) than is available ({host_gib:size})", _KILLED, engine="ollama"
    ),
    LogPattern(
        "[due to the node running low on memory|killed due to memory pressure]", _KILLED, sign="ray", engine=None
    ),
    LogPattern("/ {host_gib:size} ({*}), which exceeds the memory usage threshold", _KILLED, sign="ray", engine=None),
    LogPattern("[Errno 12|:] Cannot allocate memory", _KILLED, engine=None, not_before="in static"),
    LogPattern("DefaultCPUAllocator: [can't allocate|not enough] memory", _KILLED, engine=None),
    LogPattern("Error while creating shared memory segment", "shm_too_small", engine=None),
    LogPattern("posix_fallocate failed : No space left", "shm_too_small", engine=None),
    LogPattern("[Fatal Python error: Bus error|Bus error (core dumped)]", "shm_too_small", engine=None),
    LogPattern("signaled to shutdown with signal 7", "shm_too_small", engine=None),
    LogPattern("unhandled system error", sign="nccl_error", engine=None),
)

PATTERNS = (*_HEADERS, *_ACCOUNTING, *_FRAMES, *_FAILURES)

# These depend on where a line or a number ends, so they are matched before squeezing.
KILLED = LogPattern("Killed", _KILLED, engine=None)
KILLED_LINE = re.compile(
    r"^ *(?:Killed|\u5df2\u6740\u6b7b)[ `]*$|\d +Killed\b|OOMKilled(?!\"?: *false)|Killed process \d|oom[-_]kill[:e]"
    r"|(?i:exit(?:ed with)?[ _]?(?:code|status)\"?(?: is)? {0,9}[:=]? {0,9}|exited \()(?:137|-9)\b"
    r"|[Ss]ignal 9\b|SIGKILL: 9|status=9/KILL",
    re.MULTILINE,
)

# In a long log, a stretch with none of these is passed over.
TRIGGERS = (
    *("memory", "mem=", "config", "args", "version", "blocks", "cachesize", "seqlen", "length", "limit", "heads"),
    *("loadmodel", "took", "graph", "kill", "exit", "signal", "shm", "swap", "error", "startup"),
    *("preempt", "retract", "cacheusage:98", "cacheusage:99", "cacheusage:100"),
)
