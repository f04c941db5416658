"""The settings of transformers' own float formats: FP8 and MXFP4."""

import contextlib
import re

from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import Rule, Scheme, block_shape, module_names
from tonnage.spec.weights.formats import Affine, Mxfp4

# An entry that may match only some of a layer's experts: a pattern, or a name with a number where an expert's can be.
_ONE_EXPERT = re.compile(r"[^\w.]|(^|^\w*\.|experts\.)\d")


def read_fp8(settings: Config) -> Scheme:
    settings.get_choice("fmt", {"e4m3": None, "float8_e4m3fn": None}, "e4m3")
    rows, columns = block_shape(settings, "weight_block_size") if settings.has("weight_block_size") else (0, None)
    rounds_activations = settings.values.get("activation_scheme") in ("dynamic", "static")
    usual = Affine("fp8", columns, "unpacked", block_rows=rows, fp8_activations=rounds_activations)
    kept = _kept_names(settings)
    return Scheme("fp8", settings.origin, {"linear": usual}, _kept_rules(kept), any(map(_ONE_EXPERT.search, kept)))


def read_mxfp4(settings: Config) -> Scheme:
    """It is only for routed experts."""
    experts = Rule(lambda name: ".experts." in name, Mxfp4("fp4_packed"))
    return Scheme("mxfp4", settings.origin, {"linear": None}, [*_kept_rules(_kept_names(settings)), experts])


def _kept_names(settings: Config) -> tuple[str, ...]:
    return *module_names(settings, "ignored_layers"), *module_names(settings, "modules_to_not_convert")


def _kept_rules(kept: tuple[str, ...]) -> list[Rule]:
    """An entry is a module, a parent of one, a pattern for either, or the end of a module's name."""
    if not kept:
        return []
    parents = re.compile(rf"(?:{'|'.join(map(_pattern_or_text, kept))})(?:(?<=\.)|\.|$)")
    return [Rule(parents.match, None), Rule(lambda name: name.endswith(kept), None)]


def _pattern_or_text(entry: str) -> str:
    if not re.fullmatch(r"[\w.]+", entry):
        with contextlib.suppress(re.error, OverflowError, RecursionError):
            return re.compile(f"(?:{entry})").pattern
    return re.escape(entry)
