"""Mistral: Llama with a sliding window, which later versions set to null."""

from tonnage.core.options import FloatType
from tonnage.models import llama
from tonnage.models.config import Config
from tonnage.models.spec import ModelSpec


def describe(config: Config, architecture: str, dtype: FloatType) -> ModelSpec:
    config = Config({"sliding_window": 4096, "num_key_value_heads": 8, **config.values}, config.origin)
    window = config.count("sliding_window") if config.has("sliding_window") else None
    return llama.describe(config, architecture, dtype, window)
