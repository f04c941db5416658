"""What the families that wrap a text model and an image tower share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.models.blueprint import Blueprint
from tonnage.models.config import Config
from tonnage.models.image_tower import Colour, Vit
from tonnage.models.spec import ModelSpec

# transformers has saved these models under three sets of names. The first is the published one.
_ALIASES = (
    ("language_model.model.", "language_model.model."),
    ("language_model.lm_head.", "language_model.lm_head."),
    ("language_model.", "language_model.model."),
    ("model.language_model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
    ("model.", ""),
)
_TOWERS = {
    "model": ("vision_tower.", "multi_modal_projector."),
    "consolidated": ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm."),
}
ACTIVATIONS = {name: name for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu")}


@dataclass(frozen=True)
class Processor:
    """How images are prepared: as the model's files say, if it has them, and then as the user does."""

    stated: Config
    asked: Mapping[str, Any]
    max_pixels: int

    @classmethod
    def load(cls, files: ModelFiles, asked: Mapping[str, Any], max_pixels: int) -> "Processor":
        if (values := files.json("preprocessor_config.json")) is not None:
            return cls(Config(values, f"preprocessor_config.json of {files.name}"), asked, max_pixels)
        whole = Config(files.json("processor_config.json") or {}, f"processor_config.json of {files.name}")
        return cls(whole.section("image_processor"), asked, max_pixels)

    def settings(self, *changeable: str) -> Config:
        if unknown := [key for key in self.asked if key not in changeable]:
            raise InputError(
                f"--mm-processor-kwargs has {unknown[0]!r:.80}; this model takes {', '.join(changeable)}",
                "mm_processor_kwargs",
            )
        self.stated.require_on("do_resize", "do_rescale", "do_normalize")
        origin = f"--mm-processor-kwargs or {self.stated.origin}" if self.asked else self.stated.origin
        return Config({**self.stated.values, **self.asked}, origin)

    def common(
        self, config: Config, token_key: str, token: int, text: ModelSpec, mean: Colour, std: Colour
    ) -> dict[str, Any]:
        """The fields that every tower has, but for its shape. `token`, `mean` and `std` are the family's usual ones."""
        config = config.assuming(**{token_key: token})
        return {
            "token": config.count(token_key, least=0),
            "hidden": text.hidden_size,
            "mean": self._colour("image_mean", mean, positive=False),
            "std": self._colour("image_std", std, positive=True),
            "max_pixels": self.max_pixels,
        }

    def _colour(self, key: str, usual: Colour, positive: bool) -> Colour:
        channels = self.stated.assuming(**{key: usual}).entries(key, 3)
        return tuple(channels.number(name, positive=positive) for name in channels.values)


def read_vit(vision: Config, usual: Vit) -> Vit:
    vit = Vit(
        width=vision.count("hidden_size", usual.width),
        inner=vision.count("intermediate_size", usual.inner),
        layers=vision.count("num_hidden_layers", usual.layers, most=4096),
        heads=vision.count("num_attention_heads", usual.heads),
        patch=vision.count("patch_size", usual.patch),
        side=vision.count("image_size", usual.side),
        activation=vision.choice("hidden_act", ACTIVATIONS, usual.activation),
        eps=vision.number("layer_norm_eps", usual.eps),
    )
    if vit.width % vit.heads:
        vision.refuse("num_attention_heads", f"should divide the hidden_size of {vit.width}")
    if vit.patch > vit.side:
        vision.refuse("patch_size", f"should be at most the image_size of {vit.side}")
    return vit


def read_merge(config: Config, key: str, vit: Vit) -> int:
    merge = config.count(key, 2)
    if (across := vit.side // vit.patch) % merge:
        config.refuse(key, f"should divide the {across} patches of a tile's side")
    return merge


def up_to_output(vit: Vit, config: Config, key: str, usual: int) -> Vit:
    """`key` is an index into the hidden states, of which the first is the patches' embedding."""
    index = config.count(key, usual, least=-vit.layers, most=vit.layers)
    return replace(vit, layers=index % (vit.layers + 1))


def text_model(b: Blueprint, *model_types: str) -> Blueprint:
    text = b.config.section("text_config")
    text.choice("model_type", dict.fromkeys(model_types), model_types[0])
    # The wrapper says true by default, even around an untied model, so only its false counts.
    if not b.config.flag("tie_word_embeddings", True):
        text = text.overriding(tie_word_embeddings=False)
    return replace(b, config=text).laid_out(prefix="language_model." if b.layout.stem == "model" else "")


def with_tower(text: ModelSpec, parameters: int) -> ModelSpec:
    unused = (*text.unused_prefixes, *_TOWERS[text.weight_stem])
    return replace(text, tower_parameters=parameters, unused_prefixes=unused, prefix_aliases=_ALIASES)


def siglip_parameters(vision: Config) -> int:
    width, inner = vision.count("hidden_size", 768), vision.count("intermediate_size", 3072)
    patch = vision.count("patch_size", 16)
    positions = (vision.count("image_size", 224) // patch) ** 2
    embeddings = width * (vision.count("num_channels", 3) * patch**2 + 1 + positions)
    layer = _vit_layer(width, inner)
    pooling = layer - width if vision.flag("vision_use_head", True) else 0  # a layer with one norm, and a probe
    return embeddings + vision.count("num_hidden_layers", 12) * layer + 2 * width + pooling


def clip_parameters(vit: Vit) -> int:
    """It has a class token, and a norm before and after its layers."""
    return vit.width * (1 + 3 * vit.patch**2 + (1 + vit.patches) + 4) + vit.layers * _vit_layer(vit.width, vit.inner)


def pixtral_parameters(vision: Config) -> int:
    width, inner = vision.count("hidden_size", 1024), vision.count("intermediate_size", 4096)
    embeddings = width * (vision.count("num_channels", 3) * vision.count("patch_size", 14) ** 2 + 1)
    return embeddings + vision.count("num_hidden_layers", 24) * width * (4 * width + 3 * inner + 2)


def _vit_layer(width: int, inner: int) -> int:
    """Attention, an MLP and two norms, all with biases."""
    return 4 * width * (width + 1) + inner * (width + 1) + width * (inner + 1) + 4 * width
