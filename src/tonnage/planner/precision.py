"""The float type that a model runs in on some GPUs."""

from collections.abc import Sequence
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.options import FloatType, Options
from tonnage.planner.hardware.detect import Gpu
from tonnage.spec.model import ModelSpec

# The starts of the names of architectures whose activations pass fp16's largest value, 65,504: Gemma 2 and 3, and
# GLM-4-0414. A CPU is not affected, as its activations are fp32.
_OVERFLOW_FP16 = ("Gemma2", "Gemma3", "Glm4For", "Glm4Model")


def half_dtype(architecture: str, gpus: Sequence[Gpu]) -> FloatType | None:
    """The best 16-bit type that these GPUs can run the architecture in, if there is one."""
    if all(gpu.has_bf16 for gpu in gpus):
        return "bf16"
    return None if architecture.startswith(_OVERFLOW_FP16) else "fp16"


def as_run_on(spec: ModelSpec, gpus: Sequence[Gpu], options: Options) -> ModelSpec:
    """The spec with a type that works: GPUs below compute capability 8.0 lack bf16, and some models overflow fp16."""
    if spec.draft:  # it keeps its own type, whatever --dtype says
        draft = as_run_on(spec.draft.spec, gpus, replace(options, dtype=None))
        spec = replace(spec, draft=replace(spec.draft, spec=draft))
    half, lacking = half_dtype(spec.architecture, gpus), next((gpu for gpu in gpus if not gpu.has_bf16), None)
    instead = {"bf16": "bfloat16", "fp16": "float16", None: "float32"}[half]
    for name, asked in (("dtype", options.dtype), ("kv_cache_dtype", options.kv_cache_dtype)):
        if lacking and asked == "bf16":
            raise InputError(f"the {lacking.name} has no bfloat16: use --{name.replace('_', '-')} {instead}", name)
    overflows = bool(gpus) and spec.dtype == "fp16" and spec.architecture.startswith(_OVERFLOW_FP16)
    if overflows and options.dtype:
        raise InputError(f"{spec.architecture} overflows float16 on a GPU: use --dtype {instead}", "dtype")
    if overflows or (lacking and spec.dtype == "bf16"):
        return replace(spec, dtype=half or "fp32")
    return spec


def why_converted(stored: FloatType, used: str) -> str:
    """The reason that `as_run_on` changed a model's type."""
    if stored == "fp16":
        return f"This model overflows fp16 on a GPU, so it runs in {used}."
    if used == "fp32":
        return "This GPU has no bf16 arithmetic, and this model overflows fp16, so it runs in fp32."
    return "This GPU has no bf16 arithmetic, so the model runs in fp16."
