"""The settings of Intel's AutoRound: integers in GPTQ's or AWQ's packing, with other settings for some modules."""

import re

from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import (
    Role,
    Rule,
    Scheme,
    UnknownQuantizationError,
    fused_names,
    group_size,
    integer_number,
    module_names,
    regex_matcher,
)
from tonnage.spec.weights.formats import Affine, Packing, WeightFormat

_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto": "gptq",
}
_REGEX_MARKS = re.compile(r"[*+?^$()[\]{}|\\]")


def read_auto_round(settings: Config) -> Scheme:
    unknown = settings.raising(UnknownQuantizationError)
    unknown.get_choice("data_type", {"int": None}, "int")
    settings.require_unset("rotation_config", "hadamard_config", "super_bits", "dynamic")
    key = "packing_format"
    if not settings.has(key) and str(settings.values.get("backend")).startswith("auto_round"):
        key = "backend"  # its first name
    packing: Packing = unknown.get_choice(key, _PACKINGS, "auto")

    usual, extra = _format(settings, packing), settings.get_section("extra_config")
    named: dict[WeightFormat | None, set[str]] = {}
    patterns = []
    for name in extra.values:
        own = {key: value for key, value in extra.get_section(name).values.items() if value is not None}
        stored = _format(Config({**settings.values, **own}, f"{extra.origin}, {name:.200}"), packing)
        if _REGEX_MARKS.search(name):
            patterns.append(Rule(regex_matcher(settings, "extra_config", name, anywhere=True), stored))
        else:
            named.setdefault(stored, set()).add(name)
    rules = [*(_named_rule(names, stored) for stored, names in named.items()), *patterns]
    if kept := module_names(settings, "modules_to_not_convert"):
        rules.append(Rule(re.compile("|".join(map(re.escape, kept))).search, None))
    blocks = _blocks(settings)
    rules.append(Rule(lambda name: f"{name}.".startswith(blocks) if blocks else "layers." in name, usual))
    roles: dict[Role, WeightFormat | None] = {"linear": None, "head": None}
    return Scheme("auto-round", settings.origin, roles, rules, lists_floats=False)


def _named_rule(names: set[str], stored: WeightFormat | None) -> Rule:
    return Rule(lambda name: name in names or not names.isdisjoint(fused_names(name)), stored)


def _blocks(settings: Config) -> tuple[str, ...]:
    """The prefixes of the modules that are quantized. They come with commas, as a list, or as lists of layers."""
    key = settings.first_key("quant_block_list", "block_name_to_quantize", "to_quant_block_names")
    blocks = (block.strip().rstrip(".") for name in module_names(settings, key) for block in name.split(","))
    return tuple(f"{block}." for block in blocks if block)


def _format(settings: Config, packing: Packing) -> WeightFormat | None:
    if settings.get_int("bits") >= 16:
        return None
    settings.get_choice("data_type", {"int": None}, "int")
    number = integer_number(settings, "bits")
    if packing == "awq" and number != "int4":
        settings.refuse("bits", "Tonnage supports AWQ's packing with 4 bits")
    return Affine(number, group_size(settings, "group_size", 128), packing, not settings.get_bool("sym", True))
