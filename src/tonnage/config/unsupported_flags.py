"""vLLM's common flags, old and new, that Tonnage does not act on. `rare_flags.py` has the others.

Wrappers look for them by name, so each is a field.
"""

# ruff: noqa: RUF009 (the calls in the table return dataclass fields)

from dataclasses import dataclass
from typing import Any

from tonnage.config.flag_table import ignored, lacking, refused
from tonnage.config.flag_values import local_kv_connector

REPLICAS = "start one server for each replica, behind a load balancer"
_LORA = "Tonnage runs plain LoRA adapters only; merge this one into the model"


@dataclass(kw_only=True)
class RefusedArgs:
    """vLLM's flags that are errors here, because ignoring one would change the results."""

    data_parallel_size: Any = refused(REPLICAS, "-dp", harmless=("1",))
    logprobs_mode: Any = refused("logprobs are the model's own, before sampling", harmless=("raw_logprobs",))
    logits_processors: Any = refused("use logit_bias, allowed_token_ids or bad_words", takes="several")
    logits_processor_pattern: Any = refused("use logit_bias, allowed_token_ids or bad_words")
    enable_prompt_embeds: Any = refused("prompts are text or token ids", takes="nothing")
    enable_lora_bias: Any = refused(_LORA, takes="nothing")
    long_lora_scaling_factors: Any = refused(_LORA)
    qlora_adapter_name_or_path: Any = refused(_LORA)
    enable_prompt_adapter: Any = refused(_LORA, takes="nothing")
    prompt_adapters: Any = refused(_LORA, takes="several")
    tool_parser_plugin: Any = refused("choose one of the built-in parsers with --tool-call-parser")
    watermark_config: Any = refused("replies carry no watermark")
    reasoning_effort_map: Any = refused("send the template's own value as reasoning_effort")
    max_tokenize_tokens: Any = refused("the reserve for requests bounds /tokenize")
    enable_per_request_metrics: Any = refused("read the times from /metrics", takes="nothing")
    middleware: Any = refused("put a proxy in front of the server")


@dataclass(kw_only=True)
class IgnoredArgs:
    """vLLM's flags that are accepted and ignored: they tune its own machinery, or a feature that changes no reply."""

    block_size: Any = ignored()
    num_gpu_blocks_override: Any = ignored()
    compilation_config: Any = ignored("-cc")
    optimization_level: Any = ignored("-O")
    attention_backend: Any = ignored()
    attention_config: Any = ignored("-ac")
    model_impl: Any = ignored()
    code_revision: Any = ignored()
    max_parallel_loading_workers: Any = ignored()
    safetensors_load_strategy: Any = ignored()
    model_loader_extra_config: Any = ignored()
    kv_offloading_backend: Any = ignored()
    kv_transfer_config: Any = lacking("KV connectors", read=local_kv_connector)
    prefix_caching_hash_algo: Any = ignored()
    max_num_partial_prefills: Any = ignored()
    max_long_partial_prefills: Any = ignored()
    max_seq_len_to_capture: Any = ignored()
    max_context_len_to_capture: Any = ignored()
    max_cudagraph_capture_size: Any = ignored()
    cudagraph_capture_sizes: Any = ignored(takes="several")
    cuda_graph_sizes: Any = ignored(takes="several")
    num_scheduler_steps: Any = ignored()
    scheduler_delay_factor: Any = ignored()
    num_lookahead_slots: Any = ignored()
    preemption_mode: Any = ignored()
    stream_interval: Any = ignored()
    api_server_count: Any = lacking("several API server processes", "-asc", harmless=("1",))
    tokenizer_pool_size: Any = ignored()
    tokenizer_pool_type: Any = ignored()
    tokenizer_pool_extra_config: Any = ignored()
    speculative_draft_tensor_parallel_size: Any = ignored()
    speculative_max_model_len: Any = ignored()
    speculative_disable_by_batch_size: Any = ignored()
    speculative_model_quantization: Any = ignored()
    quantization_param_path: Any = ignored()
    guided_decoding_backend: Any = ignored()
    mm_processor_cache_gb: Any = ignored()
    max_cpu_loras: Any = ignored()
    lora_dtype: Any = ignored()
    lora_extra_vocab_size: Any = ignored()
    otlp_traces_endpoint: Any = lacking("OpenTelemetry traces")
    ignore_patterns: Any = ignored(takes="several")
    enable_chunked_prefill: Any = ignored(takes="nothing")
    async_scheduling: Any = ignored(takes="nothing")
    disable_custom_all_reduce: Any = ignored(takes="nothing")
    enable_expert_parallel: Any = lacking("expert parallelism", "-ep", takes="nothing")
    enable_sleep_mode: Any = lacking("sleep mode", takes="nothing")
    disable_cascade_attn: Any = ignored(takes="nothing")
    disable_async_output_proc: Any = ignored(takes="nothing")
    disable_frontend_multiprocessing: Any = ignored(takes="nothing")
    multi_step_stream_outputs: Any = ignored(takes="nothing")
    use_v2_block_manager: Any = ignored(takes="nothing")
    worker_use_ray: Any = ignored(takes="nothing")
    use_tqdm_on_load: Any = ignored(takes="nothing")
    calculate_kv_scales: Any = ignored(takes="nothing")
    enable_reasoning: Any = ignored(takes="nothing")
    disable_mm_preprocessor_cache: Any = ignored(takes="nothing")
    disable_log_requests: Any = ignored(takes="nothing")
