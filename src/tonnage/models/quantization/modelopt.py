"""The settings of NVIDIA's ModelOpt: one algorithm for all modules but the excluded, or one for each listed module."""

import fnmatch
import re
from collections.abc import Callable

from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import (
    Matcher,
    Role,
    Rule,
    Scheme,
    UnknownQuantizationError,
    fused_names,
    module_names,
)
from tonnage.spec.weights.formats import Affine, Mxfp4, Nvfp4, WeightFormat

# Algorithms that differ only in how they round activations have the same weights. Only FP8 x FP8 is ever run as such.
_FORMATS: dict[str, WeightFormat] = {
    "FP8": Affine("fp8", None, "unpacked", block_rows=0, fp8_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Affine("fp8", None, "unpacked", fp8_activations=True),
    "FP8_PB_WO": Affine("fp8", 128, "unpacked", block_rows=128),
    "FP8_BLOCK_SCALES": Affine("fp8", 128, "unpacked", block_rows=128, fp8_activations=True),
    "MXFP8": Affine("fp8", 32, "mxfp8"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Nvfp4("fp4_modelopt")),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Mxfp4("fp4_modelopt")),
    "W8A16": Affine("int8", None, "unpacked"),
}
# For the algorithms that are only planned: formats that take as much room. The first match counts.
_SIZED_LIKE: dict[str, WeightFormat] = {
    "NVFP4": Nvfp4("fp4_modelopt"),
    "AWQ": Affine("int4", 128, "unpacked"),
    "FP8|INT8|W8": Affine("int8", None, "unpacked"),
}
_TEXT_PREFIX = re.compile(r"^((model|language_model|transformer|backbone)\.)+")
_SYNONYMS = {"block_sparse_moe": "mlp", "shared_experts": "shared_expert"}
_SYNONYMS |= {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_SYNONYM = re.compile(rf"\b({'|'.join(_SYNONYMS)})\b")


def read_modelopt(settings: Config) -> Scheme:
    return _scheme(settings, _format)


def estimate_modelopt(settings: Config) -> Scheme:
    """For `plan`, it also takes the algorithms that Tonnage does not load."""
    return _scheme(settings, _format_of_like_size)


def _scheme(settings: Config, format_in: Callable[[Config], WeightFormat]) -> Scheme:
    key = settings.first_key("exclude_modules", "ignore")
    excluded = module_names(settings, key)
    rules = [Rule(_matcher(excluded), None)]
    usual: dict[Role, WeightFormat | None] = dict.fromkeys(("linear", "head", "embedding"))
    layers = settings.get_section("quantized_layers")
    if str(settings.values["quant_algo"]).upper() != "MIXED_PRECISION":
        usual["linear"] = format_in(settings)
        usual["head"] = usual["linear"] if excluded else None  # its recipes leave the head out, and then say so
    elif not layers.values:
        settings.refuse("quantized_layers", "should give the algorithm of each quantized module")
    else:
        by_format: dict[WeightFormat, list[str]] = {}
        for name in layers.values:
            by_format.setdefault(format_in(layers.get_section(name)), []).append(name)
        rules += [Rule(_matcher(names), stored) for stored, names in by_format.items()]
    names_experts = any(re.search(r"experts\.[\d?[]", name) for name in (*excluded, *layers.values))
    return Scheme("modelopt", settings.origin, usual, rules, names_experts, lists_floats=False)


def _matcher(entries: list[str]) -> Matcher:
    """An entry is a shell pattern, or the name of a module or of one that holds it."""
    entries = [_common_name(entry) for entry in entries]
    names = {entry for entry in entries if not re.search(r"[*?[]", entry)}
    patterns = re.compile("|".join(fnmatch.translate(entry) for entry in entries if entry not in names) or "(?!)")

    def matches(module: str) -> bool:
        name = _common_name(module)
        parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return name in names or not names.isdisjoint((*parents, *fused_names(name))) or bool(patterns.match(name))

    return matches


def _format(settings: Config) -> WeightFormat:
    settings = settings.raising(UnknownQuantizationError)
    algorithm = str(settings.values.get("quant_algo")).upper()
    if algorithm not in _FORMATS:
        settings.refuse("quant_algo", f"of ModelOpt's algorithms, Tonnage supports {', '.join(_FORMATS)}")
    stored = _FORMATS[algorithm]
    if stored.group:
        settings.require_usual({"group_size": stored.group}, f"Tonnage supports {algorithm} with {stored.group}")
    settings.require_unset("pre_quant_scale", "has_zero_point")
    return stored


def _format_of_like_size(settings: Config) -> WeightFormat:
    algorithm = str(settings.values.get("quant_algo")).upper()
    if algorithm in _FORMATS:
        return _FORMATS[algorithm]
    for pattern, stored in _SIZED_LIKE.items():
        if re.search(pattern, algorithm):
            return stored
    settings.refuse("quant_algo", "Tonnage does not read it, and cannot tell how large its weights are")


def _common_name(module: str) -> str:
    """A module's name without what differs between wrappers, and between versions of transformers."""
    return _SYNONYM.sub(lambda word: _SYNONYMS[word[0]], _TEXT_PREFIX.sub("", module))
