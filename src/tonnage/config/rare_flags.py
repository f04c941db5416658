"""The flags of vLLM that Tonnage does not act on, and that belong to its clusters, kernels and experiments.

They are rare in the flag table's sense: a prefix names one of them only if it fits no common flag.
"""

# ruff: noqa: RUF009 (the calls in the table return dataclass fields)

from dataclasses import dataclass
from functools import partial
from typing import Any

from tonnage.config import flag_table
from tonnage.config.flag_values import media_options_without_images
from tonnage.config.unsupported_flags import REPLICAS

refused = partial(flag_table.refused, rare=True)
lacking = partial(flag_table.lacking, rare=True)
ignored = partial(flag_table.ignored, rare=True)

_ONE_HEAD = "for several machines, start one server with --distributed-executor-backend ray"
_WHOLE_MODEL = "each server runs the whole model, from text to text"
_HTTP = "Tonnage serves HTTP only"
_NO_PLUGINS = "Tonnage loads no code from outside"
_NO_EXTRAS = "replies carry text, token ids and logprobs only"
_FIXED = "a server keeps the weights and the process that it started with"


@dataclass(kw_only=True)
class RareRefusedArgs:
    """Flags that are errors, because the server would not do what the launch line expects of it."""

    data_parallel_size_local: Any = refused(REPLICAS, "-dpl", harmless=("1",))
    data_parallel_rank: Any = refused(REPLICAS, "-dpn", harmless=("0",))
    data_parallel_start_rank: Any = refused(REPLICAS, "-dpr", harmless=("0",))
    data_parallel_external_lb: Any = refused(REPLICAS, "-dpe", takes="nothing")
    data_parallel_hybrid_lb: Any = refused(REPLICAS, "-dph", takes="nothing")
    data_parallel_multi_port_external_lb: Any = refused(REPLICAS, "-dpm", takes="nothing")
    enable_elastic_ep: Any = refused(REPLICAS, takes="nothing")
    nnodes: Any = refused(_ONE_HEAD, "-n", harmless=("1",))
    node_rank: Any = refused(_ONE_HEAD, "-r", harmless=("0",))
    headless: Any = refused(_ONE_HEAD, takes="nothing")
    headless_client_handshake_address: Any = refused(_ONE_HEAD)
    device_ids: Any = refused("choose GPUs with CUDA_VISIBLE_DEVICES", takes="several")
    ec_transfer_config: Any = refused(_WHOLE_MODEL)
    mm_encoder_only: Any = refused(_WHOLE_MODEL, takes="nothing")
    tokens_only: Any = refused(_WHOLE_MODEL, takes="nothing")
    grpc: Any = refused(_HTTP, takes="nothing")
    grpc_port: Any = refused(_HTTP)
    worker_cls: Any = refused(_NO_PLUGINS, harmless=("auto",))
    worker_extension_cls: Any = refused(_NO_PLUGINS)
    scheduler_cls: Any = refused(
        _NO_PLUGINS, harmless=("vllm.core.scheduler.scheduler", "vllm.v1.core.sched.scheduler.scheduler")
    )
    model_class_overrides: Any = refused(_NO_PLUGINS)
    io_processor_plugin: Any = refused(_NO_PLUGINS)
    ec_manager_config: Any = refused(_NO_PLUGINS)
    reasoning_parser_plugin: Any = refused("choose one of the built-in parsers with --reasoning-parser")
    tool_strict_level: Any = refused("only a forced tool call is held to its schema", harmless=("auto",))
    tool_server: Any = refused("the client runs the tools")
    anthropic_disabled_thinking_effort: Any = refused(
        "a request that disables thinking gets the effort none", harmless=("auto",)
    )
    quantization_config: Any = refused("give --quantization int8 or int4, or a quantized checkpoint")
    diffusion_config: Any = refused("Tonnage runs no diffusion models", "-dc")
    masked_token_ids: Any = refused("send logit_bias or bad_words with each request", takes="several")
    default_mm_loras: Any = refused("a request names its adapter, and all of the adapter applies")
    lora_target_modules: Any = refused("a request names its adapter, and all of the adapter applies", takes="several")
    enable_mm_embeds: Any = refused("send the images themselves", takes="nothing")
    mm_tensor_refs_config: Any = refused("send the images themselves")
    interleave_mm_strings: Any = refused(
        "images keep their places in a message only if the chat template reads a list of parts", takes="nothing"
    )
    aux_output_config: Any = refused(_NO_EXTRAS)
    enable_return_routed_experts: Any = refused(_NO_EXTRAS, takes="nothing")
    return_sampling_mask: Any = refused(_NO_EXTRAS, takes="nothing")
    enable_trace_replay: Any = refused(_NO_EXTRAS, takes="nothing")
    per_request_spec_decode_metrics: Any = refused(_NO_EXTRAS)
    weight_transfer_config: Any = refused(_FIXED)
    checkpoint_prepare_on_startup: Any = refused(_FIXED, takes="nothing")


@dataclass(kw_only=True)
class RareLackingArgs:
    """Flags of features that Tonnage lacks. Replies are the same without them, but for rounding."""

    decode_context_parallel_size: Any = lacking("context parallelism", "-dcp", harmless=("1",))
    prefill_context_parallel_size: Any = lacking("context parallelism", "-pcp", harmless=("1",))
    enable_eplb: Any = lacking("expert parallelism", takes="nothing")
    eplb_config: Any = lacking("expert parallelism")
    enable_fault_tolerance: Any = lacking("recovery from a failed rank", takes="nothing")
    fault_tolerance_config: Any = lacking("recovery from a failed rank")
    numa_bind: Any = lacking("NUMA binding", takes="nothing")
    numa_bind_cpus: Any = lacking("NUMA binding", takes="several")
    numa_bind_nodes: Any = lacking("NUMA binding", takes="several")
    offload_params: Any = lacking("a choice of the weights to offload", takes="several")
    offload_group_size: Any = lacking("a choice of the weights to offload", harmless=("0",))
    sleep_mode_backend: Any = lacking("sleep mode")
    sleep_mode_offload_cudagraph: Any = lacking("sleep mode", takes="nothing")
    sleep_preserve_parameter_names: Any = lacking("sleep mode", takes="several")
    enable_nccl_comm_suspend: Any = lacking("sleep mode", takes="nothing")
    kv_events_config: Any = lacking("cache events")
    ec_events_config: Any = lacking("cache events")
    media_io_kwargs: Any = lacking("video or audio in a chat", read=media_options_without_images)
    video_pruning_method: Any = lacking("video or audio in a chat")
    video_pruning_rate: Any = lacking("video or audio in a chat")
    trust_request_mm_kwargs: Any = lacking("image options in a request", takes="nothing")
    mm_encoder_attn_dtype: Any = lacking("fp8 attention in the image encoder")
    mm_encoder_fp8_scale_path: Any = lacking("fp8 attention in the image encoder")
    mm_encoder_fp8_scale_save_margin: Any = lacking("fp8 attention in the image encoder")
    mm_encoder_fp8_scale_save_path: Any = lacking("fp8 attention in the image encoder")
    enable_lora_embedding_modules: Any = lacking("adapters on embeddings or towers", takes="nothing")
    enable_tower_connector_lora: Any = lacking("adapters on embeddings or towers", takes="nothing")
    enable_scale_out: Any = lacking("the scale-out routes", takes="nothing")
    cohere_format: Any = lacking("Cohere's protocol")
    cohere_is_reasoning_model: Any = lacking("Cohere's protocol", takes="nothing")
    fingerprint_mode: Any = lacking("system fingerprints")
    fingerprint_value: Any = lacking("system fingerprints")
    enable_ssl_refresh: Any = lacking("reloading of TLS certificates", takes="nothing")
    enable_offline_docs: Any = lacking("an offline /docs page", takes="nothing")
    enable_log_outputs: Any = lacking("a log of replies", takes="nothing")
    enable_log_deltas: Any = lacking("a log of replies", takes="nothing")
    collect_detailed_traces: Any = lacking("OpenTelemetry traces", takes="several")
    profiler_config: Any = lacking("a profiler")
    ray_workers_use_nsight: Any = lacking("a profiler", takes="nothing")
    enable_layerwise_nvtx_tracing: Any = lacking("a profiler", takes="nothing")
    enable_logging_iteration_details: Any = lacking("a profiler", takes="nothing")
    custom_histogram_buckets: Any = lacking("optional metrics")
    cudagraph_metrics: Any = lacking("optional metrics", takes="nothing")
    enable_mfu_metrics: Any = lacking("optional metrics", takes="nothing")
    kv_cache_metrics: Any = lacking("optional metrics", takes="nothing")
    kv_cache_metrics_sample: Any = lacking("optional metrics")
    show_hidden_metrics_for_version: Any = lacking("optional metrics")


@dataclass(kw_only=True)
class RareIgnoredArgs:
    """Flags that tune vLLM's own machinery."""

    # Ranks, and what passes between them.
    all2all_backend: Any = ignored()
    cp_kv_cache_interleave_size: Any = ignored()
    cpu_distributed_timeout_seconds: Any = ignored()
    data_parallel_address: Any = ignored("-dpa")
    data_parallel_backend: Any = ignored("-dpb")
    data_parallel_coordinator_startup_timeout_seconds: Any = ignored()
    data_parallel_rpc_port: Any = ignored("-dpp")
    data_parallel_supervisor_port: Any = ignored()
    dbo_decode_token_threshold: Any = ignored()
    dbo_prefill_token_threshold: Any = ignored()
    dbo_schedule: Any = ignored()
    dcp_comm_backend: Any = ignored()
    dcp_kv_cache_interleave_size: Any = ignored()
    dcp_q_replicate: Any = ignored(takes="nothing")
    disable_nccl_for_dp_synchronization: Any = ignored(takes="nothing")
    distributed_timeout_seconds: Any = ignored()
    dp_supervisor_probe_failure_threshold: Any = ignored()
    dp_supervisor_probe_interval_s: Any = ignored()
    dp_supervisor_probe_timeout_s: Any = ignored()
    dp_sync_interval: Any = ignored()
    elastic_ep_max_dp_size: Any = ignored()
    enable_batch_sharded_sampling: Any = ignored(takes="nothing")
    enable_dbo: Any = ignored(takes="nothing")
    enable_ep_weight_filter: Any = ignored(takes="nothing")
    enable_hc_sp: Any = ignored(takes="nothing")
    enable_shm_tensor_arena: Any = ignored(takes="nothing")
    expert_placement_strategy: Any = ignored()
    master_addr: Any = ignored()
    master_port: Any = ignored()
    pp_microbatch_min_tokens: Any = ignored()
    ubatch_size: Any = ignored()

    # Images.
    disable_chunked_mm_input: Any = ignored(takes="nothing")
    encoder_cache_size: Any = ignored()
    mm_device_do_normalize: Any = ignored(takes="nothing")
    mm_encoder_attn_backend: Any = ignored()
    mm_encoder_tp_mode: Any = ignored()
    mm_hasher_algorithm: Any = ignored()
    mm_ipc_gpu_memory_gb: Any = ignored()
    mm_processor_cache_type: Any = ignored()
    mm_processor_device: Any = ignored()
    mm_shm_cache_buffer_name: Any = ignored()
    mm_shm_cache_max_object_size_mb: Any = ignored()
    mm_tensor_ipc: Any = ignored()
    skip_mm_profiling: Any = ignored(takes="nothing")

    # Adapters.
    enable_mixed_moe_lora_format: Any = ignored(takes="nothing")
    enable_moe_shared_loras: Any = ignored(takes="nothing")
    fully_sharded_loras: Any = ignored(takes="nothing")
    lora_split_k_reduction: Any = ignored()
    max_expert_lora_rank: Any = ignored()
    max_lora_cls_labels: Any = ignored()
    specialize_active_lora: Any = ignored(takes="nothing")

    # Recurrent state.
    enable_mamba_cache_stochastic_rounding: Any = ignored(takes="nothing")
    enable_mamba_shared_prefix_checkpoint: Any = ignored(takes="nothing")
    gdn_prefill_backend: Any = ignored()
    kda_decode_backend: Any = ignored()
    kda_prefill_backend: Any = ignored()
    mamba_backend: Any = ignored()
    mamba_block_size: Any = ignored()
    mamba_cache_dtype: Any = ignored()
    mamba_cache_philox_rounds: Any = ignored()
    mamba_prefill_backend: Any = ignored()
    mamba_ssm_cache_dtype: Any = ignored()
    mamba_ssu_algorithm: Any = ignored()
    replayssm_buffer_len: Any = ignored()
    use_replayssm: Any = ignored(takes="nothing")

    # Loading weights.
    allow_deprecated_quantization: Any = ignored(takes="nothing")
    engram_config: Any = ignored()
    offload_backend: Any = ignored()
    offload_num_in_group: Any = ignored()
    offload_prefetch_step: Any = ignored()
    pt_load_map_location: Any = ignored()
    safetensors_prefetch_block_size: Any = ignored()
    safetensors_prefetch_num_threads: Any = ignored()
    shuffle_safetensors_files: Any = ignored(takes="nothing")

    # The scheduler and the KV cache.
    async_scheduling_depth: Any = ignored()
    cache_aware_admission_threshold: Any = ignored()
    cache_aware_admission_window: Any = ignored()
    disable_hybrid_kv_cache_manager: Any = ignored(takes="nothing")
    enable_extensible_kv_cache: Any = ignored(takes="nothing")
    kv_cache_dtype_skip_layers: Any = ignored(takes="several")
    kv_sharing_fast_prefill: Any = ignored(takes="nothing")
    long_prefill_token_threshold_adaptive: Any = ignored(takes="nothing")
    max_async_kv_loads_per_step: Any = ignored()
    max_num_inflight_kv_loads: Any = ignored()
    max_num_scheduled_tokens: Any = ignored()
    prefill_schedule_interval: Any = ignored()
    prefix_cache_retention_interval: Any = ignored()
    prefix_match_unit: Any = ignored()
    scheduler_reserve_full_isl: Any = ignored(takes="nothing")
    swa_bounded_replay: Any = ignored(takes="nothing")
    watermark: Any = ignored()

    # The HTTP server and the log.
    aggregate_engine_logging: Any = ignored(takes="nothing")
    enable_server_load_tracking: Any = ignored(takes="nothing")
    fail_on_environ_validation: Any = ignored(takes="nothing")
    h11_max_header_count: Any = ignored()
    h11_max_incomplete_event_size: Any = ignored()
    log_error_stack: Any = ignored(takes="nothing")
    renderer_num_workers: Any = ignored()
    watchdog_config: Any = ignored()

    # Kernels and compilation.
    additional_config: Any = ignored()
    enable_cumem_allocator: Any = ignored(takes="nothing")
    enable_flash_late_interaction: Any = ignored(takes="nothing")
    enable_flashinfer_autotune: Any = ignored(takes="nothing")
    ir_op_priority: Any = ignored()
    jit_monitor_mode: Any = ignored()
    jit_monitor_verbose: Any = ignored(takes="nothing")
    kernel_config: Any = ignored()
    linear_backend: Any = ignored()
    moe_backend: Any = ignored()
    monokernel: Any = ignored(takes="nothing")
    performance_mode: Any = ignored()
    sparse_indexer_topk_backend: Any = ignored()
    use_fp64_gumbel: Any = ignored(takes="nothing")

    # Flags of earlier versions. The model's config gives what those for images said.
    engine_use_ray: Any = ignored(takes="nothing")
    max_paddings: Any = ignored()
    image_input_type: Any = ignored()
    image_token_id: Any = ignored()
    image_input_shape: Any = ignored()
    image_feature_size: Any = ignored()
    mamba_cache_mode: Any = ignored()
    enable_multimodal_encoder_data_parallel: Any = ignored(takes="nothing")
    num_redundant_experts: Any = ignored()
    guided_decoding_disable_fallback: Any = ignored(takes="nothing")
    guided_decoding_disable_any_whitespace: Any = ignored(takes="nothing")
    guided_decoding_disable_additional_properties: Any = ignored(takes="nothing")
    max_prompt_adapters: Any = ignored()
    max_prompt_adapter_token: Any = ignored()
    speculative_disable_mqa_scorer: Any = ignored(takes="nothing")
    disable_logprobs_during_spec_decoding: Any = ignored(takes="nothing")
    spec_decoding_acceptance_method: Any = ignored()
    typical_acceptance_sampler_posterior_threshold: Any = ignored()
    typical_acceptance_sampler_posterior_alpha: Any = ignored()
    override_neuron_config: Any = ignored()
