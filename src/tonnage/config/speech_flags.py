"""Finds out whether a model is a speech model, and refuses the flags that cannot apply to one."""

from tonnage.config.engine_args import EngineArgs
from tonnage.config.flag_table import flag_name
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.whisper import WhisperSpec, load_whisper

_ONE_DEVICE = "runs on one device; for more throughput, start a server on each"
_NO_SPILLING = "keeps its weights and its small cache on the device"


def speech_spec(args: EngineArgs, files: ModelFiles, options: Options) -> WhisperSpec | None:
    """The spec of a speech model, after checking the flags against it; None for a model of another kind."""
    if (spec := load_whisper(files, options)) is None:
        return None
    pooling_flag = next((name for name in ("runner", "task") if getattr(args, name) != "auto"), "convert")
    for name, is_asked, reason in (
        ("tensor_parallel_size", (options.tensor_parallel_size or 1) > 1, _ONE_DEVICE),
        ("pipeline_parallel_size", (options.pipeline_parallel_size or 1) > 1, _ONE_DEVICE),
        ("distributed_executor_backend", options.on_ray, _ONE_DEVICE),
        ("quantization", options.quantization, "is not quantized; --dtype float16 halves fp32 weights"),
        ("activation_dtype", options.int8_activations, "is not quantized"),
        ("kv_cache_dtype", options.kv_cache_dtype, "keeps its cache as it is computed"),
        ("enable_lora", args.enable_lora, "takes no adapters; merge the adapter into the model"),
        ("lora_modules", args.lora_modules, "takes no adapters; merge the adapter into the model"),
        ("cpu_offload_gb", options.offload_weight_bytes, _NO_SPILLING),
        ("kv_host_bytes", args.kv_host_bytes, _NO_SPILLING),
        ("kv_disk_bytes", options.kv_disk_bytes, _NO_SPILLING),
        ("speculative_config", options.speculation, "takes no drafts"),
        (pooling_flag, options.task not in ("auto", "generate"), "does not pool"),
        ("skip_tokenizer_init", args.skip_tokenizer_init, "needs its tokenizer"),
    ):
        if is_asked:
            raise InputError(f"leave out {flag_name(name)}: a speech recognition model {reason}", name)
    return spec
