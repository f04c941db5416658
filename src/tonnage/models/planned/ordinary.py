"""An estimate for an unknown architecture, whose config is read as that of an ordinary decoder."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import stored_tensors
from tonnage.core.options import Options
from tonnage.models.common.builder import CheckpointLayout, SpecBuilder, linear
from tonnage.models.common.config import Config
from tonnage.models.common.rope_config import read_context
from tonnage.models.common.vit import rough_parameters
from tonnage.models.config_files import stated_dtype
from tonnage.models.families import deepseek
from tonnage.models.planned.formats import float_experts, with_formats
from tonnage.models.planned.keys import ALIASES, architecture_name, in_usual_keys, unread_keys, unread_keys_note
from tonnage.models.quantization.settings import find_settings
from tonnage.spec.layer import Body, Branch, Layer, Projection
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import LinearAttention
from tonnage.spec.sublayers.mlps import DenseMlp, Moe

_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|Chat")
_UNUSUAL = re.compile("mamba|^ssm_|hybrid_override|^layers_block_type|^block_configs|^is_encoder_decoder|^state_size")
_KINDS = {f"{kind}_attention": kind for kind in ("full", "chunked", "sliding", "linear")}  # chunked counts as full
_TOWER = re.compile("vision|visual|audio|projector|^mlp1")
_LAYER = re.compile(r"(?<!mtp)\.(?:layers|h|blocks)\.(\d+)\.")


class Estimator:
    """Reads an unknown architecture's config as that of a Llama-like decoder."""

    def __init__(self, files: ModelFiles, options: Options, whole: Config) -> None:
        self._files, self._options, self._whole = files, options, whole
        self._name = architecture_name(whole)
        if whole.values.get("architectures") and not _GENERATES.search(self._name):
            raise InputError("it does not generate text")
        text = whole.get_section(whole.first_key("text_config", "llm_config", "language_config"))
        self._config = in_usual_keys(text.with_defaults(**whole.values) if text.values else whole)
        if unusual := [key for key, value in self._config.values.items() if value and _UNUSUAL.search(key)]:
            raise InputError(f"it has {unusual[0]!r:.80}")

    def describe(self) -> tuple[ModelSpec, tuple[str, ...]]:
        """The spec, and what it assumes."""
        spec, whole = self._spec(), self._whole
        notes = [_shape_in_words(spec), *unread_keys_note(unread_keys(self._config))]
        is_quantized = bool(find_settings(whole, self._files).values)
        tensors = {} if is_quantized else stored_tensors(self._files)
        if tensors:
            # Some checkpoints store causal masks, which have four dimensions.
            spec = self._matched({name: math.prod(t.shape) for name, t in tensors.items() if len(t.shape) != 4})
            notes.append("the parameters are counted in the safetensors headers")
        elif whole.has("vision_config"):
            spec = replace(
                spec, tower_parameters=rough_parameters(whole.get_section("vision_config"), spec.hidden_size)
            )
        if not (self._options.dtype or stated_dtype(whole) or stated_dtype(self._config)):
            notes.append("it runs in 16 bits, as its config states no dtype")
        if spec.tower_parameters:
            notes.append("its image encoder counts in the parameters, but gets no memory")
        spec, assumptions = with_formats(spec, whole, self._files, self._options)
        guessed = float_experts(spec, find_settings(whole, self._files))
        return spec, (*notes, *assumptions, *guessed)

    def _matched(self, counts: Mapping[str, int]) -> ModelSpec:
        """With MLPs as much wider or narrower as makes the layers as large as the checkpoint's."""
        tied = not any(re.search(r"(lm_head|embed_out|output|output_layer)\.weight$", name) for name in counts)
        self._config = self._config.overriding(tie_word_embeddings=tied)
        tower = sum(count for name, count in counts.items() if _TOWER.search(name))
        spec, wider = self._spec(), self._spec(2.0)
        places = ((_LAYER.search(f".{name}"), count) for name, count in counts.items() if not _TOWER.search(name))
        stored = sum(count for place, count in places if place and int(place[1]) < len(spec.layers))
        assumed = sum(weight.parameters for layer in spec.layers for weight in layer.weights)
        stretch = 1 + (stored - assumed) / (wider.parameters - spec.parameters)
        return replace(self._spec(stretch) if stored and stretch > 0 else spec, tower_parameters=tower)

    def _spec(self, stretch: float = 1.0) -> ModelSpec:
        dtype = self._options.dtype or stated_dtype(self._whole) or stated_dtype(self._config) or "bf16"
        config = self._config
        activation = str(config.values.get("hidden_act") or ("gelu" if config.has("n_layer") else "silu"))
        gated = not re.search("gelu|relu", activation.lower()) or "gemma" in self._name.lower()
        # Two matrices hold as much as three that are a third narrower.
        stretch *= 1 if gated else 2 / 3
        # What does not change a size is set to what the shared blocks accept.
        plain = {key: config.values[key] for key in config.values if key in ALIASES or _is_size(key)}
        plain |= {"max_position_embeddings": _context(config), "hidden_act": "silu"}
        b = SpecBuilder(replace(config, values=plain), self._name, dtype, CheckpointLayout())
        return b.model(self._layer(b, index, self._mlp(b, index, stretch)) for index in b.indices)

    def _layer(self, b: SpecBuilder, index: int, mlp: Body) -> Layer:
        kind = self._kind(b, index)
        if kind == "linear":
            return b.layer(index, _linear_attention(b, index), mlp)
        if b.config.has("kv_lora_rank"):
            latent = b.overriding(head_dim=b.config.get_int("qk_rope_head_dim", maximum=4096))
            return b.layer(index, deepseek.latent_attention(latent, index), mlp)
        layer = b.layer(index, b.attention(index, sliding=kind == "sliding"), mlp)
        if not self._config.get_bool("attn_output_gate", b.config.has("linear_key_head_dim")):
            return layer
        gate = linear(b.at(index, "self_attn.q_proj"), b.heads * b.head_dim, b.hidden)
        return Layer((*layer.branches, Branch(layer.branches[0].norm, Projection(gate))))

    def _kind(self, b: SpecBuilder, index: int) -> str:
        config = self._config
        if config.has("layer_types"):
            return str(config.get_list("layer_types", len(b.indices)).get_choice(f"layer_types[{index}]", _KINDS))
        if (index + 1) % config.get_int("full_attention_interval", 1):
            return "linear"
        # Without a pattern that says which layers slide, all count as full, which can only overstate the cache.
        pattern = config.values.get("sliding_window_pattern")
        sliding = isinstance(pattern, int) and (index + 1) % config.get_int("sliding_window_pattern")
        return "sliding" if sliding and config.get_bool("use_sliding_window", True) else "full"

    def _mlp(self, b: SpecBuilder, index: int, stretch: float) -> Body:
        config = self._config

        def width(*keys: str) -> int:
            return max(1, round(stretch * config.get_int(config.first_key(*keys), 4 * b.hidden)))

        step = config.get_int(config.first_key("decoder_sparse_step", "interleave_moe_layer_step"), 1)
        dense = index < config.get_int("first_k_dense_replace", 0, minimum=0) or (index + 1) % step
        dense = dense or index in config.get_list("mlp_only_layers").values.values()
        if dense or config.get_int("num_experts", 0, minimum=0) < 2:
            return b.mlp(index, inner=width("intermediate_size_mlp", "intermediate_size"))
        inner = width("moe_intermediate_size", "intermediate_size")
        moe = b.overriding(inner=inner).moe(index, "num_experts", "inner")
        shared_key = config.first_key("shared_expert_intermediate_size", "shared_intermediate_size")
        shared = config.get_int(shared_key, 0, minimum=0)
        shared = shared or inner * config.get_int(
            config.first_key("n_shared_experts", "num_shared_experts"), 0, minimum=0
        )
        return replace(moe, shared=b.mlp(index, "shared_expert", inner=shared)) if shared else moe


def _is_size(key: str) -> bool:
    return key.endswith(("_dim", "_rank", "_heads")) or key in ("sliding_window", "tie_word_embeddings")


def _context(config: Config) -> int:
    try:
        return read_context(config)
    except InputError:  # RoPE settings of its own
        return config.get_int("max_position_embeddings")


def _linear_attention(b: SpecBuilder, index: int) -> LinearAttention:
    """A gated delta rule keeps a state of the same shape as lightning attention does."""
    config, at = b.config, b.at(index, "linear_attn")
    heads = config.get_int("linear_num_value_heads", b.heads, maximum=4096)
    size = config.get_int("linear_value_head_dim", b.head_dim, maximum=4096)
    keys = config.get_int("linear_num_key_heads", heads) * config.get_int("linear_key_head_dim", size)
    return LinearAttention(
        qkv=linear(f"{at}.in_proj_qkv", 2 * keys + heads * size, b.hidden),
        activation="silu",
        decays=(1.0,) * heads,
        head_dim=size,
        norm=b.norm(f"{at}.norm", heads * size),
        gate=linear(f"{at}.in_proj_z", heads * size, b.hidden),
        out=linear(f"{at}.out_proj", b.hidden, heads * size),
    )


def _shape_in_words(spec: ModelSpec) -> str:
    mixers = [layer.mixer for layer in spec.layers]
    linears = sum(isinstance(mixer, LinearAttention) for mixer in mixers)
    sliding = sum(bool(getattr(mixer, "window", None)) for mixer in mixers)
    counts = {"full": len(mixers) - linears - sliding, "sliding": sliding, "linear": linears}
    attention = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    bodies = (branch.body for branch in spec.layers[-1].branches)
    mlp = next(body for body in bodies if isinstance(body, DenseMlp | Moe))
    experts = f"{mlp.router.rows} experts, {mlp.routing.top_k} to a token" if isinstance(mlp, Moe) else "dense MLPs"
    return f"it is an ordinary decoder with {attention} attention layers, and {experts}"
