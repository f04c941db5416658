"""Finds a checkpoint's quantization settings, and hands them to the reader for their method."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tonnage.core.files.hub import UnreachableError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES, stored_tensors
from tonnage.models.common.config import Config
from tonnage.models.quantization.auto_round import read_auto_round
from tonnage.models.quantization.compressed_tensors import read_compressed_tensors
from tonnage.models.quantization.floats import read_fp8, read_mxfp4
from tonnage.models.quantization.gptq import read_awq, read_gptq
from tonnage.models.quantization.modelopt import read_modelopt
from tonnage.models.quantization.schemes import Scheme, UnknownQuantizationError, lowered


class Method(NamedTuple):
    """A value of `quant_method`: its reader, and the other values of --quantization that name it."""

    read: Callable[[Config], Scheme | None]
    flag_values: tuple[str, ...] = ()  # vLLM names a format after the kernel that runs it


METHODS = {
    "gptq": Method(read_gptq, ("auto_gptq", "gptq_marlin", "gptq_bitblas", "moe_wna16")),
    "awq": Method(read_awq, ("auto_awq", "awq_marlin", "moe_wna16")),
    "auto-round": Method(read_auto_round, ("auto_round", "inc")),
    "compressed-tensors": Method(read_compressed_tensors, ("compressed_tensors",)),
    "fp8": Method(read_fp8),
    "mxfp4": Method(read_mxfp4, ("gpt_oss_mxfp4",)),
    "modelopt": Method(read_modelopt, ("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8", "modelopt_int8")),
}
# Some tools keep the settings in a file of their own, whose name alone tells the method.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def read_scheme(config: Config, files: ModelFiles) -> Scheme | None:
    """None if the weights are floats."""
    settings = find_settings(config, files)
    if not settings.values:
        return None
    method: Method = settings.raising(UnknownQuantizationError).get_choice("quant_method", METHODS)
    return method.read(settings)


def find_settings(config: Config, files: ModelFiles) -> Config:
    """Empty if the weights are floats. The method has its one name."""
    settings = lowered(_stated_settings(config, files), "quant_method")
    method = str(settings.values.get("quant_method", "modelopt" if settings.has("quant_algo") else None))
    if method in ("auto_round", "intel/auto-round"):
        return settings.overriding(quant_method="auto-round")
    if not method.startswith("modelopt"):
        return settings
    settings = _flattened(settings)
    if not settings.has("quantized_layers") and settings.values.get("quant_algo") in (None, "MIXED_PRECISION"):
        beside = Config(_side_file(files, "hf_quant_config.json") or {}, f"hf_quant_config.json of {files.name}")
        settings = settings.with_defaults(**_flattened(beside).values)
    if not settings.has("quant_algo"):  # it may quantize only the KV cache
        return Config({}, settings.origin)
    return settings.overriding(quant_method="modelopt")


def _flattened(settings: Config) -> Config:
    """ModelOpt's own file keeps its settings one level down."""
    return settings.overriding(**settings.get_section("quantization").values)


def _stated_settings(config: Config, files: ModelFiles) -> Config:
    settings = config.get_section("quantization_config")
    for holder in (config, config.get_section("text_config")):
        if holder.get_section("quantization_config").has("quant_method"):
            return holder.get_section("quantization_config")
        if (old := holder.get_section("compression_config")).values:
            return old.overriding(**settings.values).with_defaults(quant_method="compressed-tensors")
    for filename, method in _SIDE_FILES.items():
        if (values := _side_file(files, filename)) is not None:
            beside = Config({**values, **settings.values}, f"{filename} of {files.name}", settings.overridable)
            return beside.with_defaults(quant_method=values.get("method", method))
    return settings


def _side_file(files: ModelFiles, filename: str) -> dict[str, Any] | None:
    """One that cannot be reached is missed only if it is known to exist, or if the checkpoint holds codes."""
    try:
        return files.json(filename)
    except UnreachableError:
        matrices = (tensor for tensor in stored_tensors(files).values() if len(tensor.shape) == 2)
        has_codes = any(tensor.dtype not in (*FLOAT_TYPES, "I64") for tensor in matrices)  # I64 is for positions
        if files.lists(filename) or (has_codes and not any(map(files.lists, _SIDE_FILES))):
            raise
        return None
