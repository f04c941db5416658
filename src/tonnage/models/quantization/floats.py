"""The settings of transformers' own float formats: FP8 and MXFP4."""

import contextlib
import re

from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import Rule, Scheme, block_shape, module_names
from tonnage.spec.formats import Affine, Mxfp4


def read_fp8(settings: Config) -> Scheme:
    settings.get_choice("fmt", {"e4m3": None, "float8_e4m3fn": None}, "e4m3")
    rows, columns = block_shape(settings, "weight_block_size") if settings.has("weight_block_size") else (0, None)
    usual = Affine("fp8", columns, "unpacked", block_rows=rows)
    return Scheme("fp8", settings.origin, {"linear": usual}, _kept_modules(settings))


def read_mxfp4(settings: Config) -> Scheme:
    """It is only for routed experts."""
    experts = Rule(lambda name: ".experts." in name, Mxfp4("fp4_packed"))
    return Scheme("mxfp4", settings.origin, {"linear": None}, [*_kept_modules(settings), experts])


def _kept_modules(settings: Config) -> list[Rule]:
    """An entry is a module, a parent of one, a pattern for either, or the end of a module's name."""
    kept = (*module_names(settings, "ignored_layers"), *module_names(settings, "modules_to_not_convert"))
    if not kept:
        return []
    parents = re.compile(rf"(?:{'|'.join(map(_pattern_or_text, kept))})(?:(?<=\.)|\.|$)")
    return [Rule(parents.match, None), Rule(lambda name: name.endswith(kept), None)]


def _pattern_or_text(entry: str) -> str:
    if not re.fullmatch(r"[\w.]+", entry):
        with contextlib.suppress(re.error, OverflowError, RecursionError):
            return re.compile(f"(?:{entry})").pattern
    return re.escape(entry)
