"""The fragments of text that engines print about memory, and what each one tells.

Each fragment is short and stands alone, so a message that was cut short still tells what is left of it.
"""

import re

from tonnage.doctor.log.forms import Form, Phase, Version

_CONTEXT, _NO_BLOCKS, _FREE = "context_exceeds_kv", "no_memory_for_cache_blocks", "free_memory_below_utilization"
_KILLED, _LONG, _OVER = "host_oom_killed", "prompt_too_long", "max_len_over_model_limit"
_V1: Version = (0, 7)

_HEADERS = (
    Form("Initializing an LLM engine with config", opens=True, sign="v0", before=(0, 4)),
    Form("Initializing an LLM engine (v", opens=True, sign="v0", before=(0, 7, 3)),
    Form("Initializing a V0 LLM engine", opens=True, sign="v0", since=_V1, before=(0, 11)),
    Form("Initializing a V1 LLM engine", opens=True, sign="v1", since=_V1),
    Form("vLLM API server version", opens=True),
    Form("args: Namespace(", opens=True, engine=None),
    Form("non-default args:", opens=True, since=(0, 9)),
    Form("server_args=ServerArgs(", opens=True, engine="sglang"),
)

_ACCOUNTING = (
    Form("Starting to load model", phase=Phase.LOADING, since=(0, 5, 3)),
    Form("Loading [safetensors|pt] checkpoint shards", phase=Phase.LOADING),
    Form("Using max model len {max_model_len}"),
    Form("model weights took {weights_gib:size}", phase=Phase.PROFILING, since=(0, 4), before=(0, 8)),
    Form("Model loading took {weights_gib:size}", phase=Phase.PROFILING, since=(0, 7, 3)),
    Form("total_gpu_memory={total_gpu_gib:size}", sign="v0", since=(0, 6, 4)),
    Form("peak_torch_memory={peak_gib:size}"),
    Form("non_torch_memory[=|takes]{non_torch_gib:size}"),
    Form("kv_cache_size={kv_available_gib:size} gpu_memory_utilization={utilization}"),
    Form(
        "total_gpu_memory ({total_gpu_gib:size}) x gpu_memory_utilization ({utilization})", sign="v0", since=(0, 6, 5)
    ),
    Form("model weights take {weights_gib:size}"),
    Form("activation peak memory takes {activations_gib:size}"),
    Form("reserved for KV Cache is {kv_available_gib:size}", sign="v0", since=(0, 6, 5)),
    Form("[GPU|CUDA] blocks: {gpu_blocks}, CPU blocks: {cpu_blocks}", sign="v0", phase=Phase.ALLOCATING),
    Form("Available KV cache memory: {kv_available_gib:size}", sign="v1", since=(0, 9)),
    Form("GPU KV cache size: {kv_tokens} tokens", sign="v1", phase=Phase.ALLOCATING, since=_V1),
    Form("Maximum concurrency for {max_model_len} tokens per request"),
    Form("Estimated CUDA graph memory: {graphs_gib:size}", sign="graphs_counted", since=(0, 18)),
    Form("The current --gpu-memory-utilization={utilization} is", since=(0, 18)),
    Form("within gpu_memory_utilization={utilization}; increase it"),
    Form("KV cache already takes all device memory", sign="extensible"),
    Form("Chunked prefill is enabled", sign="chunked", since=(0, 4, 1)),
    Form("is enabled with max_num_batched_tokens={batched_tokens}"),
    Form("Setting attention block size to", sign="hybrid"),
    Form("Encoder cache will be initialized", sign="multimodal"),
    Form("Starting profile run for multi-modal", sign="multimodal"),
    Form("[Memory after warmup|Extended KV cache to]", sign="extensible"),
    Form("/{total_gpu_gib} GiB) on startup. Desired GPU memory utilization is ({utilization},"),
    Form("Actual usage is {weights_gib:size} for weight"),
    Form("Capturing [the model for CUDA|cuda]graph", phase=Phase.CAPTURING),
    Form("Graph capturing finished", phase=Phase.SERVING),
    Form("[Added request|Received request|Avg prompt throughput]", phase=Phase.SERVING, sign="started"),
    Form("[Application startup complete|completions HTTP/1.1]", phase=Phase.SERVING, sign="started", engine=None),
    Form("Possibly too large swap space. {swap_gib:size} out of the {host_gib:size}"),
    Form("/dev/shm has only", sign="small_shm", engine=None),
    Form("VLLM_CPU_KVCACHE_SPACE[ or| (GB) for CPU backend]", sign="cpu"),
    Form("[Automatically detected platform cpu|/cpu_worker.py|desired CPU memory utilization]", sign="cpu"),
    Form("[Automatically detected platform rocm|HIP out of memory]", sign="amd", engine=None),
    Form("Automatically detected platform [tpu|xpu|hpu|npu|neuron]", sign="other_device"),
    Form("[vllm_ascend/|plugin ascend is activated|torch_npu/|vllm_gaudi/|tpu_inference/]", sign="other_device"),
    Form("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", sign="allows_long", not_after="set the env var"),
    Form("Traceback (most recent call last)", sign="traceback", engine=None),
    Form("[/swift/llm/|/swift/cli/|/swift/infer_engine/|INFO:swift]", sign="swift", engine=None),
    Form("[/xinference/|.xinference/|xinference-local|/xoscar/]", sign="xinference", engine=None),
    Form("Error: address={*}, pid=", sign="xinference", engine=None),
    Form("server_vllm.py", sign="functionary", engine=None),
    Form("Running: {running} reqs, {*}[Waiting|Pending]: {waiting} reqs,{*}{*}KV cache usage: {cache_usage}"),
    Form("is preempted by PreemptionMode", sign="preempted", phase=Phase.SERVING),
    Form(", Preemptions: {preemptions},", sign="preempted", phase=Phase.SERVING),
    Form("[KV cache pool is full. Retract|Decode out of memory happened]", sign="preempted", engine="sglang"),
    Form("/vllm/"),
    Form("/sglang/srt/", engine="sglang"),
    Form("Load weight begin. avail mem={free_at_start_gib:size}", phase=Phase.LOADING, engine="sglang"),
    Form("Load weight end", phase=Phase.PROFILING, engine="sglang"),
    Form("GB, mem usage={weights_gib:size}", engine="sglang"),
    Form("KV Cache is allocated", phase=Phase.ALLOCATING, engine="sglang"),
    Form("allocated. #tokens: {kv_tokens},", engine="sglang"),
    Form("Capture cuda graph [begin|failed]", phase=Phase.CAPTURING, engine="sglang"),
    Form("max_total_num_tokens={kv_tokens},", phase=Phase.SERVING, engine="sglang"),
    Form(", context_len={max_model_len}", engine="sglang"),
    Form("[Prefill|Decode] batch[.|,] [new-seq|running-req]", phase=Phase.SERVING, engine="sglang", sign="started"),
    Form("text_generation_launcher", engine="tgi"),
)

# Frames of a traceback, which show where an out-of-memory error struck.
_FRAMES = (
    Form("[in |.]load_model", sign="in_loading", engine=None),
    Form("[in make_layers|in create_weights|in process_weights_after_loading]", sign="in_loading", engine=None),
    Form("[in |.]profile_run", sign="in_profiling"),
    Form("[determine|profile]_num_available_blocks", sign="in_profiling"),
    Form("determine_available_memory", sign="in_profiling"),
    Form(
        "[initialize_kv_cache_tensors|allocate_kv_cache|allocate_gpu_cache|in init_memory_pool]",
        sign="in_allocating",
        engine=None,
    ),
    Form("[capture_model|capture_end|profile_cudagraph_memory]", sign="in_capturing", engine=None),
    Form("dummy_sampler_run", sign="in_sampler"),
    Form("[Error in model execution|in run_engine_loop|in run_busy_loop]", sign="in_serving"),
    Form("failed to allocate buffer for kv cache", sign="in_allocating", engine="llama.cpp"),
    Form("failed to allocate compute buffers", sign="in_profiling", engine="llama.cpp"),
)

_FAILURES = (
    Form("max seq len ({max_model_len})", _CONTEXT),
    Form("larger than the maximum number of tokens that can", _CONTEXT, sign="v0", before=(0, 11)),
    Form("stored in KV cache ({kv_tokens})", _CONTEXT, sign="v0", before=(0, 11)),
    Form("({kv_needed_gib:size} KV cache is needed", _CONTEXT, sign="v1", since=_V1),
    Form("than the available KV cache memory ({kv_available_gib:size}", _CONTEXT, sign="v1", since=_V1),
    Form("estimated maximum model length is {estimated_len}", _CONTEXT, since=(0, 8, 4)),
    Form("No available memory for the cache blocks", _NO_BLOCKS, not_after="raise ValueError("),
    Form("Cannot auto-fit max_model_len", _NO_BLOCKS, since=(0, 14)),
    Form("warmup left no memory for the KV cache", _NO_BLOCKS, sign="extensible"),
    Form("worker already uses {weights_gib:size} (model weights and runtime)", _NO_BLOCKS, sign="cpu"),
    Form("gpu-memory-utilization to more than {least_utilization}"),
    Form(
        "({free_gib}/{total_gpu_gib} GiB) on kv cache allocation is less than requested memory for kv ({cache_gib}",
        _FREE,
        sign="cpu",
    ),
    Form(
        "({free_gib}/{total_gpu_gib} GiB) on startup is less than desired {*}memory utilization ({utilization},",
        _FREE,
        since=(0, 9, 1),
    ),
    Form("startup is less than desired {*}memory utilization", _FREE, since=(0, 9, 1)),
    Form("Failed to load model - not enough GPU memory", "oom_loading_weights", since=(0, 14)),
    Form("when warming up [sampler|pooler] with {max_num_seqs} dummy", "oom_sampler_warmup", sign="v1", since=(0, 8)),
    Form(
        "max_num_seqs ({max_num_seqs}) exceeds available Mamba cache blocks ({state_blocks})",
        "max_num_seqs_exceeds_state",
        since=(0, 14),
    ),
    Form("Error in memory profiling", "profiling_disturbed"),
    Form("Initial free memory {free_before_gib:size}, current free memory {free_gib:size}", "profiling_disturbed"),
    Form("attention heads ({heads}) must be divisible by tensor parallel size ({tensor})", "tp_heads_not_divisible"),
    Form("max_model_len ({max_model_len}) is greater than the derived", _OVER),
    Form("derived max_model_len ({*}={model_limit}[ or|in |)]", _OVER),
    Form(
        "context_length ({max_model_len}) is greater than the derived context_length ({model_limit})",
        _OVER,
        engine="sglang",
    ),
    Form("maximum context length is {max_model_len} tokens", _LONG),
    Form("you requested {requested} tokens ({prompt} in the messages", _LONG),
    Form("[you|and] requested {output} output tokens", _LONG),
    Form("You passed {prompt} input tokens", _LONG),
    Form("context length is only {max_model_len} tokens", _LONG),
    Form("Input length ({prompt}) exceeds model's maximum context length ({max_model_len})", _LONG),
    Form("engine prompt length {prompt} exceeds the max_model_len {max_model_len}", _LONG),
    Form("tokens={output} cannot be greater than max_model_len={*}{max_model_len}", _LONG),
    Form("max_completion_tokens is too large: {output}. This", _LONG),
    Form("[your request has|prompt contains|prompt contains at least] {prompt} input tokens", _LONG),
    Form("Input prompt ({prompt} tokens) is too long and exceeds limit of {max_model_len}", _LONG),
    Form("length {prompt}) is longer than the maximum model length of {max_model_len}", _LONG),
    Form("length {prompt}) plus the number of {*}than the maximum model length of {max_model_len}", _LONG),
    Form(
        "Too large swap space. {swap_gib:size} out of the {host_gib:size}", _KILLED, sign="swap", not_after="Possibly"
    ),
    Form("due to the lack of CPU swap space", "oom_at_runtime", sign="swap"),
    Form("[CUDA|HIP][| error:] out of memory", "oom", engine=None),
    Form("[NPU|XPU|HPU|MLU|MUSA|MPS backend] out of memory", "oom", sign="other_device", engine=None),
    Form("Ran out of memory in memory space hbm", "oom", sign="other_device", engine=None),
    Form("Tried to allocate {tried_gib:size}", engine=None),
    Form("total [capacity|capacty] of {total_gpu_gib:size} of which {free_gib:size} is free", "oom", engine=None),
    Form("{total_gpu_gib:size} total capacity", engine=None),
    Form(
        "[already allocated|current active]; {free_gib:size} free; {reserved_gib:size} reserved in total", engine=None
    ),
    Form("this process has {process_gib:size} memory in use", engine=None),
    Form("memory {allocated_gib:size} is allocated by PyTorch", engine=None),
    Form("and {unallocated_gib:size} is reserved by PyTorch but", engine=None),
    Form("Not enough memory. Please try to increase --mem-fraction", _NO_BLOCKS, engine="sglang"),
    Form("leave no GPU memory for the KV cache", _NO_BLOCKS, engine="sglang"),
    Form("Raise --mem-fraction-static above {least_utilization}", engine="sglang"),
    Form("in AlignedAllocator", "oom", sign="workspace", engine=None),
    Form(
        "maximum context length of {max_model_len} tokens. You requested a total of {requested} tokens",
        _LONG,
        engine="sglang",
    ),
    Form("tokens: {prompt} tokens from the input messages", _LONG, engine="sglang"),
    Form(
        "The input ({prompt} tokens) is longer than the model's context length ({max_model_len} tokens",
        _LONG,
        engine="sglang",
    ),
    Form(
        "Input length ({prompt} tokens) exceeds the maximum allowed length ({max_model_len} tokens",
        _LONG,
        sign="pool_limit",
        engine="sglang",
    ),
    Form(
        "request ({prompt} tokens) exceeds the available context size ({max_model_len} tokens",
        _LONG,
        engine="llama.cpp",
    ),
    Form("request exceeds the available context size", _LONG, engine="llama.cpp"),
    Form("Not enough memory to handle {batched_tokens} prefill tokens", "oom_profiling", engine="tgi"),
    Form("to handle {batch_total_tokens} total tokens with {batched_tokens} prefill", "oom_profiling", engine="tgi"),
    Form("must be <= {max_model_len}. Given: {prompt} inputs tokens and {output} max_new", _LONG, engine="tgi"),
    Form("cudaMalloc failed: out of memory", "oom", engine="llama.cpp"),
    Form(
        "requires more system memory ({needed_gib:size}) than is available ({host_gib:size})", _KILLED, engine="ollama"
    ),
    Form("[due to the node running low on memory|killed due to memory pressure]", _KILLED, sign="ray", engine=None),
    Form("/ {host_gib:size} ({*}), which exceeds the memory usage threshold", _KILLED, sign="ray", engine=None),
    Form("[Errno 12|:] Cannot allocate memory", _KILLED, engine=None, not_before="in static"),
    Form("DefaultCPUAllocator: [can't allocate|not enough] memory", _KILLED, engine=None),
    Form("Error while creating shared memory segment", "shm_too_small", engine=None),
    Form("posix_fallocate failed : No space left", "shm_too_small", engine=None),
    Form("[Fatal Python error: Bus error|Bus error (core dumped)]", "shm_too_small", engine=None),
    Form("signaled to shutdown with signal 7", "shm_too_small", engine=None),
    Form("unhandled system error", sign="nccl_error", engine=None),
)

FORMS = (*_HEADERS, *_ACCOUNTING, *_FRAMES, *_FAILURES)

# These depend on where a line or a number ends, so they are matched before squeezing.
KILLED = Form("Killed", _KILLED, engine=None)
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
