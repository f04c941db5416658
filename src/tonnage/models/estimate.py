"""A `ModelSpec` to plan with, for a model that Tonnage cannot run: that of a planned family, or else an estimate."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import stored_tensors
from tonnage.core.options import Options
from tonnage.models.common import towers
from tonnage.models.common.builder import CheckpointLayout, SpecBuilder, linear
from tonnage.models.common.config import Config, UnknownArchitectureError
from tonnage.models.common.rope_config import read_context
from tonnage.models.config_files import load_config, stated_dtype
from tonnage.models.families import deepseek
from tonnage.models.planned.builder import OutlineBuilder
from tonnage.models.planned.table import KNOWN_KEYS, PLANNED, planned_family
from tonnage.models.quantization.apply import QuantizationFlagError, with_quantization, with_scheme
from tonnage.models.quantization.modelopt import estimate_modelopt
from tonnage.models.quantization.schemes import UnknownQuantizationError
from tonnage.models.quantization.settings import find_settings
from tonnage.models.registry import fit_windows, load_spec
from tonnage.spec.formats import Affine
from tonnage.spec.layer import Body, Branch, Layer, Projection
from tonnage.spec.mixers import LinearAttention
from tonnage.spec.mlps import DenseMlp, Moe
from tonnage.spec.model import ModelSpec
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights import Matrix

_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "model_dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num", "num_attention_groups"),
    "head_dim": ("kv_channels", "attention_head_dim"),
    "intermediate_size": ("ffn_dim", "ffn_hidden_size", "n_inner", "d_ff"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "max_seq_len", "max_sequence_length", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k", "moe_topk", "top_k_experts"),
    "hidden_act": ("hidden_activation", "activation_function", "activation"),
}
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|Chat")
_UNUSUAL = re.compile("mamba|^ssm_|hybrid_override|^layers_block_type|^block_configs|^is_encoder_decoder|^state_size")
_KINDS = {f"{kind}_attention": kind for kind in ("full", "chunked", "sliding", "linear")}  # chunked counts as full
# Words of the keys that may change a model's memory, and those of such keys that are read here or change none.
_SIZING = re.compile(
    "index|compress|sparse|chunk|window|expert|moe|gram|shar|linear|conv|state|layer|kv|head|_dim|_size|_rank|_pattern"
    "|^hc_"
)
_UNDERSTOOD = re.compile(
    "eps|_token_|^output_|^mtp|nextn|dropout|_coef|_scal|chunk_size_feed_forward|^(use_)?sliding_window(_pattern)?$"
    "|^layer_types$|^(q|kv)_lora_rank$|^(qk_nope|qk_rope|qk|v)_head_dim$|^linear_(num_)?(key|value)_head|no_repeat"
    "|^(moe_|shared_|shared_expert_)?intermediate_size(_mlp)?$|^(n|num)_shared_experts$|^mlp_only_layers$"
    "|^decoder_sparse_step$|^interleave_moe_layer_step$"
)
_TOWER = re.compile("vision|visual|audio|projector|^mlp1")
_LAYER = re.compile(r"(?<!mtp)\.(?:layers|h|blocks)\.(\d+)\.")


class PlanningSpec(NamedTuple):
    """A spec to plan with, and what was assumed if it is only an estimate."""

    spec: ModelSpec
    obstacle: str | None = None  # why Tonnage cannot run it
    assumptions: tuple[str, ...] = ()  # with any, the sizes of its weights or its caches may be wrong
    notes: tuple[str, ...] = ()


def describe_for_planning(files: ModelFiles, options: Options) -> PlanningSpec:
    """The model's own spec, or an estimate if Tonnage lacks its architecture or its quantization format."""
    try:
        return PlanningSpec(load_spec(files, options))
    except UnknownQuantizationError:
        settings = find_settings(load_config(files, options), files)
        spec, assumption = _roughly_quantized(load_spec(files, options, as_floats=True), settings)
        return PlanningSpec(spec, "it does not read this quantization format", (assumption,))
    except UnknownArchitectureError as unknown:
        if files.gguf:  # an estimate would not know the types of its tensors
            raise
        config = load_config(files, options)
        if family := planned_family(config):
            return _as_planned_family(files, options, config, family)
        return _as_ordinary_decoder(files, options, config, unknown.param)


def _as_planned_family(files: ModelFiles, options: Options, whole: Config, family: str) -> PlanningSpec:
    name, is_wrapped = _name(whole), whole.has("text_config")
    text = whole.get_section("text_config") if is_wrapped else whole
    layout = CheckpointLayout(prefix="language_model." if is_wrapped else "")
    dtype = options.dtype or stated_dtype(whole) or "bf16"
    b = OutlineBuilder(text.with_defaults(**whole.values), name, dtype, layout, find_settings(whole, files))
    spec = PLANNED[family](b)
    notes = ["Its weights and caches follow from its architecture. Its activations and speed are rough."]
    if whole.has("vision_config"):
        spec = replace(spec, tower_parameters=_tower_parameters(whole.get_section("vision_config"), spec.hidden_size))
        notes.append("The plan is for text: its image encoder counts in the parameters, roughly, but gets no memory.")
    if is_wrapped:
        spec = towers.with_tower(spec, spec.tower_parameters)
    quantized, of_formats = _quantized(spec, whole, files, options)
    # The settings of these checkpoints do not mention the matrices to which the family itself gives a format.
    given = {matrix.parts[0].module: matrix for matrix in spec.matrices if matrix.quantized}
    spec = map_matrices(quantized, lambda matrix: given.get(matrix.parts[0].module, matrix)) if given else quantized
    unread = [key for key in _unread_keys(text) if not KNOWN_KEYS.match(key)]
    assumptions = (*sorted(b.assumptions), *of_formats, *_take_no_memory(unread), *_float_experts(spec, b.settings))
    spec = fit_windows(spec, options.disable_sliding_window)
    return PlanningSpec(spec, f"it does not implement {name} yet", assumptions, tuple(notes))


def _take_no_memory(keys: Sequence[str]) -> Iterator[str]:
    if keys:
        yield f"these keys, which it does not understand, take no memory: {', '.join(keys):.400}"


def _float_experts(spec: ModelSpec, settings: Config) -> Iterator[str]:
    """Quantization settings that reach no expert probably call the modules otherwise than the spec does."""
    experts = [body.experts.down for body in spec.bodies if isinstance(body, Moe)]
    if settings.values and experts and not any(matrix.quantized for matrix in experts):
        yield "its experts are floats, as its quantization settings seem to name none of them"


def _quantized(
    spec: ModelSpec, config: Config, files: ModelFiles, options: Options
) -> tuple[ModelSpec, tuple[str, ...]]:
    """With the checkpoint's formats, and what was assumed if Tonnage does not read them."""
    try:
        return with_quantization(spec, config, files, options.quantization), ()
    except QuantizationFlagError:
        raise
    except InputError:
        spec, assumption = _roughly_quantized(spec, find_settings(config, files))
        return spec, (assumption,)


def _name(config: Config) -> str:
    return f"{config.get_list('architectures').values.get('architectures[0]') or config.values.get('model_type')!s:.80}"


def _as_ordinary_decoder(files: ModelFiles, options: Options, config: Config, param: str | None) -> PlanningSpec:
    try:
        return _Estimator(files, options, config).describe()
    except QuantizationFlagError:
        raise
    except InputError as error:
        name = f"{config.values.get('architectures') or config.values.get('model_type')!s:.80}".strip("[']")
        raise InputError(f"Tonnage cannot run {name}, nor plan it as an ordinary decoder: {error}", param) from None


class _Estimator:
    """Reads an unknown architecture's config as that of a Llama-like decoder."""

    def __init__(self, files: ModelFiles, options: Options, whole: Config) -> None:
        self._files, self._options, self._whole = files, options, whole
        self._name = _name(whole)
        if whole.values.get("architectures") and not _GENERATES.search(self._name):
            raise InputError("it does not generate text")
        text = whole.get_section(whole.first_key("text_config", "llm_config", "language_config"))
        self._config = _in_usual_keys(text.with_defaults(**whole.values) if text.values else whole)
        if unusual := [key for key, value in self._config.values.items() if value and _UNUSUAL.search(key)]:
            raise InputError(f"it has {unusual[0]!r:.80}")

    def describe(self) -> PlanningSpec:
        spec, whole = self._spec(), self._whole
        notes = [_shape_in_words(spec), *_take_no_memory(_unread_keys(self._config))]
        is_quantized = bool(find_settings(whole, self._files).values)
        tensors = {} if is_quantized else stored_tensors(self._files)
        if tensors:
            # Some checkpoints store causal masks, which have four dimensions.
            spec = self._matched({name: math.prod(t.shape) for name, t in tensors.items() if len(t.shape) != 4})
            notes.append("the parameters are counted in the safetensors headers")
        elif whole.has("vision_config"):
            spec = replace(
                spec, tower_parameters=_tower_parameters(whole.get_section("vision_config"), spec.hidden_size)
            )
        if not (self._options.dtype or stated_dtype(whole) or stated_dtype(self._config)):
            notes.append("it runs in 16 bits, as its config states no dtype")
        if spec.tower_parameters:
            notes.append("its image encoder counts in the parameters, but gets no memory")
        spec, assumptions = _quantized(spec, whole, self._files, self._options)
        guessed = _float_experts(spec, find_settings(whole, self._files))
        spec = fit_windows(spec, self._options.disable_sliding_window)
        return PlanningSpec(spec, f"it does not implement {self._name}", (*notes, *assumptions, *guessed))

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
        plain = {key: config.values[key] for key in config.values if key in _ALIASES or _is_size(key)}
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


def _unread_keys(config: Config) -> list[str]:
    """Those that are set, and whose names suggest that they change the memory."""
    usual = {*_ALIASES, *(alias for aliases in _ALIASES.values() for alias in aliases)}
    keys = (key for key, value in config.values.items() if value and key not in usual)
    return [key for key in keys if _SIZING.search(key) and not _UNDERSTOOD.search(key)]


def _in_usual_keys(config: Config) -> Config:
    found = {key: config.values.get(config.first_key(key, *others)) for key, others in _ALIASES.items()}
    if config.get_bool("multi_query", False) and not config.get_bool("new_decoder_architecture", False):
        found["num_key_value_heads"] = 1
    return config.overriding(**found)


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


def _tower_parameters(vision: Config, hidden: int) -> int:
    """A vision transformer, and two layers that project merged patches to the text's width."""
    width = vision.get_int(vision.first_key("embed_dim", "width", "vt_hidden_size", "hidden_size"), 1024)
    depth = vision.get_int(vision.first_key("depth", "layers", "vt_num_hidden_layers", "num_hidden_layers"), 24)
    mlp = (3 if vision.values.get("hidden_act") == "silu" else 2) * vision.get_int("intermediate_size", 4 * width)
    merged = width * vision.get_int("spatial_merge_size", 1) ** 2
    return depth * width * (4 * width + mlp) + merged * (merged + hidden)


def _roughly_quantized(spec: ModelSpec, settings: Config) -> tuple[ModelSpec, str]:
    if settings.values.get("quant_method") == "modelopt":
        algorithm = f"{settings.values['quant_algo']!s:.40}"
        spec = with_scheme(spec, estimate_modelopt(settings))
        return spec, f"its weights stay as NVIDIA's ModelOpt stored them ({algorithm})"
    method = str(settings.values.get("quant_method")).lower()
    if "fp4" in method or settings.get_bool("load_in_4bit", False) or settings.values.get("bits") == 4:
        bits = 4
    elif "8" in method or settings.get_bool("load_in_8bit", False) or settings.values.get("bits") == 8:
        bits = 8
    else:
        settings.refuse("quant_method", "Tonnage does not read it, and cannot tell how large its weights are")
    quantized = Affine("int4" if bits == 4 else "int8", 64, "unpacked")

    def change(matrix: Matrix) -> Matrix:
        if matrix.kept_as != "stored" or matrix in (*spec.tables, spec.head):
            return matrix
        return replace(matrix, parts=tuple(replace(part, quantized=quantized) for part in matrix.parts))

    return map_matrices(spec, change), f"its layers' matrices take {bits}.25 bits a weight, scales included"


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
