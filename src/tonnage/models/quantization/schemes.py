"""A checkpoint's quantization scheme, and the readers of the settings that several methods share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tonnage.core.errors import InputError
from tonnage.models.common.config import Config
from tonnage.spec.weights.formats import WeightFormat

Role = Literal["linear", "head", "embedding"]
Matcher = Callable[[str], object]

_GROUP_STEP = 32  # kernels change scales between blocks of this many columns


class UnknownQuantizationError(InputError):
    """The checkpoint's quantization method is one that Tonnage does not load. `plan` may still estimate its size."""


class Rule(NamedTuple):
    """The format of the modules whose names match; None keeps them as floats."""

    matches: Matcher
    quantized: WeightFormat | None


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's quantization config: its method, and the rules that give each module a format."""

    method: str
    origin: str
    usual: Mapping[Role, WeightFormat | None]  # where no rule matches; a role that is absent is never quantized
    rules: Sequence[Rule]  # the first that matches decides
    names_experts: bool = True  # a rule may match only some of a layer's experts
    lists_floats: bool = True  # or else its tool leaves modules as floats without saying so, and the tensors decide

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        """The distinct ones that it gives to any module."""
        return tuple(dict.fromkeys(filter(None, (*self.usual.values(), *(rule.quantized for rule in self.rules)))))

    def format_of(self, names: Sequence[str], role: Role) -> WeightFormat | None:
        """Of the module that goes by these names."""
        if role not in self.usual:
            return None
        for matches, quantized in self.rules:
            for name in names:
                if matches(name):
                    return quantized
        return self.usual[role]


def integer_number(config: Config, key: str) -> Literal["int4", "int8"]:
    bits = config.get_float(key)
    if bits not in (4, 8):
        config.refuse(key, "Tonnage supports 4 and 8 bits")
    return "int4" if bits == 4 else "int8"


def group_size(config: Config, key: str, default: int | None = None) -> int | None:
    size = config.get_int(key, default, minimum=-1)
    if size != -1 and (size == 0 or size % _GROUP_STEP):
        config.refuse(key, f"Tonnage supports multiples of {_GROUP_STEP}, and -1 for a whole row")
    return None if size == -1 else size


def block_shape(config: Config, key: str) -> tuple[int, int | None]:
    """The rows and the columns that share a scale."""
    text = config.values.get(key)
    if isinstance(text, str):  # as in "128x128"
        config = config.overriding(**{key: text.split("x")})
    sizes = config.get_list(key, 2)
    return sizes.get_int(f"{key}[0]"), group_size(sizes, f"{key}[1]")


def module_names(config: Config, key: str) -> list[str]:
    """A name, or a list of names or of such lists."""
    value = config.values.get(key) or []
    entries = value if isinstance(value, list) else [value]
    names = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    if not all(isinstance(name, str) and name for name in names):
        config.refuse(key, "should be a list of module names")
    return names


def regex_matcher(config: Config, key: str, pattern: str, *, anywhere: bool = False) -> Matcher:
    """From the start of a name, unless it may match `anywhere`."""
    try:
        return re.compile(pattern).search if anywhere else re.compile(pattern).match
    except (re.error, OverflowError, RecursionError) as error:
        config.refuse(key, f"{pattern!r:.200} is not a valid regular expression: {error}")


def fused_names(module: str) -> tuple[str, ...]:
    """What settings call an expert's module if the tool saw the experts fused."""
    parent, found, rest = module.partition(".experts.")
    if not found:
        return ()
    if rest.endswith("down_proj"):
        return f"{parent}.experts", f"{parent}.experts.down_proj"
    return f"{parent}.experts", f"{parent}.experts.gate_up_proj", f"{parent}.experts.up_proj"  # the last has no gate


def lowered(config: Config, *keys: str) -> Config:
    """Tools differ in the case of these words."""
    words = {key: config.values[key].lower() for key in keys if isinstance(config.values.get(key), str)}
    return config.overriding(**words)
