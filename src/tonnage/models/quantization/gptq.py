"""The settings of GPTQ and AWQ."""

import re
from collections.abc import Callable

from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import (
    Role,
    Rule,
    Scheme,
    group_size,
    integer_number,
    lowered,
    module_names,
    regex_matcher,
)
from tonnage.spec.weights.formats import Affine, Packing, WeightFormat


def read_gptq(settings: Config) -> Scheme:
    settings.require_unset("is_marlin_format", "rotation", "adapter")
    key = settings.first_key("checkpoint_format", "format")
    packing: Packing = lowered(settings, key).get_choice(key, {"gptq": "gptq", "gptq_v2": "gptq_v2"}, "gptq")

    def format_in(config: Config) -> WeightFormat:
        config.get_choice("pack_dtype", {"int32": None}, "int32")
        group = group_size(config, "group_size", -1)
        # Static groups are fixed before the columns are ordered, so they stay adjacent.
        permuted = (
            group is not None and config.get_bool("desc_act", False) and not config.get_bool("static_groups", False)
        )
        return Affine(integer_number(config, "bits"), group, packing, not config.get_bool("sym", True), permuted)

    rules = []
    if listed := tuple(module_names(settings, "modules_in_block_to_quantize")):
        rules.append(Rule(lambda name: "layers." in name and not name.endswith(listed), None))
    return _with_overrides("gptq", settings, format_in, rules)


def read_awq(settings: Config) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        lowered(settings, key).get_choice(key, {"gemm": None}, "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "Tonnage reads only the gemm layout of AutoAWQ")

    def format_in(config: Config) -> WeightFormat:
        key = config.first_key("w_bit", "bits")
        if config.get_int(key) != 4:
            config.refuse(key, "Tonnage supports AWQ with 4 bits")
        group = group_size(config, config.first_key("q_group_size", "group_size"), 128)
        return Affine("int4", group, "awq", config.get_bool("zero_point", True))

    rules = []
    if kept := module_names(settings, "modules_to_not_convert"):
        rules.append(Rule(re.compile("|".join(map(re.escape, kept))).search, None))
    return _with_overrides("awq", settings, format_in, rules)


def _with_overrides(
    method: str, settings: Config, format_in: Callable[[Config], WeightFormat], rules: list[Rule]
) -> Scheme:
    """gptqmodel's `dynamic` maps a pattern to other settings, or with `-:` before it, to none. Those come first.

    gptqmodel quantizes only the modules that it knows for an architecture, and lists neither them nor the others. So
    without `rules` from such a list, the tensors decide, as in vLLM.
    """
    lists_floats = bool(rules)
    roles: tuple[Role, ...] = ("linear", "head") if settings.get_bool("lm_head", False) else ("linear",)
    usual, dynamic = format_in(settings), settings.get_section("dynamic")
    for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):
        changed = dynamic.get_section(key)
        quantized = None if key.startswith("-:") else format_in(changed.with_defaults(**settings.values))
        rules.append(Rule(regex_matcher(settings, "dynamic", re.sub("^[+-]:", "", key)), quantized))
    return Scheme(method, settings.origin, dict.fromkeys(roles, usual), rules, lists_floats=lists_floats)
