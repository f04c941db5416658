"""Gemma 4's encoders of images and audio: where a checkpoint holds them, and how many parameters they have."""

from tonnage.models.common.config import Config

ENCODER_PREFIXES = ("vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio.")
# The unified model's embedder of patches, from transformers' own names to the published ones.
ENCODER_ALIASES = (
    ("model.embed_vision.multimodal_embedder.", "embed_vision."),
    ("model.embed_vision.patch_", "vision_embedder.patch_"),
    ("model.embed_vision.pos_", "vision_embedder.pos_"),
)


def encoder_parameters(config: Config, text_type: str, hidden: int) -> int:
    """With their projections into the text model, whose width is `hidden`."""
    unified = text_type == "gemma4_unified_text"
    counters = {
        "vision_config": patch_embedder_parameters if unified else vision_tower_parameters,
        "audio_config": _frame_embedder if unified else _audio_tower,
    }
    return sum(count(config.get_section(key), hidden) for key, count in counters.items() if config.has(key))


def vision_tower_parameters(vision: Config, hidden: int) -> int:
    width, head_dim = vision.get_int("hidden_size", 768), vision.get_int("head_dim", 64)
    heads = vision.get_int("num_attention_heads", 12) + vision.get_int("num_key_value_heads", 12)
    layer = width * (2 * heads * head_dim + 3 * vision.get_int("intermediate_size", 3072) + 4) + 2 * head_dim
    embeddings = 3 * vision.get_int("patch_size", 16) ** 2 + 2 * vision.get_int("position_embedding_size", 10240)
    return width * (embeddings + hidden) + vision.get_int("num_hidden_layers", 16) * layer


def _audio_tower(audio: Config, hidden: int) -> int:
    """Two convolutions, then conformer layers: two MLPs, attention with relative keys, and a gated convolution."""
    width, out = audio.get_int("hidden_size", 1024), audio.get_int("output_proj_dims", 1536)
    channels = audio.get_list("subsampling_conv_channels")
    first, second = (channels.get_int(f"subsampling_conv_channels[{i}]", usual) for i, usual in enumerate((128, 32)))
    subsampling = 10 * first + second * (9 * first + 1) + first // 4 * second * width
    head_dim = width // audio.get_int("num_attention_heads", 8)
    layer = width * (24 * width + 9 + audio.get_int("conv_kernel_size", 5)) + head_dim
    return subsampling + audio.get_int("num_hidden_layers", 12) * layer + out * (width + 1 + hidden)


def patch_embedder_parameters(vision: Config, hidden: int) -> int:
    """The unified model has no tower: one GEMM between layer norms, and a position for each axis."""
    patch = 3 * (vision.get_int("patch_size", 16) * vision.get_int("pooling_kernel_size", 3)) ** 2
    width, positions = vision.get_int("mm_embed_dim", 3840), vision.get_int("mm_posemb_size", 1120)
    return 2 * patch + width * (patch + 5 + 2 * positions) + vision.get_int("output_proj_dims", 3840) * hidden


def _frame_embedder(audio: Config, hidden: int) -> int:
    return audio.get_int("audio_embed_dim", 640) * hidden
