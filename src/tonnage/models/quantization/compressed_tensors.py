"""The settings of compressed-tensors: groups of modules, each with a format of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import (
    Role,
    Rule,
    Scheme,
    block_shape,
    group_size,
    integer_number,
    lowered,
    module_names,
    regex_matcher,
)
from tonnage.spec.weights.formats import Affine, CodeFormat, Mxfp4, Nvfp4, Packing, WeightFormat

_PACKINGS: dict[str, Packing] = {
    "pack-quantized": "pack_quantized",
    "int-quantized": "unpacked",
    "float-quantized": "unpacked",
    "naive-quantized": "unpacked",
}
# The formats whose name says all.
_WHOLE_FORMATS: dict[str, CodeFormat] = {
    "nvfp4-pack-quantized": Nvfp4("fp4_packed"),
    "mxfp4-pack-quantized": Mxfp4("fp4_packed"),
    "mxfp8-quantized": Affine("fp8", 32, "mxfp8"),
}


def read_compressed_tensors(settings: Config) -> Scheme | None:
    settings.require_unset("transform_config")
    settings.get_section("sparsity_config").get_choice("format", {"dense": None}, "dense")
    groups, targets = settings.get_section("config_groups"), dict[str, WeightFormat | None]()
    for group in map(groups.get_section, groups.values):
        holder = group if group.has("format") else settings
        if holder.values.get("format") == "mixed-precision":
            holder = group.overriding(format=_implied_format(group))
        quantized = _compressed_format(group.get_section("weights"), holder) if group.has("weights") else None
        if isinstance(quantized, Affine) and quantized.number == "fp8" and _has_fp8_activations(group):
            quantized = replace(quantized, fp8_activations=True)
        targets |= dict.fromkeys(module_names(group, "targets"), quantized)
    if not any(targets.values()):
        return None
    # The most specific target wins: a name, then a pattern, then a class.
    rules = _target_rules(settings, "ignore", dict.fromkeys(module_names(settings, "ignore")))
    rules += _target_rules(settings, "config_groups", targets)
    linear, embedding = targets.pop("Linear", None), targets.pop("Embedding", None)
    usual: dict[Role, WeightFormat | None] = {"linear": linear, "head": linear, "embedding": embedding}
    return Scheme("compressed-tensors", settings.origin, usual, rules)


def _has_fp8_activations(group: Config) -> bool:
    activations = lowered(group.get_section("input_activations"), "type").values
    return activations.get("type") == "float" and activations.get("num_bits", 8) == 8


def _target_rules(settings: Config, key: str, targets: Mapping[str, WeightFormat | None]) -> list[Rule]:
    names: dict[WeightFormat | None, set[str]] = {}
    patterns = []
    for target in sorted(targets):
        if target.startswith("re:"):
            patterns.append(Rule(regex_matcher(settings, key, target.removeprefix("re:")), targets[target]))
        else:
            names.setdefault(targets[target], set()).add(target)
    return [*(Rule(some.__contains__, quantized) for quantized, some in names.items()), *patterns]


def _compressed_format(weights: Config, holder: Config) -> WeightFormat:
    weights = lowered(weights, "type", "strategy", "actorder").with_defaults(num_bits=8)
    weights.require_unset("dynamic")
    name = holder.get_choice("format", {name: name for name in (*_PACKINGS, *_WHOLE_FORMATS)})
    if name in _WHOLE_FORMATS:
        return _whole_format(weights, name)
    packing = _PACKINGS[name]
    zero_points = not weights.get_bool("symmetric", True)
    number: Literal["int4", "int8", "fp8"] = integer_number(weights, "num_bits")
    if weights.get_choice("type", {"int": False, "float": True}, "int"):
        if number != "int8" or zero_points or packing != "unpacked":
            weights.refuse("type", f"in {name}, the only float that Tonnage supports is symmetric, unpacked FP8")
        number = "fp8"
    elif packing == "unpacked":
        number = "int8"  # even a 4-bit value has a byte to itself

    implied = "tensor" if not weights.has("group_size") else "group" if group_size(weights, "group_size") else "channel"
    rows = weights.get_choice("strategy", {"tensor": 0, "channel": 1, "group": 1, "block": None}, implied)
    group = group_size(weights, "group_size") if (weights.values.get("strategy") or implied) == "group" else None
    if rows is None:
        rows, group = block_shape(weights, "block_structure")
    order = weights.values.get("actorder")
    if isinstance(order, bool):
        weights = weights.overriding(actorder="group" if order else None)
    ordered = weights.get_choice(
        "actorder", {"group": True, "dynamic": True, "weight": False, "static": False}, "weight"
    )
    if ordered and number == "fp8":
        weights.refuse("actorder", "Tonnage supports it only for integers")
    return Affine(number, group, packing, zero_points, ordered and group is not None, rows)


def _whole_format(weights: Config, name: str) -> WeightFormat:
    stored = _WHOLE_FORMATS[name]
    needed = {"type": "float", "num_bits": stored.bits, "group_size": stored.group, "symmetric": True}
    for key, value in needed.items():
        weights.require_usual({key: value}, f"{name} has {value!r}")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        weights.refuse("actorder", "Tonnage supports it only for integers")
    return stored


def _implied_format(group: Config) -> str:
    """That of a group which states none, in a checkpoint of mixed precision."""
    weights = lowered(group.get_section("weights"), "type")
    if weights.values.get("type") != "float":
        return "int-quantized" if group.has("input_activations") else "pack-quantized"
    if weights.get_int("num_bits", 8) == 4:
        return "mxfp4-pack-quantized" if weights.values.get("group_size") == 32 else "nvfp4-pack-quantized"
    return "mxfp8-quantized" if weights.values.get("scale_dtype") == "torch.uint8" else "float-quantized"
