"""Whisper's spec, read from its config: an encoder for 30 s of audio, and a decoder. transformers has its layers."""

from dataclasses import dataclass
from typing import Any

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import FloatType, Options
from tonnage.models.common.config import Config
from tonnage.models.config_files import load_config, stated_dtype

ARCHITECTURE = "WhisperForConditionalGeneration"
SAMPLE_RATE = 16_000
POSITION_SAMPLES = 320  # of one position of the encoder, which is also the step between two timestamps
WINDOW_POSITIONS = 1500
WINDOW_SAMPLES = WINDOW_POSITIONS * POSITION_SAMPLES

_FEATURES = "preprocessor_config.json"
_ACTIVATIONS = {name: name for name in ("gelu", "relu", "silu")}


@dataclass(frozen=True)
class WhisperStack:
    """The sizes of Whisper's encoder or decoder."""

    layers: int
    heads: int
    mlp_size: int


@dataclass(frozen=True)
class WhisperSpec:
    """A Whisper model's sizes, which take the place of a `ModelSpec`."""

    dtype: FloatType
    vocab_size: int
    max_context: int  # of the decoder
    mel_bins: int
    width: int
    activation: str
    encoder: WhisperStack
    decoder: WhisperStack

    @property
    def matrix_parameters(self) -> int:
        """Of the linear layers and the tables. The head is the token table."""
        encoder = self.encoder.layers * (4 * self.width + 2 * self.encoder.mlp_size) + WINDOW_POSITIONS
        decoder = self.decoder.layers * (8 * self.width + 2 * self.decoder.mlp_size) + self.max_context
        return self.width * (encoder + decoder + self.vocab_size)

    @property
    def parameters(self) -> int:
        """With the convolutions, the norms and the biases, of which keys have none."""
        convolutions = self.width * (3 * self.mel_bins + 3 * self.width + 2)
        encoder = self.encoder.layers * (8 * self.width + self.encoder.mlp_size) + 2 * self.width
        decoder = self.decoder.layers * (13 * self.width + self.decoder.mlp_size) + 2 * self.width
        return self.matrix_parameters + convolutions + encoder + decoder

    def library_config(self) -> dict[str, Any]:
        """The keywords of transformers' WhisperConfig. Only values that were checked reach it."""
        stacks = {"encoder": self.encoder, "decoder": self.decoder}
        return {
            "vocab_size": self.vocab_size,
            "max_target_positions": self.max_context,
            "num_mel_bins": self.mel_bins,
            "d_model": self.width,
            "activation_function": self.activation,
            **{f"{name}_layers": stack.layers for name, stack in stacks.items()},
            **{f"{name}_attention_heads": stack.heads for name, stack in stacks.items()},
            **{f"{name}_ffn_dim": stack.mlp_size for name, stack in stacks.items()},
        }


def load_whisper(files: ModelFiles, options: Options) -> WhisperSpec | None:
    """None if the model is of another kind."""
    config = load_config(files, options)
    if config.values.get("model_type") != "whisper":
        return None
    if config.values.get("architectures") not in (None, [], [ARCHITECTURE], ["WhisperModel"]):
        config.refuse("architectures", f"of Whisper's forms, Tonnage supports {ARCHITECTURE}")
    if config.get_int("max_source_positions", WINDOW_POSITIONS) != WINDOW_POSITIONS:
        config.refuse("max_source_positions", f"Tonnage supports {WINDOW_POSITIONS}, which is 30 s")
    config.require_unset("quantization_config")
    config.require_on("tie_word_embeddings")
    return WhisperSpec(
        dtype=options.dtype or stated_dtype(config) or "fp32",
        vocab_size=config.get_int("vocab_size"),
        max_context=config.get_int("max_target_positions", 448, minimum=16, maximum=WINDOW_POSITIONS),
        mel_bins=config.get_int("num_mel_bins", 80),
        width=config.get_int("d_model"),
        activation=config.get_choice("activation_function", _ACTIVATIONS, "gelu"),
        encoder=_stack(config, "encoder"),
        decoder=_stack(config, "decoder"),
    )


def require_usual_features(files: ModelFiles, spec: WhisperSpec) -> None:
    """The spectrogram is always that of the published models."""
    stated = Config(files.json(_FEATURES) or {}, f"{_FEATURES} of {files.name}")
    usual = {"sampling_rate": SAMPLE_RATE, "chunk_length": 30, "hop_length": POSITION_SAMPLES // 2, "n_fft": 400}
    stated.require_usual(
        usual | {"feature_size": spec.mel_bins, "padding_value": 0, "padding_side": "right", "dither": 0}
    )


def _stack(config: Config, name: str) -> WhisperStack:
    heads = config.get_int(f"{name}_attention_heads")
    if config.get_int("d_model") % heads:
        config.refuse(f"{name}_attention_heads", "should divide d_model")
    return WhisperStack(config.get_int(f"{name}_layers", maximum=1024), heads, config.get_int(f"{name}_ffn_dim"))
