"""Reads a vision transformer from a config, and counts the parameters of each kind."""

from dataclasses import replace

from tonnage.models.common.config import Config
from tonnage.spec.image_tower import Vit

ACTIVATIONS = {name: name for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu")}


def read_vit(vision: Config, usual: Vit) -> Vit:
    vit = Vit(
        width=vision.get_int("hidden_size", usual.width),
        inner=vision.get_int("intermediate_size", usual.inner),
        layers=vision.get_int("num_hidden_layers", usual.layers, maximum=4096),
        heads=vision.get_int("num_attention_heads", usual.heads),
        patch=vision.get_int("patch_size", usual.patch),
        side=vision.get_int("image_size", usual.side),
        activation=vision.get_choice("hidden_act", ACTIVATIONS, usual.activation),
        eps=vision.get_float("layer_norm_eps", usual.eps),
    )
    if vit.width % vit.heads:
        vision.refuse("num_attention_heads", f"should divide the hidden_size of {vit.width}")
    if vit.patch > vit.side:
        vision.refuse("patch_size", f"should be at most the image_size of {vit.side}")
    return vit


def read_merge(config: Config, key: str, vit: Vit) -> int:
    merge = config.get_int(key, 2)
    if (across := vit.side // vit.patch) % merge:
        config.refuse(key, f"should divide the {across} patches of a tile's side")
    return merge


def up_to_output(vit: Vit, config: Config, key: str, usual: int) -> Vit:
    """`key` is an index into the hidden states, of which the first is the patches' embedding."""
    index = config.get_int(key, usual, minimum=-vit.layers, maximum=vit.layers)
    return replace(vit, layers=index % (vit.layers + 1))


def read_axial_theta(vision: Config, head_dim: int, usual: float) -> float:
    """The base of a RoPE that turns half of a head by a patch's line, and half by its column."""
    if head_dim % 4:
        vision.refuse("hidden_size", f"RoPE cannot turn heads of {head_dim} values in pairs, along two axes")
    rope = vision.get_section("rope_parameters")
    rope.get_choice("rope_type", dict.fromkeys(("axial", "default")), "axial")
    return rope.get_float("rope_theta", vision.get_float("rope_theta", usual))


def siglip_parameters(vision: Config) -> int:
    width, inner = vision.get_int("hidden_size", 768), vision.get_int("intermediate_size", 3072)
    patch = vision.get_int("patch_size", 16)
    positions = (vision.get_int("image_size", 224) // patch) ** 2
    embeddings = width * (vision.get_int("num_channels", 3) * patch**2 + 1 + positions)
    layer = layer_parameters(width, inner)
    pooling = layer - width if vision.get_bool("vision_use_head", True) else 0  # a layer with one norm, and a probe
    return embeddings + vision.get_int("num_hidden_layers", 12) * layer + 2 * width + pooling


def clip_parameters(vit: Vit) -> int:
    """It has a class token, and a norm before and after its layers."""
    return vit.width * (1 + 3 * vit.patch**2 + (1 + vit.patches) + 4) + vit.layers * layer_parameters(
        vit.width, vit.inner
    )


def pixtral_parameters(vision: Config) -> int:
    width, inner = vision.get_int("hidden_size", 1024), vision.get_int("intermediate_size", 4096)
    embeddings = width * (vision.get_int("num_channels", 3) * vision.get_int("patch_size", 14) ** 2 + 1)
    return embeddings + vision.get_int("num_hidden_layers", 24) * width * (4 * width + 3 * inner + 2)


def layer_parameters(width: int, inner: int) -> int:
    """Attention, an MLP and two norms, all with biases."""
    return 4 * width * (width + 1) + inner * (width + 1) + width * (inner + 1) + 4 * width


def rough_parameters(vision: Config, hidden: int) -> int:
    """Of any vision transformer, and of two layers that project merged patches to the text's width."""
    width = vision.get_int(vision.first_key("embed_dim", "width", "vt_hidden_size", "hidden_size"), 1024)
    depth = vision.get_int(vision.first_key("depth", "layers", "vt_num_hidden_layers", "num_hidden_layers"), 24)
    mlp = (3 if vision.values.get("hidden_act") == "silu" else 2) * vision.get_int("intermediate_size", 4 * width)
    merged = width * vision.get_int("spatial_merge_size", 1) ** 2
    return depth * width * (4 * width + mlp) + merged * (merged + hidden)
