"""Rotary position embeddings: from each kind of scaling in a config to the frequencies that the kernels take."""

import math
from array import array
from collections.abc import Callable
from dataclasses import replace

from tonnage.models.common.config import Config
from tonnage.spec.sublayers.rope import Rope

# The last two hold settings by kind of layer. A family that has them takes them apart first.
_UNIMPLEMENTED = ("llama_4_scaling_beta", "long_mscale", "short_mscale", "full_attention", "sliding_attention")
_NOT_OF_SCALING = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")  # `rope_scaling` does not clear these


def rope_settings(config: Config) -> Config:
    """transformers 5 keeps all in `rope_parameters`; 4 has `rope_theta` beside `rope_scaling`, and `type` inside it.

    Where both are present, the older key is the user's edit or override, and wins.
    """
    settings = {"rope_theta": 10000.0, **config.get_section("rope_parameters").values}
    if config.has("rope_scaling"):
        kept: dict[str, object] = {key: settings[key] for key in _NOT_OF_SCALING if key in settings}
        settings = {**kept, **config.get_section("rope_scaling").values}
    for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "max_position_embeddings"):
        if config.has(key):
            settings[key] = config.values[key]
    # A factor with no type is left without one, to be refused.
    untyped = None if settings.keys() & {"factor", "long_factor"} else "default"
    settings["rope_type"] = settings.get("rope_type") or settings.get("type") or untyped
    if settings["rope_type"] == "yarn" and "short_factor" in settings:  # what the first Phi-3 configs called it
        settings["rope_type"] = "longrope"
    if settings.get("original_max_position_embeddings") is None:
        settings["original_max_position_embeddings"] = config.values.get("max_position_embeddings")
    return Config(settings, f"{config.origin}, RoPE settings", config.overridable)


def with_rope_defaults(config: Config, **defaults: float) -> Config:
    """With a family's own defaults, which either key of a setting overrules."""
    return config.overriding(rope_parameters=config.get_section("rope_parameters").with_defaults(**defaults).values)


def read_rope(config: Config, head_dim: int, interleaved: bool = False) -> Rope:
    """M-RoPE's keys change nothing here: a token of text has the same position on all three axes."""
    settings = rope_settings(config)
    settings.require_unset(*_UNIMPLEMENTED)
    size = int(head_dim * settings.get_float("partial_rotary_factor", 1.0))
    if size % 2 or not 0 < size <= head_dim:
        settings.refuse("partial_rotary_factor", f"RoPE cannot turn {size} of a head's {head_dim} values in pairs")
    theta = settings.get_float("rope_theta")
    if theta <= 1:
        settings.refuse("rope_theta", "should be above 1")
    if settings.values["rope_type"] == "proportional":  # its pairs span the whole head, and the slowest stand still
        size = head_dim
    scale: Callable[[Config, list[float]], Rope] = settings.get_choice("rope_type", _SCALINGS)
    return replace(scale(settings, _base_frequencies(theta, size)), interleaved=interleaved)


def read_mrope_axes(config: Config, pairs: int, usual_sections: list[int]) -> tuple[int, ...]:
    """Interleaved M-RoPE: the pairs take time, height and width in turn, and time once an axis has had its section."""
    settings = rope_settings(config).with_defaults(mrope_section=usual_sections)
    settings.require_on("mrope_interleaved")
    listed = settings.get_list("mrope_section", 3)
    sections = [listed.get_int(key, minimum=0) for key in listed.values]
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def read_context(config: Config) -> int:
    """The longest sequence that the model is meant for. As in vLLM, linear and yarn scaling stretch it."""
    stated = config.get_int("max_position_embeddings")
    settings = rope_settings(config)
    if settings.values["rope_type"] == "linear":
        return int(stated * settings.get_float("factor"))
    if settings.values["rope_type"] == "yarn":
        return max(stated, int(settings.get_int("original_max_position_embeddings") * settings.get_float("factor")))
    return stated


def _base_frequencies(theta: float, size: int) -> list[float]:
    """theta^(-i / size), rounded to fp32 step by step as in transformers. A far position magnifies the last bit."""
    exponents = array("f", (i / size for i in range(0, size, 2)))
    periods = array("f", (theta**exponent for exponent in exponents))
    return [1 / period for period in periods]


def _unscaled(settings: Config, frequencies: list[float]) -> Rope:
    return Rope(tuple(frequencies))


def _linear(settings: Config, frequencies: list[float]) -> Rope:
    return Rope(tuple(frequency / settings.get_float("factor") for frequency in frequencies))


def _proportional(settings: Config, frequencies: list[float]) -> Rope:
    turning, factor = (
        int(len(frequencies) * settings.get_float("partial_rotary_factor", 1)),
        settings.get_float("factor", 1),
    )
    return Rope(tuple(frequency / factor if i < turning else 0.0 for i, frequency in enumerate(frequencies)))


def _blend(frequency: float, factor: float, kept: float) -> float:
    """Between the slowed frequency (kept = 0) and the original (kept = 1)."""
    kept = min(1.0, max(0.0, kept))
    return frequency * (kept + (1 - kept) / factor)


def _llama3(settings: Config, frequencies: list[float]) -> Rope:
    """Pairs that turn many times within the training length keep their speed; those that turn little are slowed."""
    factor, low, high = (settings.get_float(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = settings.get_int("original_max_position_embeddings") / math.tau
    return Rope(tuple(_blend(f, factor, (f * turns - low) / max(high - low, 1e-9)) for f in frequencies))


def _divided(settings: Config, frequencies: list[float]) -> Rope:
    """Each pair has a divisor. GGUF holds Llama 3's scaling in this form."""
    return Rope(_divided_by(settings, "divisors", frequencies))


def _divided_by(settings: Config, key: str, frequencies: list[float]) -> tuple[float, ...]:
    divisors = settings.get_list(key, len(frequencies))
    return tuple(f / divisors.get_float(entry) for f, entry in zip(frequencies, divisors.values, strict=True))


def _yarn(settings: Config, frequencies: list[float]) -> Rope:
    """The same idea with a ramp over the pairs' indices, and a temperature for the longer context."""
    factor, pairs = settings.get_float("factor"), len(frequencies)
    trained = settings.get_int("original_max_position_embeddings")
    settings.require_on("apply_yarn_scaling")
    if settings.get_float("extrapolation_factor", 1) != 1:
        settings.refuse("extrapolation_factor", "Tonnage supports only 1")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau)) / math.log(settings.get_float("rope_theta"))

    low, high = (
        pair_that_turns(settings.get_float("beta_fast", 32)),
        pair_that_turns(settings.get_float("beta_slow", 1)),
    )
    if settings.get_bool("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = (high - low) or 0.001

    mscale, all_dim = (settings.get_float(key, 0, positive=False) for key in ("mscale", "mscale_all_dim"))
    amplitude = yarn_gain(factor, mscale) / yarn_gain(factor, all_dim) if mscale and all_dim else yarn_gain(factor, 1)
    return Rope(
        tuple(_blend(frequency, factor, 1 - (i - low) / ramp) for i, frequency in enumerate(frequencies)),
        settings.get_float("attention_factor", amplitude * settings.get_float("attn_factor", 1)),
    )


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _longrope(settings: Config, frequencies: list[float]) -> Rope:
    """Each pair has a divisor for sequences within the training length, and another for longer ones."""
    short, long = (_divided_by(settings, key, frequencies) for key in ("short_factor", "long_factor"))
    trained = settings.get_int("original_max_position_embeddings", minimum=2)
    stretch = settings.get_float("factor", settings.get_int("max_position_embeddings") / trained)
    amplitude = settings.get_float("attention_factor", math.sqrt(1 + math.log(max(stretch, 1), trained)))
    return Rope(short, amplitude, long_frequencies=long, short_tokens=trained)


_SCALINGS = {
    "default": _unscaled,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "divided": _divided,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
