"""Reads a checkpoint's quantization settings. Each format picks out modules by name as its own library does."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.files.hub import UnreachableError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES, stored_tensors
from tonnage.models.common.config import Config
from tonnage.spec.weights import Number, Packing, Quantized

Role = Literal["linear", "head", "embedding"]
Matcher = Callable[[str], object]

_GROUP_STEP = 32  # kernels change scales between blocks of this many columns
# Some tools keep the settings in a file of their own, whose name alone tells the method.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class UnknownQuantizationError(InputError):
    """The checkpoint's quantization method is one that Tonnage does not load. `plan` may still estimate its size."""


class Rule(NamedTuple):
    """The format of the modules whose names match; None keeps them as floats."""

    matches: Matcher
    quantized: Quantized | None


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's quantization config: its method, and the rules that give each module a format."""

    method: str
    origin: str
    usual: Mapping[Role, Quantized | None]  # where no rule matches; a role that is absent is never quantized
    rules: Sequence[Rule]  # the first that matches decides

    def format_of(self, names: Sequence[str], role: Role) -> Quantized | None:
        """Of the module that goes by these names."""
        if role not in self.usual:
            return None
        for matches, quantized in self.rules:
            for name in names:
                if matches(name):
                    return quantized
        return self.usual[role]


def read_scheme(config: Config, files: ModelFiles) -> Scheme | None:
    """None if the weights are floats."""
    settings = find_settings(config, files)
    if not settings.values:
        return None
    if is_modelopt(settings):
        raise UnknownQuantizationError(
            f"{settings.origin}: the weights are {settings.values['quant_algo']!r:.40} from NVIDIA's ModelOpt, which "
            "Tonnage does not load: use an fp8, compressed-tensors, AWQ or GPTQ copy of the model",
            "quant_method",
        )
    readers = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors, "fp8": _fp8}
    read = _lowered(settings, "quant_method").raising(UnknownQuantizationError).get_choice("quant_method", readers)
    scheme: Scheme | None = read(settings)
    return scheme


def find_settings(config: Config, files: ModelFiles) -> Config:
    """Empty if the weights are floats."""
    settings = _stated_settings(config, files)
    if not str(settings.values.get("quant_method")).startswith("modelopt"):
        return settings
    settings = settings.overriding(**settings.get_section("quantization").values)
    return settings if is_modelopt(settings) else Config({}, settings.origin)  # it may quantize only the KV cache


def is_modelopt(settings: Config) -> bool:
    return settings.has("quant_algo") and str(settings.values.get("quant_method", "modelopt")).startswith("modelopt")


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


def _gptq(settings: Config) -> Scheme:
    settings.require_unset("is_marlin_format", "rotation", "adapter")
    key = settings.first_key("checkpoint_format", "format")
    packing: Packing = _lowered(settings, key).get_choice(key, {"gptq": "gptq", "gptq_v2": "gptq_v2"}, "gptq")

    def format_in(config: Config) -> Quantized:
        config.get_choice("pack_dtype", {"int32": None}, "int32")
        group = _group(config, "group_size", -1)
        # Static groups are fixed before the columns are ordered, so they stay adjacent.
        permuted = (
            group is not None and config.get_bool("desc_act", False) and not config.get_bool("static_groups", False)
        )
        return Quantized(_integers(config, "bits"), group, packing, not config.get_bool("sym", True), permuted)

    rules = []
    if listed := tuple(_names(settings, "modules_in_block_to_quantize")):
        rules.append(Rule(lambda name: "layers." in name and not name.endswith(listed), None))
    return _with_overrides("gptq", settings, format_in, rules)


def _awq(settings: Config) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _lowered(settings, key).get_choice(key, {"gemm": None}, "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "Tonnage reads only the gemm layout of AutoAWQ")

    def format_in(config: Config) -> Quantized:
        key = config.first_key("w_bit", "bits")
        if config.get_int(key) != 4:
            config.refuse(key, "Tonnage supports AWQ with 4 bits")
        group = _group(config, config.first_key("q_group_size", "group_size"), 128)
        return Quantized("int4", group, "awq", config.get_bool("zero_point", True))

    rules = []
    if kept := _names(settings, "modules_to_not_convert"):
        rules.append(Rule(re.compile("|".join(map(re.escape, kept))).search, None))
    return _with_overrides("awq", settings, format_in, rules)


def _with_overrides(
    method: str, settings: Config, format_in: Callable[[Config], Quantized], rules: list[Rule]
) -> Scheme:
    """gptqmodel's `dynamic` maps a pattern to other settings, or with `-:` before it, to none. Those come first."""
    roles: tuple[Role, ...] = ("linear", "head") if settings.get_bool("lm_head", False) else ("linear",)
    usual, dynamic = format_in(settings), settings.get_section("dynamic")
    for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):
        changed = dynamic.get_section(key)
        quantized = None if key.startswith("-:") else format_in(changed.with_defaults(**settings.values))
        rules.append(Rule(_pattern(settings, "dynamic", re.sub("^[+-]:", "", key)), quantized))
    return Scheme(method, settings.origin, dict.fromkeys(roles, usual), rules)


def _fp8(settings: Config) -> Scheme:
    settings.get_choice("fmt", {"e4m3": None}, "e4m3")
    rows, columns = _block(settings, "weight_block_size") if settings.has("weight_block_size") else (0, None)
    rules = []
    if kept := (*_names(settings, "ignored_layers"), *_names(settings, "modules_to_not_convert")):
        # An entry is a module, a parent of one, a pattern for either, or the end of a module's name.
        parents = re.compile(rf"(?:{'|'.join(map(_pattern_or_text, kept))})(?:(?<=\.)|\.|$)")
        rules = [Rule(parents.match, None), Rule(lambda name: name.endswith(kept), None)]
    return Scheme("fp8", settings.origin, {"linear": Quantized("fp8", columns, "unpacked", block_rows=rows)}, rules)


def _compressed_tensors(settings: Config) -> Scheme | None:
    settings.require_unset("transform_config")
    settings.get_section("sparsity_config").get_choice("format", {"dense": None}, "dense")
    groups, targets = settings.get_section("config_groups"), dict[str, Quantized | None]()
    for group in map(groups.get_section, groups.values):
        holder = group if group.has("format") else settings
        quantized = _compressed_format(group.get_section("weights"), holder) if group.has("weights") else None
        targets |= dict.fromkeys(_names(group, "targets"), quantized)
    if not any(targets.values()):
        return None
    # The most specific target wins: a name, then a pattern, then a class.
    rules = _target_rules(settings, "ignore", dict.fromkeys(_names(settings, "ignore")))
    rules += _target_rules(settings, "config_groups", targets)
    linear, embedding = targets.pop("Linear", None), targets.pop("Embedding", None)
    usual: dict[Role, Quantized | None] = {"linear": linear, "head": linear, "embedding": embedding}
    return Scheme("compressed-tensors", settings.origin, usual, rules)


def _target_rules(settings: Config, key: str, targets: Mapping[str, Quantized | None]) -> list[Rule]:
    names: dict[Quantized | None, set[str]] = {}
    patterns = []
    for target in sorted(targets):
        if target.startswith("re:"):
            patterns.append(Rule(_pattern(settings, key, target.removeprefix("re:")), targets[target]))
        else:
            names.setdefault(targets[target], set()).add(target)
    return [*(Rule(some.__contains__, quantized) for quantized, some in names.items()), *patterns]


def _compressed_format(weights: Config, holder: Config) -> Quantized:
    weights = _lowered(weights, "type", "strategy", "actorder").with_defaults(num_bits=8)
    weights.require_unset("dynamic")
    unpacked = dict.fromkeys(("int-quantized", "float-quantized", "naive-quantized"), "unpacked")
    packing: Packing = holder.get_choice("format", {"pack-quantized": "pack_quantized", **unpacked})
    zero_points = not weights.get_bool("symmetric", True)
    number: Number = _integers(weights, "num_bits")
    if weights.get_choice("type", {"int": False, "float": True}, "int"):
        if number != "int8" or zero_points or packing != "unpacked":
            weights.refuse("type", "of the float formats, Tonnage supports only symmetric, unpacked FP8")
        number = "fp8"
    elif packing == "unpacked":
        number = "int8"  # even a 4-bit value has a byte to itself

    implied = "tensor" if not weights.has("group_size") else "group" if _group(weights, "group_size") else "channel"
    rows = weights.get_choice("strategy", {"tensor": 0, "channel": 1, "group": 1, "block": None}, implied)
    group = _group(weights, "group_size") if (weights.values.get("strategy") or implied) == "group" else None
    if rows is None:
        rows, group = _block(weights, "block_structure")
    order = weights.values.get("actorder")
    if isinstance(order, bool):
        weights = weights.overriding(actorder="group" if order else None)
    ordered = weights.get_choice(
        "actorder", {"group": True, "dynamic": True, "weight": False, "static": False}, "weight"
    )
    if ordered and number == "fp8":
        weights.refuse("actorder", "Tonnage supports it only for integers")
    return Quantized(number, group, packing, zero_points, ordered and group is not None, rows)


def _integers(config: Config, key: str) -> Number:
    bits = config.get_float(key)
    if bits not in (4, 8):
        config.refuse(key, "Tonnage supports 4 and 8 bits")
    return "int4" if bits == 4 else "int8"


def _group(config: Config, key: str, default: int | None = None) -> int | None:
    size = config.get_int(key, default, minimum=-1)
    if size != -1 and (size == 0 or size % _GROUP_STEP):
        config.refuse(key, f"Tonnage supports multiples of {_GROUP_STEP}, and -1 for a whole row")
    return None if size == -1 else size


def _block(config: Config, key: str) -> tuple[int, int | None]:
    """The rows and the columns that share a scale."""
    text = config.values.get(key)
    if isinstance(text, str):  # as in "128x128"
        config = config.overriding(**{key: text.split("x")})
    sizes = config.get_list(key, 2)
    return sizes.get_int(f"{key}[0]"), _group(sizes, f"{key}[1]")


def _names(config: Config, key: str) -> list[str]:
    """A name, or a list of names or of such lists."""
    value = config.values.get(key) or []
    entries = value if isinstance(value, list) else [value]
    names = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    if not all(isinstance(name, str) and name for name in names):
        config.refuse(key, "should be a list of module names")
    return names


def _pattern(config: Config, key: str, pattern: str) -> Matcher:
    try:
        return re.compile(pattern).match
    except (re.error, OverflowError, RecursionError) as error:
        config.refuse(key, f"{pattern!r:.200} is not a valid regular expression: {error}")


def _pattern_or_text(entry: str) -> str:
    if not re.fullmatch(r"[\w.]+", entry):
        with contextlib.suppress(re.error, OverflowError, RecursionError):
            return re.compile(f"(?:{entry})").pattern
    return re.escape(entry)


def _lowered(config: Config, *keys: str) -> Config:
    """Tools differ in the case of these words."""
    words = {key: config.values[key].lower() for key in keys if isinstance(config.values.get(key), str)}
    return config.overriding(**words)
