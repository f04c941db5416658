"""The builder of specs that are only planned, with the blocks that several such families share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.config import Config
from tonnage.spec.layer import Branch, Layer
from tonnage.spec.sublayers.mlps import Activation, DenseMlp, Moe
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.formats import Mxfp4, Nvfp4, WeightFormat
from tonnage.spec.weights.tensors import Matrix, Vector

MXFP4, NVFP4 = Mxfp4("fp4_packed"), Nvfp4("fp4_modelopt")


@dataclass(frozen=True)
class OutlineBuilder(SpecBuilder):
    """A `SpecBuilder` that reads only what takes memory, so it accepts any RoPE, activation and kind of layer."""

    settings: Config  # the checkpoint's quantization; empty if it holds floats
    assumptions: set[str] = field(default_factory=set)  # of what the config leaves open; the builder's copies share it

    @property
    def is_fp8(self) -> bool:
        return self.settings.values.get("quant_method") == "fp8"

    @cached_property
    def rope(self) -> Rope:
        return Rope(())

    @cached_property
    def activation(self) -> Activation:
        return "silu"

    def layer_is(self, index: int, kind: str, usually: bool) -> bool:
        return self.entry("layer_types", index) == kind if self.config.has("layer_types") else usually

    def entry(self, key: str, index: int) -> object:
        """A layer's entry in a list, which may go on for draft layers."""
        entries = self.config.get_list(key).values
        if len(entries) < len(self.indices):
            self.config.refuse(key, f"should have an entry for each of the {len(self.indices)} layers")
        return entries[f"{key}[{index}]"]

    def numbers(self, key: str, within: str | None = None) -> list[int]:
        """A list of whole numbers, such as some layers' indices, perhaps `within` a section. An absent one is empty."""
        entries = (self.config.get_section(within) if within else self.config).get_list(key)
        return [entries.get_int(name, minimum=0) for name in entries.values]

    def projection(self, index: int, name: str, rows: int, columns: int | None = None) -> Matrix:
        """One of the mixer's matrices. Unless `columns` says otherwise, it reads the hidden state."""
        return linear(self.at(index, self.layout.mixer, name), rows, columns or self.hidden)

    def floats(self, index: int, name: str, rows: int, columns: int | None = None) -> Matrix:
        """A projection that no checkpoint quantizes."""
        return replace(self.projection(index, name, rows, columns), kept_as="floats")

    def vector(self, index: int, name: str, size: int) -> Vector:
        return Vector(self.at(index, self.layout.mixer, name), size)

    def has_experts(self, index: int) -> bool:
        config = self.config
        if config.has("mlp_layer_types"):
            return self.entry("mlp_layer_types", index) != "dense"
        if isinstance(config.values.get("moe_layer_freq"), list):
            return bool(self.entry("moe_layer_freq", index))
        first = config.get_int("first_k_dense_replace", 0, minimum=0)
        return index >= first and index % config.get_int("moe_layer_freq", 1) == 0

    def moe(self, index: int, count_key: str, inner_key: str, **routing: Any) -> Moe:
        """The first expert's name stands for all, since matching every name to the settings would take seconds."""
        moe = super().moe(index, count_key, inner_key, **routing)
        experts = self.mlp(index, "experts", "0", inner=moe.experts.down.columns, count=moe.router.rows)
        stated = self.settings.with_defaults(expert_dtype=self.config.values.get("expert_dtype"))
        key = stated.first_key("store_dtype", "expert_dtype")
        if self.is_fp8 and stated.get_choice(key, {"fp4": True, "mxfp4": True, "fp8": False}, "fp8"):
            stored = NVFP4 if str(stated.values.get("moe_quant_algo")).upper() == "NVFP4" else MXFP4
            experts = map_matrices(experts, lambda matrix: _stored_as(matrix, stored))
        return replace(moe, experts=experts)

    def experts_or_mlp(self, index: int) -> DenseMlp | Moe:
        """In DeepSeek's keys."""
        if not self.has_experts(index):
            return self.mlp(index)
        moe = self.moe(index, "n_routed_experts", "moe_intermediate_size")
        shared = self.config.get_int("n_shared_experts", 0, minimum=0) * moe.experts.down.columns
        return replace(moe, shared=self.mlp(index, "shared_experts", inner=shared)) if shared else moe

    def indexer(self, index: int, pooled_tokens: int = 1) -> Outline:
        """DeepSeek's sparse attention chooses keys by a small key of each token, or of each few pooled tokens."""
        heads, size = self.config.get_int("index_n_heads"), self.config.get_int("index_head_dim")
        weights = (
            self.projection(index, "indexer.wq_b", heads * size, self.config.get_int("q_lora_rank", self.hidden)),
            self.projection(index, "indexer.wk", size),
            self.floats(index, "indexer.weights_proj", heads),
            self.vector(index, "indexer.k_norm", 2 * size),
        )
        return Outline(weights, side_values=size / pooled_tokens)

    def delta_attention(self, index: int) -> Outline:
        """Kimi's delta attention: the delta rule with a decay for each channel, after a short convolution."""
        config, nested = self.config, self.config.get_section("linear_attn_config")
        heads = nested.get_int("num_heads", config.get_int("linear_num_heads"), maximum=4096)
        size = nested.get_int("head_dim", config.get_int("linear_head_dim", 128), maximum=1024)
        taps = nested.get_int("short_conv_kernel_size", config.get_int("linear_conv_kernel_dim", 4), maximum=16)
        width = heads * size
        # The decay, and unless it has full rank the output's gate, go through a bottleneck of one head's size.
        full, low = ("qkvg", "f") if nested.get_bool("use_full_rank_gate", False) else ("qkv", "fg")
        return Outline(
            replicated=(
                *(self.projection(index, f"{name}_a_proj", size) for name in low),
                self.vector(index, "conv1d", 3 * width * taps),
                self.vector(index, "dt_bias", width),
                self.vector(index, "A_log", heads),
                self.vector(index, "o_norm", size),
            ),
            heads=heads,
            by_head=(
                *(self.projection(index, f"{name}_proj", width) for name in full),
                *(self.projection(index, f"{name}_b_proj", width, size) for name in low),
                self.projection(index, "b_proj", heads),
            ),
            out=self.projection(index, "o_proj", self.hidden, width),
            head_state_values=size * size + 3 * (taps - 1) * size,
        )

    def hyper_connections(self, index: int) -> Outline:
        """The hidden state is several streams. Before each of a layer's two branches, fp32 weights mix them."""
        streams = self.config.get_int("hc_mult", 4, maximum=64)
        mixes = (2 + streams) * streams
        size = mixes * (streams * self.hidden + 1) + 3
        return Outline((Vector(self.at(index, "hc"), 2 * size),), streams=streams * self.hidden)


def _stored_as(matrix: Matrix, stored: WeightFormat) -> Matrix:
    return replace(matrix, parts=tuple(replace(part, quantized=stored) for part in matrix.parts))


def with_outlines(layer: Layer, outlines: Iterable[Outline]) -> Layer:
    return Layer((*layer.branches, *(Branch(None, outline) for outline in outlines)))
