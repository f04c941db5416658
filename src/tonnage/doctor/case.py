"""All that is known about one failure: from its log, the user's flags and the model's config."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

from tonnage.core.errors import InputError
from tonnage.core.sizes import GIB, KIB, parse_size
from tonnage.doctor.launch import Launch
from tonnage.doctor.log.patterns import EARLIEST, LATEST, Version
from tonnage.doctor.log.runs import WRAPPERS, Run
from tonnage.models.estimate import PlanningSpec
from tonnage.planner.hardware.detect import Gpu
from tonnage.spec.sublayers.mixers import Attention, LatentAttention, PagedMixer
from tonnage.spec.weights.tensors import Matrix

_BLOCK_TOKENS = 16  # vLLM's default
_LARGEST_GPU_GIB = 288
_MAX_TOKEN_GIB = 800 * KIB / GIB  # of cache on one GPU: Llama 2 13B's, which has a KV head for every head
# Without the model's config, its name is the only clue.
_MULTIMODAL = re.compile(
    r"vision|[-_.]vl\b|[-_.]vl[-_]|vlm|llava|pixtral|omni|internvl|paligemma|idefics|molmo|minicpm-[vo]|glm-?4v|"
    r"gemma-3-(4|12|27)b|mistral-small-3\.[12]",
    re.IGNORECASE,
)
_QUANTIZED = re.compile(r"gptq|awq|fp[48]|int[48]|[48]-?bit|w[48]a\d|bnb|gguf|gpt-oss", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    """One failure, with the figures that the log, the flags and the config give. Sizes are in GiB, for one rank."""

    run: Run
    kind: str
    stated: dict[str, float]  # by the failure's own message
    engine: str | None
    model: str | None
    launch: Launch | None
    described: PlanningSpec | None
    gpu: Gpu | None
    gpu_count: int | None

    def figure(self, name: str) -> float | None:
        """From the failure's message, or else from the rest of the log, or else from the engine's flags."""
        if (value := self.stated.get(name, self.run.figures.get(name))) is not None:
            return value
        text = self.run.settings.get(name, "")
        try:
            return float(text) if re.fullmatch(r"\d{0,12}\.\d{1,12}", text) else parse_size(text)
        except InputError:
            return None

    def int_figure(self, name: str, default: int = 0) -> int:
        return max(0, int(self.figure(name) or default))

    def has(self, sign: str) -> bool:
        return sign in self.run.signs

    def is_on(self, setting: str) -> bool:
        return self.run.settings.get(setting) == "True"

    @property
    def wrapper(self) -> str | None:
        """The program that started vLLM, if `tonnage as-vllm` runs it."""
        command = self.run.settings.get("wrapper_command", "")
        return next((name for name in WRAPPERS if self.has(name) or command.startswith(name)), None)

    @property
    def is_oom(self) -> bool:
        """An allocation failed, as opposed to a check of the engine's own."""
        return self.kind.startswith("oom_")

    @property
    def is_cache_too_small(self) -> bool:
        return self.kind in ("context_exceeds_kv", "no_memory_for_cache_blocks")

    @property
    def requested_tokens(self) -> int:
        """By a request that was refused for its length."""
        return self.int_figure("requested") or self.int_figure("prompt") + self.int_figure("output")

    # vLLM's version, and what follows from it.

    @cached_property
    def versions(self) -> tuple[Version, Version]:
        """The earliest that it can be, and the first that it cannot."""
        numbers = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", self.run.settings.get("version", ""))
        if numbers and (exact := tuple(int(part or 0) for part in numbers.groups())) >= (0, 2):  # 0.1.dev is any build
            return exact, (*exact, 1)
        since = max((pattern.since for pattern in self.run.patterns), default=EARLIEST)
        before = min((pattern.before for pattern in self.run.patterns), default=LATEST)
        before = min(before, (0, 11) if self.has("v0") else LATEST)
        return (since if since < before else EARLIEST), before

    def may_have(self, since: Version) -> bool:
        return self.versions[1] > since

    def surely_has(self, since: Version) -> bool:
        return self.versions[0] >= since

    @property
    def is_v0(self) -> bool:
        return self.has("v0") or (not self.has("v1") and not self.may_have((0, 8)))

    @property
    def on_cpu(self) -> bool:
        return self.has("cpu") or self.run.settings.get("device") == "cpu"

    @property
    def takes_what_is_free(self) -> bool:
        """From 0.35 the cache grows into whatever warm-up leaves."""
        return self.has("extensible") or self.surely_has((0, 35))

    @property
    def utilization(self) -> float:
        default = 1.0 if self.takes_what_is_free else 0.92 if self.surely_has((0, 20)) else 0.9
        return self.given_utilization or default

    @property
    def given_utilization(self) -> float | None:
        """From the log, or else from the prose around it. Of several that failed, the one that came nearest."""
        if (stated := self.figure("utilization")) and 0 < stated <= 1:
            return stated
        wants_less = self.is_oom or self.kind == "free_memory_below_utilization"
        return (min if wants_less else max)(self.run.mentions("utilization"), default=None)

    @property
    def tried_utilizations(self) -> list[float]:
        return [self.utilization, *self.run.mentions("utilization")]

    @property
    def is_chunked(self) -> bool:
        """V0 profiles a whole context in one piece, but from 0.5.3 not one of over 32K tokens of text."""
        if not self.is_v0 or self.has("chunked") or self.is_on("chunked"):
            return True
        by_default = self.surely_has((0, 5, 3)) and self.context > 32768 and not self.is_multimodal
        return by_default and "chunked" not in self.run.settings and not self.is_latent

    @property
    def sequences(self) -> int:
        early_v1 = not self.is_v0 and not self.may_have((0, 9))
        return self._setting("max_num_seqs") or (1024 if early_v1 else 256)

    def _setting(self, name: str) -> int:
        """A count that the log states, or else that the prose above the failure does; 0 if neither."""
        return self.int_figure(name) or int(max(self.run.mentions(name, after_too=False), default=0))

    # The model.

    @property
    def context(self) -> int:
        return self.int_figure("max_model_len", self.described.spec.max_context if self.described else 0)

    @property
    def tensor(self) -> int:
        """Where the log does not state it, the least that it can have been."""
        return self._setting("tensor") or math.ceil(self._least_ranks / self.pipeline)

    @property
    def pipeline(self) -> int:
        return self._setting("pipeline") or 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def knows_layout(self) -> bool:
        """Whether `ranks` is the count of GPUs that it ran on, and not only a lower bound."""
        return bool(self._setting("tensor")) or self.ranks in (self.pipeline, self.gpu_count)

    @cached_property
    def _least_ranks(self) -> int:
        """From the workers that wrote the log, and from weights that were loaded but that no one GPU could hold."""
        pids = self.run.mentions("worker_pid")  # the driver is a rank too, and has no such prefix
        least = max(1 + int(max(self.run.mentions("rank"), default=0)), 1 + len(pids) if pids else 1)
        loaded = self.is_cache_too_small or (self.is_oom and self.kind != "oom_loading_weights")
        if loaded and self._whole_weights_gib and not self.figure("weights_gib") and not self.figure("cpu_offload_gb"):
            least = max(least, math.ceil(self._whole_weights_gib / max(1, self.total_gib or _LARGEST_GPU_GIB)))
        return 1 << (least - 1).bit_length()  # tensor sizes are powers of two

    @property
    def is_multimodal(self) -> bool:
        if self.has("multimodal") or "image_input_type" in self.run.settings:
            return True
        return bool(self.described.spec.tower_parameters if self.described else _MULTIMODAL.search(self.model or ""))

    @property
    def is_quantized(self) -> bool:
        weights = self.described.spec.weights if self.described else ()
        if any(isinstance(weight, Matrix) and weight.quantized for weight in weights):
            return True
        return "quantization" in self.run.settings or bool(_QUANTIZED.search(self.model or ""))

    @property
    def is_fp32(self) -> bool:
        return "float32" in self.run.settings.get("dtype", "")

    @cached_property
    def _attention(self) -> PagedMixer | None:
        mixers = (layer.mixer for layer in self.described.spec.layers) if self.described else ()
        return next((mixer for mixer in mixers if isinstance(mixer, PagedMixer)), None)

    @property
    def is_latent(self) -> bool:
        if self.described:
            return isinstance(self._attention, LatentAttention)
        return bool(re.search(r"deepseek-(coder-)?(v[23]|r1(?!-distill))", self.model or "", re.IGNORECASE))

    @property
    def kv_heads(self) -> int | None:
        return self._attention.kv_heads if isinstance(self._attention, Attention) else None

    def divides_heads(self, tensor: int) -> bool:
        """Where the counts are not known, only sizes that nearly every model allows."""
        heads = self.int_figure("heads") or (self._attention.heads if self._attention else 0)
        if not heads:
            return tensor in (1, 2, 4)
        if self.kv_heads:
            return heads % tensor == 0 and 0 in (self.kv_heads % tensor, tensor % self.kv_heads)
        return heads % tensor == 0 and tensor.bit_count() == 1

    # The budget.

    @property
    def total_gib(self) -> float | None:
        return self.figure("total_gpu_gib") or (self.gpu.total_bytes / GIB if self.gpu else None)

    @cached_property
    def weights_gib(self) -> float | None:
        if (logged := self.figure("weights_gib")) or not self._whole_weights_gib or not self.knows_layout:
            return logged
        return self._whole_weights_gib / self.ranks

    @property
    def _whole_weights_gib(self) -> float | None:
        if not self.described or self.is_quantized:
            return None
        return self.described.spec.parameters * (4 if self.is_fp32 else 2) / GIB

    @property
    def activations_gib(self) -> float | None:
        peak, weights = self.figure("peak_gib"), self.figure("weights_gib")
        return peak - weights if peak and weights else self.figure("activations_gib")

    def unstated_gib(self, total_gib: float) -> float:
        """What the budget leaves once the weights, the cache and the graphs are taken off."""
        stated = (self.weights_gib, self.kv_gib, self.figure("graphs_gib"))
        return total_gib * self.utilization - sum(gib or 0 for gib in stated)

    @property
    def profile_gib(self) -> float | None:
        """What the profiling run took; if no line states it, the runtime is taken to be 0.5 GiB."""
        if self.activations_gib or not self.total_gib or not self.weights_gib or self.kv_gib is None:
            return self.activations_gib
        return max(0, self.unstated_gib(self.total_gib) - 0.5)

    @property
    def shortfall_gib(self) -> float | None:
        return None if self.context_gib is None or self.kv_gib is None else self.context_gib - self.kv_gib

    @property
    def least_shortfall_gib(self) -> float:
        return max(0, self.shortfall_gib or -(self.kv_gib or 0))

    @property
    def graphs_to_blame_gib(self) -> float | None:
        """What was set aside for CUDA graphs, if that is far more than is usual, and more than is lacking."""
        graphs = self.figure("graphs_gib")
        return graphs if graphs and graphs > max(3, self.least_shortfall_gib) else None

    @property
    def context_gib(self) -> float | None:
        """What the cache takes for one request of the full context."""
        return self.token_gib * self.context if self.token_gib and self.context else None

    @cached_property
    def token_gib(self) -> float | None:
        """What the cache takes for a token. V0's swap space shows it without the model's name."""
        needed, available, tokens = self.figure("kv_needed_gib"), self.figure("kv_available_gib"), self._logged_tokens
        block = self.int_figure("block_size", _BLOCK_TOKENS) or _BLOCK_TOKENS
        if needed and needed > 0 and self.context:
            return needed / self.context
        if available and tokens and available > 0:
            return available / tokens
        if (blocks := self.int_figure("cpu_blocks")) and not self.on_cpu:
            return self.swap_space_gib / (blocks * block)
        if not self.described or not self.kv_heads or not self.knows_layout:
            return None
        mixers = (layer.mixer for layer in self.described.spec.layers)
        caching = (mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.kv_source is None)
        values = sum(2 * mixer.head_dim * max(1, mixer.kv_heads // self.tensor) for mixer in caching)
        value_bytes = 1 if self.has_narrow_kv else 2
        return values * value_bytes / self.pipeline / GIB

    @property
    def swap_space_gib(self) -> float:
        return self.figure("swap_space") or 4

    @property
    def has_narrow_kv(self) -> bool:
        return not re.fullmatch("auto|.*float(16|32)", self.run.settings.get("kv_cache_dtype", "auto"))

    @property
    def _logged_tokens(self) -> int:
        return self.int_figure("kv_tokens") or self.int_figure("gpu_blocks") * self.int_figure(
            "block_size", _BLOCK_TOKENS
        )

    @property
    def kv_gib(self) -> float | None:
        if (logged := self.figure("kv_available_gib")) is not None:
            return logged
        return self._logged_tokens * self.token_gib if self._logged_tokens and self.token_gib else None

    @property
    def capacity(self) -> int:
        """The longest context that the cache holds; 0 if there is none, or if the log does not show it."""
        return self.int_figure("estimated_len") or self._logged_tokens or self.tokens_with(0) or 0

    def tokens_with(self, more_gib: float) -> int | None:
        """The capacity if the cache had that much more, allowing for the log's rounding."""
        if self.kv_gib is None:
            return None
        if self.kv_gib + more_gib <= 0:
            return 0
        if not self.token_gib:  # only a cache that would do for any model is known to be enough
            least = int((self.kv_gib + more_gib) / _MAX_TOKEN_GIB)
            return least if least >= self.context > 0 else None
        tokens = (self.kv_gib + more_gib - 0.01) / self.token_gib
        if (estimate := self.int_figure("estimated_len")) and tokens < self.context:  # windows make the need not linear
            tokens = min(tokens, estimate + more_gib / self.token_gib)
        return max(0, int(tokens) // _BLOCK_TOKENS * _BLOCK_TOKENS)

    @property
    def least_total_gib(self) -> float | None:
        """The GPU's size, or failing that, the least that it can be."""
        if self.total_gib or self.weights_gib is None or self.kv_gib is None:
            return self.total_gib
        return (self.weights_gib + self.kv_gib + (self.figure("graphs_gib") or 0)) / self.utilization

    @property
    def others_gib(self) -> float:
        """What other processes held when PyTorch ran out. A CUDA context and its libraries take up to 2 GiB."""
        total, free = self.figure("total_gpu_gib"), self.figure("free_gib")
        held = self.figure("reserved_gib") or self.figure("allocated_gib")
        own = self.figure("process_gib") or (held and held + (self.figure("unallocated_gib") or 0) + 2)
        others = total - free - own if total and free is not None and own else 0
        return others if others >= 1 else 0
