"""The engine's flags, as a flag table, and their translation into the `Options` that the planner and runner take."""

# ruff: noqa: RUF009 (the calls in the table return dataclass fields)

import argparse
import logging
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from tonnage.config import flag_values as read
from tonnage.config.environment import from_environment
from tonnage.config.flag_table import add_flags, check_flags, flag, flag_name, flags_of, parsed_values, plan_flag
from tonnage.config.rare_flags import RareIgnoredArgs, RareLackingArgs, RareRefusedArgs
from tonnage.config.speculation import METHODS, read_speculation, speculative_method
from tonnage.config.unsupported_flags import IgnoredArgs, RefusedArgs
from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import MAX_IMAGE_PIXELS, DraftModel, FloatType, KvType, Options, Speculation
from tonnage.core.sizes import GIB
from tonnage.models.peft import stated_rank
from tonnage.text.parsers.reasoning import REASONING_FORMATS

logger = logging.getLogger("tonnage")

# Unless flags say otherwise: slots for the listed adapters, up to so many, each of their rank or at least of this one.
_DEFAULT_MAX_SLOTS, _DEFAULT_LORA_RANK = 8, 16
_FLOATS: dict[str, FloatType] = {
    "bfloat16": "bf16",
    "bf16": "bf16",
    "float16": "fp16",
    "fp16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "fp32": "fp32",
    "float": "fp32",
}
_KV_TYPES: dict[str, KvType] = {"fp8": "fp8_e4m3", "fp8_e4m3": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2", "int8": "int8"}
_KV_TYPES.update(_FLOATS)
_LOAD_FORMATS: dict[str, Literal["auto", "safetensors", "mistral", "gguf"]] = {
    "auto": "auto",
    "safetensors": "safetensors",
    "hf": "safetensors",
    "mistral": "mistral",
    "gguf": "gguf",
    "dummy": "auto",
    # vLLM's other readers of the same files.
    "fastsafetensors": "safetensors",
    "instanttensor": "safetensors",
    "runai_streamer": "safetensors",
}
_SECTIONS = {
    "model": "model",
    "runner": "pooling",
    "enable_lora": "adapters",
    "device": "device",
    "max_model_len": "memory",
    "tensor_parallel_size": "several devices",
    "max_num_seqs": "scheduling",
    "speculative_config": "speculative decoding",
    "limit_mm_per_prompt": "images",
    "seed": "sampling and chat",
    "disable_log_stats": "statistics",
}
_TASKS: dict[str, Literal["generate", "pool", "embed", "classify"]] = {
    "generate": "generate",
    "transcription": "generate",
    "embed": "embed",
    "embedding": "embed",
    "classify": "classify",
    "score": "pool",
}


@dataclass
class EngineArgs(RareIgnoredArgs, RareLackingArgs, RareRefusedArgs, IgnoredArgs, RefusedArgs):
    """The engine's settings: one field per flag, with vLLM's names and meanings.

    Values are checked on construction and again on use; None selects the default.
    """

    model: str = plan_flag(read.text, None, "a Hugging Face id, a folder, a GGUF file, or ID:Q4_K_M")
    tokenizer: str = flag(read.text, None, "take the tokenizer from another model or folder")
    tokenizer_mode: str = flag(read.one_of("auto", "hf", "slow", "mistral"), "auto", "hf, or mistral for its own files")
    skip_tokenizer_init: bool = flag(read.switch, False, "load no tokenizer: token ids in, token ids out")
    trust_remote_code: bool = flag(read.switch, False, "accepted; Tonnage never runs a model's own code")
    revision: str | None = plan_flag(read.text, None, "a branch, tag or commit on the Hub")
    tokenizer_revision: str | None = flag(read.text, None, "the same for the tokenizer")
    download_dir: str | None = plan_flag(
        read.text, None, "where downloads go, in place of the Hugging Face cache", metavar="DIR"
    )
    hf_token: str | bool | None = plan_flag(read.token, None, "for gated and private models; HF_TOKEN sets it too")
    served_model_name: list[str] | None = flag(read.names, None, "names that the server answers to")
    config_format: Literal["auto", "hf", "mistral"] = plan_flag(
        read.one_of("auto", "hf", "mistral"), "auto", "hf reads config.json, and mistral params.json"
    )
    load_format: str = flag(read.one_of(*_LOAD_FORMATS), "auto", "safetensors, mistral, gguf; dummy is random")
    quantization: str | None = plan_flag(
        read.optional_word, None, "int8 or int4, while loading; or the checkpoint's", "-q"
    )
    activation_dtype: str = flag(
        read.one_of("auto", "int8"), "auto", "int8 speeds up 4-bit weights on a CPU, and changes results a little"
    )
    dtype: str = plan_flag(read.one_of("auto", *_FLOATS), "auto", "bfloat16, float16 or float32")
    hf_config_path: str | None = plan_flag(read.text, None, "take config.json from another model or folder")
    hf_overrides: dict[str, Any] | None = plan_flag(read.json_object, None, "values to merge into config.json")
    rope_scaling: dict[str, Any] | None = plan_flag(read.json_object, None, "replace rope_scaling in config.json")
    rope_theta: float | None = plan_flag(read.number, None, "replace rope_theta in config.json")
    disable_sliding_window: bool = plan_flag(read.switch, False, "cut the context to the model's sliding window")

    runner: str = plan_flag(
        read.one_of("auto", "generate", "pooling"), "auto", "generate text, or pool: embed and classify"
    )
    convert: str = plan_flag(
        read.one_of("auto", "none", "embed", "classify"), "auto", "pool with no head, or a classifier"
    )
    task: str = plan_flag(read.one_of("auto", *_TASKS), "auto", "the older form of --runner and --convert")
    pooler_config: dict[str, Any] | None = plan_flag(read.json_object, None, 'how to pool: {"pooling_type": "MEAN"}')
    override_pooler_config: dict[str, Any] | None = plan_flag(
        read.json_object, None, "the older name of --pooler-config"
    )

    enable_lora: bool = plan_flag(read.switch, False, "plan for LoRA adapters")
    lora_modules: list[LoRARequest] | None = plan_flag(read.adapters, None, "adapters to serve under these names")
    max_loras: int | None = plan_flag(read.size, None, "most adapters in one step (those listed, up to 8)")
    max_lora_rank: int | None = plan_flag(read.positive_size, None, "their highest rank (16, or that of those listed)")

    device: Literal["auto", "cpu", "cuda"] = plan_flag(
        read.one_of("auto", "cpu", "cuda"), "auto", "cpu or cuda; auto takes an NVIDIA GPU if there is one"
    )
    enforce_eager: bool = plan_flag(read.switch, False, "capture no CUDA graphs")

    max_model_len: int | str | None = plan_flag(
        read.context_length, None, "prompt plus output; auto: what needs no spill"
    )
    memory_limit: int | str | None = plan_flag(read.size, None, "peak memory of the whole process, like 4GiB")
    gpu_memory_utilization: float | None = plan_flag(
        read.fraction, None, "share of the device's memory to use; of RAM, on a CPU", "--device-memory-utilization"
    )
    gpu_memory_limit: int | str | None = plan_flag(read.size, None, "peak memory on each GPU, like 10GiB")
    kv_cache_memory_bytes: int | str | None = plan_flag(read.size, None, "fix the size of the device's KV pool")
    kv_cache_dtype: str = plan_flag(
        read.one_of("auto", *_KV_TYPES), "auto", "fp8, fp8_e5m2 and int8 halve the KV cache"
    )
    kv_host_bytes: int | str | None = plan_flag(read.size, None, "KV tier in host RAM, between the pool and the disk")
    swap_space: float | None = plan_flag(read.number, None, "--kv-host-bytes, in GiB")
    kv_offloading_size: float | None = plan_flag(read.number, None, "--kv-host-bytes, in GiB")
    kv_disk_bytes: int | str | None = plan_flag(read.size, None, "KV tier on disk; 0 turns it off")
    kv_disk_dir: str | None = plan_flag(
        read.text, None, "folder for the disk tier, in place of the user's cache folder", metavar="DIR"
    )
    cpu_offload_gb: float = plan_flag(read.number, 0, "GiB of weights to stream from the next tier")
    cpu_offload_params: list[str] | None = plan_flag(
        read.names, None, "`experts` makes --cpu-offload-gb take routed experts, not whole layers", rare=True
    )
    enable_prefix_caching: bool = flag(read.switch, True, "reuse the KV of prompts that begin alike")

    tensor_parallel_size: int | None = plan_flag(read.positive_size, None, "devices that share each layer", "-tp")
    pipeline_parallel_size: int | None = plan_flag(
        read.positive_size, None, "stages that the layers are cut into", "-pp"
    )
    distributed_executor_backend: str = flag(
        read.one_of("mp", "uni", "ray"), "mp", "mp runs ranks as child processes, and ray on an existing Ray cluster"
    )

    max_num_seqs: int = plan_flag(read.positive_size, 256, "most sequences in one step; it reserves nothing")
    max_num_active_seqs: int | None = plan_flag(read.positive_size, None, "a second bound on the same", rare=True)
    max_num_batched_tokens: int | None = plan_flag(read.positive_size, None, "most tokens in one step")
    long_prefill_token_threshold: int = flag(read.size, 0, "most tokens of one prompt in a step that others want too")
    max_num_queued_reqs: int = flag(read.positive_size, 4096, "most sequences waiting or running")
    max_num_queued_tokens: int | None = flag(read.positive_size, None, "most prompt tokens waiting for their prefill")
    scheduling_policy: str = flag(read.one_of("fcfs", "priority"), "fcfs", "fcfs or priority")

    speculative_config: dict[str, Any] | None = plan_flag(
        read.json_object, None, 'draft with {"model": ID}, or {"method": "ngram", "num_speculative_tokens": 7}', "-sc"
    )
    spec_method: str | None = plan_flag(read.optional_word, None, "sets its key method", rare=True)
    speculative_model: str | None = plan_flag(read.text, None, "sets its key model", "--spec-model")
    num_speculative_tokens: int | None = plan_flag(read.integer, None, "sets that key", "--spec-tokens")
    ngram_prompt_lookup_max: int | None = flag(read.integer, None, "sets its key prompt_lookup_max")
    ngram_prompt_lookup_min: int | None = flag(read.integer, None, "sets its key prompt_lookup_min")

    limit_mm_per_prompt: dict[str, int] | None = plan_flag(
        read.media_limits, None, 'most images in a prompt: {"image": 2}'
    )
    language_model_only: bool = plan_flag(read.switch, False, "take no images, and leave the image encoder unloaded")
    mm_processor_kwargs: dict[str, Any] | None = plan_flag(
        read.json_object, None, 'how images are cut: {"num_crops": 4}'
    )
    max_image_pixels: int = plan_flag(
        read.positive_size, MAX_IMAGE_PIXELS, "of an image; the plan has room to decode one"
    )
    allowed_media_domains: list[str] | None = flag(read.names, None, "fetch images from these hosts only, even private")
    allowed_local_media_path: str | None = flag(read.text, None, "the folder that file: URLs may name", metavar="DIR")

    seed: int | None = flag(read.integer, None, "seeds the requests that bring no seed (from the system; 0 in LLM)")
    max_logprobs: int = flag(read.count_or_all, 20, "most alternatives that a request may ask for; -1 for any")
    generation_config: str = flag(read.text, "auto", "sampling defaults: auto is the model's, vllm none; or a folder")
    override_generation_config: dict[str, Any] | None = flag(read.json_object, None, "replace some sampling defaults")
    chat_template: str | None = flag(read.text, None, "a Jinja file, or the template itself", metavar="FILE")
    chat_template_content_format: Literal["auto", "string", "openai"] = flag(
        read.one_of("auto", "string", "openai"), "auto", "give the template a string, or openai's list of parts"
    )
    allow_control_tokens_in_messages: bool = flag(
        read.switch, False, "read text like <|im_start|> in a message as that token, as vLLM does"
    )
    reasoning_parser: str | None = flag(
        read.optional_one_of("auto", *REASONING_FORMATS),
        None,
        f"set reasoning apart from the answer: auto, {', '.join(REASONING_FORMATS)}",
        metavar="NAME",
    )
    reasoning_config: dict[str, str] | None = flag(
        read.reasoning,
        None,
        'what closes reasoning at thinking_token_budget: {"reasoning_end_str": "Enough.</think>"}',
        rare=True,
    )
    structured_outputs_config: dict[str, Any] | None = flag(
        read.structured_outputs, None, 'another place for the reasoning parser: {"reasoning_parser": "qwen3"}'
    )

    disable_log_stats: bool = flag(read.switch, False, "log no line of throughput and cache use while serving")

    def __post_init__(self) -> None:
        check_flags(self)
        read_speculation(self._speculative_keys(), self.model)
        if self.model is None:
            raise InputError("name a model: a Hugging Face id, like HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
        self.tokenizer = self.tokenizer or self.model
        self._take_reasoning_parser()
        self._refuse_kv_scales()
        self._refuse_mixed_kv_types()
        for module in self.lora_modules or ():
            if module.name in self.model_names:
                message = f"--lora-modules: {module.name!r} is the model's own name; choose another"
                raise InputError(message, "lora_modules")

    @property
    def model_names(self) -> list[str]:
        """Those that the server answers to; replies carry the first."""
        return self.served_model_name or [self.model]

    @property
    def uses_model_tokenizer(self) -> bool:
        """Whether the tokenizer comes from the model's own files, at the model's revision."""
        return self.tokenizer == self.model and self.tokenizer_revision is None

    @property
    def speculation(self) -> Speculation | DraftModel | None:
        settings = read_speculation(self._speculative_keys(), self.model)
        if isinstance(settings, DraftModel):
            return replace(settings, download_dir=self.download_dir, hf_token=self.hf_token)
        return settings

    def open_files(self, name: str, revision: str | None = None) -> ModelFiles:
        return ModelFiles.open(name, revision=revision, download_dir=self.download_dir, token=self.hf_token)

    def open_model(self) -> ModelFiles:
        files = self.open_files(self.model, self.revision)
        if self.hf_config_path:
            files.config_files = self.open_files(self.hf_config_path)
        return files

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_flags(cls, parser, _SECTIONS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**parsed_values(cls, args))

    def to_options(self) -> Options:
        """What the planner and the runner need. This is also where the warnings about ignored flags are logged."""
        self.__post_init__()
        self._warn_of_ignored_flags()
        checked: Any = self  # sizes are now integers, whatever form they came in
        host_gib = self.kv_offloading_size if self.kv_offloading_size is not None else self.swap_space
        pool_gib = from_environment("VLLM_CPU_KVCACHE_SPACE", read.number) or None
        modules = self.lora_modules or []
        slots = self.max_loras or min(_DEFAULT_MAX_SLOTS, len(modules)) or 1
        ranks = (stated_rank(self.open_files(module.path)) for module in modules)
        backend: Any = from_environment("TONNAGE_BACKEND", read.one_of("cpu", "reference")) or "cpu"
        engine_loop: Any = from_environment("TONNAGE_ENGINE_LOOP", read.one_of("auto", "thread", "process")) or "auto"
        return Options(
            dtype=_FLOATS.get(self.dtype),
            kv_cache_dtype=_KV_TYPES.get(self.kv_cache_dtype),
            hf_overrides=self._config_overrides(),
            disable_sliding_window=self.disable_sliding_window,
            config_format=self.config_format,
            load_format=_LOAD_FORMATS[self.load_format],
            quantization=self.quantization,
            int8_activations=self.activation_dtype == "int8",
            task=self._task(),
            pooler_config=(self.override_pooler_config or {}) | (self.pooler_config or {}),
            dummy_weights=self.load_format == "dummy",
            max_model_len=checked.max_model_len,
            allow_long_max_model_len=bool(from_environment("VLLM_ALLOW_LONG_MAX_MODEL_LEN", read.switch)),
            max_num_seqs=min(self.max_num_seqs, self.max_num_active_seqs or self.max_num_seqs),
            max_num_batched_tokens=self.max_num_batched_tokens,
            long_prefill_token_threshold=self.long_prefill_token_threshold,
            enable_prefix_caching=self.enable_prefix_caching,
            speculation=self.speculation,
            max_loras=slots if self.enable_lora or modules else 0,
            max_lora_rank=self.max_lora_rank or max([_DEFAULT_LORA_RANK, *ranks]),
            language_model_only=self.language_model_only or not self.max_images,
            mm_processor_kwargs=self.mm_processor_kwargs or {},
            max_image_pixels=self.max_image_pixels,
            memory_limit=checked.memory_limit,
            gpu_memory_utilization=self.gpu_memory_utilization,
            gpu_memory_limit=checked.gpu_memory_limit,
            kv_cache_memory_bytes=_bytes_or_gib(checked.kv_cache_memory_bytes, pool_gib),
            kv_host_bytes=_bytes_or_gib(checked.kv_host_bytes, host_gib),
            kv_disk_bytes=checked.kv_disk_bytes,
            kv_disk_dir=self.kv_disk_dir and os.path.expanduser(self.kv_disk_dir),
            offload_weight_bytes=int(self.cpu_offload_gb * GIB),
            offload_only_experts=any(map(_names_experts, self.cpu_offload_params or ())),
            tensor_parallel_size=self.tensor_parallel_size,
            pipeline_parallel_size=self.pipeline_parallel_size,
            on_ray=self.distributed_executor_backend == "ray",
            enforce_eager=self.enforce_eager,
            engine_loop=engine_loop,
            device="cpu" if backend == "reference" else self.device,
            backend=backend,
        )

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", 999)  # as in vLLM

    @property
    def image_fetch_seconds(self) -> float:
        return from_environment("VLLM_IMAGE_FETCH_TIMEOUT", read.number) or 15

    def _take_reasoning_parser(self) -> None:
        """As in vLLM, --reasoning-parser beats the one in another flag's JSON."""
        for name in ("structured_outputs_config", "reasoning_config"):
            if not self.reasoning_parser and (parser := (getattr(self, name) or {}).get("reasoning_parser")):
                self.reasoning_parser = flags_of(self)["reasoning_parser"].check(name, parser)

    def _refuse_kv_scales(self) -> None:
        """These flags mean something only for an fp8 KV cache, whose scales Tonnage takes from the checkpoint."""
        if not self.kv_cache_dtype.startswith("fp8"):
            return
        for name in ("quantization_param_path", "calculate_kv_scales"):
            if flags_of(self)[name].asks_for_something(getattr(self, name)):
                fix = "remove the flag, or use --kv-cache-dtype int8, which scales each vector"
                raise InputError(
                    f"{flag_name(name)} is not supported: an fp8 KV cache takes the checkpoint's scales; {fix}", name
                )

    def _refuse_mixed_kv_types(self) -> None:
        name = "kv_cache_dtype_skip_layers"
        is_quantized = self.kv_cache_dtype not in ("auto", *_FLOATS)
        if is_quantized and flags_of(self)[name].asks_for_something(self.kv_cache_dtype_skip_layers):
            fix = "remove the flag, or --kv-cache-dtype"
            raise InputError(f"{flag_name(name)} is not supported: all layers' caches have one type; {fix}", name)

    def _speculative_keys(self) -> dict[str, Any]:
        """--speculative-config, with the keys that flags of their own set. Those count only beside a method."""
        config, model = self.speculative_config or {}, self.speculative_model or None
        if not (config or model or self.spec_method):
            return {}
        by_flag = {
            "method": self.spec_method,
            "model": model,
            "num_speculative_tokens": self.num_speculative_tokens,
            "prompt_lookup_max": self.ngram_prompt_lookup_max,
            "prompt_lookup_min": self.ngram_prompt_lookup_min,
        }
        return {key: value for key, value in (*config.items(), *by_flag.items()) if value is not None}

    def _task(self) -> Literal["auto", "generate", "pool", "embed", "classify"]:
        choices = {"runner": self.runner, "convert": self.convert, "task": self.task}
        given = {name: value for name, value in choices.items() if value != "auto"}
        asked = {_TASKS.get(value, "pool") for value in given.values() if value != "none"}
        if len(asked - {"pool"}) > 1 or {"generate", "pool"} <= asked:
            flags = " and ".join(f"{flag_name(name)} {value}" for name, value in given.items())
            raise InputError(f"{flags} ask for different things: give one of them", "runner")
        return next(iter(asked - {"pool"} or asked), "auto")

    def _config_overrides(self) -> dict[str, Any]:
        rope = {"rope_scaling": self.rope_scaling, "rope_theta": self.rope_theta}
        return (self.hf_overrides or {}) | {key: value for key, value in rope.items() if value is not None}

    def _warn_of_ignored_flags(self) -> None:
        tuning, by_feature = [], defaultdict[str, list[str]](list)
        for name, entry in flags_of(self).items():
            if entry.status == "ignored" and entry.asks_for_something(getattr(self, name)):
                tuning.append(flag_name(name))
            elif entry.status == "lacking" and entry.asks_for_something(getattr(self, name)):
                by_feature[entry.reason].append(flag_name(name))
        if not all(map(_names_experts, self.cpu_offload_params or ())):
            by_feature["a choice of the weights to offload besides `experts`"].append("--cpu-offload-params")
        if tuning:
            logger.warning("Ignoring flags that tune vLLM's own machinery: %s", ", ".join(tuning))
        for feature, names in by_feature.items():
            logger.warning("Going on without %s, which Tonnage lacks: %s", feature, ", ".join(names))
        if (method := speculative_method(self._speculative_keys(), self.model)) not in (None, *METHODS):
            logger.warning(
                "Going on without speculative decoding, as Tonnage lacks the method %.40r; only the speed differs. "
                "The methods that it has are ngram and draft_model",
                method,
            )


@dataclass
class AsyncEngineArgs(EngineArgs):
    """`EngineArgs` for `AsyncLLMEngine`."""

    enable_log_requests: bool = False  # the server has this flag; it is a field here because wrappers pass it


REFUSED_FLAGS = frozenset(name for name, entry in flags_of(EngineArgs).items() if entry.status == "refused")


def _names_experts(parameter: str) -> bool:
    """vLLM matches whole segments of a parameter's name, as in `mlp.experts` or `experts.w2_weight`."""
    return "experts" in parameter.split(".")


def _bytes_or_gib(count_bytes: int | None, count_gib: float | None) -> int | None:
    return count_bytes if count_bytes is not None or count_gib is None else int(count_gib * GIB)
