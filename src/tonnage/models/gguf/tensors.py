"""Finds each weight of a `ModelSpec` in a GGUF file, and says how to undo what llama.cpp's converter did to it.

The spec keeps the names and the order of rows of the original checkpoint, so sharding and LoRA need not know of GGUF.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_header import GgufTensor
from tonnage.core.files.gguf_model import GgufModel
from tonnage.models.gguf.config import ROPE_DIVISORS, architecture_of
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.weights.tensors import Matrix

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
# A layer's modules, or whole names of its tensors, and what follows `blk.N.` in the file. The first that exists counts.
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    **{f"self_attn.{name}_proj": f"attn_{name} attn_qkv" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.gate", "router.proj"), "ffn_gate_inp"),
    **dict.fromkeys(("experts.{}.gate_proj", "experts.{}.w1"), "ffn_gate_exps ffn_gate_up_exps"),
    **dict.fromkeys(("experts.{}.up_proj", "experts.{}.w3"), "ffn_up_exps ffn_gate_up_exps"),
    **dict.fromkeys(("experts.{}.down_proj", "experts.{}.w2"), "ffn_down_exps"),
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    # Gated delta nets.
    "linear_attn.in_proj_qkv": "attn_qkv ssm_in",
    "linear_attn.in_proj_z": "attn_gate ssm_in",
    "linear_attn.in_proj_b": "ssm_beta ssm_ba",
    "linear_attn.in_proj_a": "ssm_alpha ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # Gemma.
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
}
_PAIRS_SIDE_BY_SIDE = ("llama", "smollm3", "mistral3")  # the rows of q and k, so that RoPE turns neighbours
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")  # the first value head of every key head, then the second of each...
_LAYER = re.compile(r"model\.layers\.(\d+)\.(?:(?:mlp|block_sparse_moe)\.(?=experts))?(.+)")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")
_FROM_ORIGINAL = "if the file is sound, give the model's own config with --hf-config-path"


class Strided(NamedTuple):
    """A sequence of indices: `start`, plus each axis's index times its stride, with the last axis the fastest."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class GgufView:
    """A tensor of the original checkpoint, as rows of a tensor in the file. A vector has rows of one value."""

    tensor: GgufTensor
    columns: int
    rows: tuple[Strided, ...]  # the file's row for each of ours, in sections
    stored_rows: int  # of the file's tensor, or of each expert in it
    column_runs: Strided | None = None  # the columns lie in equal runs; this is the file's run for each of ours
    undo: Literal["plus_one", "negative_exp"] | None = None  # what the converter folded into the values

    @property
    def is_in_order(self) -> bool:
        """Whether it is a plain run of the file's rows."""
        return len(self.rows) == 1 and self.rows[0].strides == (1,) and not self.column_runs


def locate_weights(model: GgufModel, spec: ModelSpec) -> dict[str, GgufView]:
    """By the original's names, with `{}` for an expert's number. Refuses a file that lacks any, or holds more."""
    if "blk.0.ffn_gate.0.weight" in model.tensors:
        raise InputError(
            f"{model.name} has each expert in a tensor of its own, as files from before April 2024 do, and which "
            "llama.cpp no longer reads either: use a newer GGUF file of this model"
        )
    locator = _Locator(model, spec)
    views = {}
    for weight in spec.weights:
        if isinstance(weight, Matrix):
            for part in weight.parts:
                for kind, columns in (("weight", weight.columns), ("bias", 1))[: 1 + weight.bias]:
                    name = f"{part.module}.{kind}"
                    views[name] = locator.view(name, part.module_rows, columns, weight.count)
        elif weight.stored:
            rows, *others = weight.stored_shape
            view = locator.view(weight.name, rows, math.prod(others), 1)
            views[weight.name] = replace(view, undo="plus_one") if weight.offset else view
    used = {view.tensor.name for view in views.values()}
    if unused := [name for name in model.tensors if name not in used and not _is_spare(name, spec)]:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise InputError(
            f"{model.name} has the tensor {unused[0]!r:.200}{more}, which Tonnage does not use in {spec.architecture}, "
            "and results might be wrong without it: use another GGUF file of this model, or its safetensors"
        )
    for name, view in views.items():
        is_matrix = name.endswith(".weight") and view.columns > 1 and ".conv1d." not in name
        if view.tensor.type.name != "F32" and (view.undo or (view.tensor.type.block_values > 1 and not is_matrix)):
            raise InputError(f"{model.name}: {view.tensor.name} is {view.tensor.type.name}; it should be F32")
    return views


def out_tile_heads(model: GgufModel, index: int, net: GatedDeltaNet) -> int:
    """`GatedDeltaNet.out_tile_heads`: the fewest key heads whose columns of `out` can be moved as whole blocks."""
    tensor = model.tensors.get(f"blk.{index}.ssm_out.weight")
    if tensor is None or net.group == 1 or architecture_of(model) not in _TILED_VALUE_HEADS:
        return 1
    heads = tensor.type.block_values // math.gcd(tensor.type.block_values, net.value_dim)
    return net.key_heads if net.key_heads % heads else heads


class _Locator:
    def __init__(self, model: GgufModel, spec: ModelSpec) -> None:
        self._model, self._spec, self._architecture = model, spec, architecture_of(model)

    def view(self, name: str, rows: int, columns: int, experts: int) -> GgufView:
        tensor = self._find(name)
        view = GgufView(tensor, columns, (_run(0, rows),), rows)
        if in_layer := _LAYER.fullmatch(name):
            view = self._in_layer(view, self._spec.layers[int(in_layer[1])], in_layer[2])
        shape = (experts, view.stored_rows, columns)
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise InputError(
                f"{self._model.name}: {tensor.name} has shape {list(tensor.shape)}, but the config asks for "
                f"{_squeezed(shape)}: {_FROM_ORIGINAL}"
            )
        return view

    def _find(self, name: str) -> GgufTensor:
        candidates = list(_stored_names(name))
        for stored in candidates:
            if stored in self._model.tensors:
                return self._model.tensors[stored]
        wanted = candidates[0] if candidates else f"for {name}"
        raise InputError(f"{self._model.name} lacks the tensor {wanted}: {_FROM_ORIGINAL}")

    def _in_layer(self, view: GgufView, layer: Layer, name: str) -> GgufView:
        module, mixer = name.rpartition(".")[0], layer.mixer
        if ".ffn_gate_up_exps." in view.tensor.name:
            rows, is_up = view.stored_rows, module.endswith(("up_proj", "w3"))
            return replace(view, rows=(_run(rows if is_up else 0, rows),), stored_rows=2 * rows)
        if isinstance(mixer, Attention) and module in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"):
            return self._in_attention(view, mixer, module)
        if isinstance(mixer, GatedDeltaNet) and name.startswith("linear_attn."):
            return self._in_delta_net(view, mixer, name.split(".")[1])
        return view

    def _in_attention(self, view: GgufView, attention: Attention, module: str) -> GgufView:
        start, rows, size = 0, view.stored_rows, attention.head_dim
        if ".attn_qkv." in view.tensor.name:
            queries, keys = attention.qkv.parts[0].rows, attention.kv_heads * size
            start = {"self_attn.q_proj": 0, "self_attn.k_proj": queries, "self_attn.v_proj": queries + keys}[module]
            view = replace(view, stored_rows=queries + 2 * keys)
        if self._architecture in _PAIRS_SIDE_BY_SIDE and module != "self_attn.v_proj":
            return replace(view, rows=(Strided(start, (rows // size, 2, size // 2), (size, 1, 2)),))
        return replace(view, rows=(_run(start, rows),))

    def _in_delta_net(self, view: GgufView, net: GatedDeltaNet, module: str) -> GgufView:
        key_heads, group, keys = net.key_heads, net.group, 2 * net.key_heads * net.key_dim
        if module == "A_log":
            view = replace(view, undo="negative_exp")
        if ".ssm_ba." in view.tensor.name:
            return _by_key_head(view, key_heads, (group, group), [0] if module == "in_proj_b" else [1])
        if ".ssm_in." in view.tensor.name:
            widths = (net.key_dim, net.key_dim, group * net.value_dim, group * net.value_dim)
            return _by_key_head(view, key_heads, widths, [3] if module == "in_proj_z" else [0, 1, 2])
        if self._architecture not in _TILED_VALUE_HEADS or module == "norm":
            return view

        def value_heads(start: int, size: int) -> Strided:
            return Strided(start, (key_heads, group, size), (size, key_heads * size, 1))

        if module == "out_proj":
            tiles = key_heads // net.out_tile_heads
            return replace(view, column_runs=Strided(0, (tiles, group), (1, tiles))) if min(tiles, group) > 1 else view
        if module in ("in_proj_qkv", "conv1d"):
            return replace(view, rows=(_run(0, keys), value_heads(keys, net.value_dim)))
        return replace(view, rows=(value_heads(0, net.value_dim if module == "in_proj_z" else 1),))


def _by_key_head(view: GgufView, key_heads: int, widths: tuple[int, ...], wanted: list[int]) -> GgufView:
    """Some of the projections in a tensor that has rows of these widths for the first key head, then for the next."""
    rows = (Strided(sum(widths[:index]), (key_heads, widths[index]), (sum(widths), 1)) for index in wanted)
    return replace(view, rows=tuple(rows), stored_rows=key_heads * sum(widths))


def _stored_names(name: str) -> Iterator[str]:
    """What the file may call a tensor of the original."""
    table, prefix = _OUTSIDE_LAYERS, ""
    if in_layer := _LAYER.fullmatch(name):
        table, prefix, name = _IN_LAYERS, f"blk.{in_layer[1]}.", in_layer[2]
    module, _, kind = name.rpartition(".")
    yield from (prefix + stored for stored in table.get(name, "").split())
    yield from (f"{prefix}{stored}.{kind}" for stored in table.get(module, "").split())


def _is_spare(name: str, spec: ModelSpec) -> bool:
    """Whether the model runs the same without this tensor."""
    if name == ROPE_DIVISORS or (spec.pooler and name == "output.weight"):  # the first is in the config already
        return True
    if not (block := _BLOCK.fullmatch(name)):
        return False
    if int(block[1]) >= len(spec.layers):
        return "mtp." in spec.unused_prefixes
    mixer = spec.layers[int(block[1])].mixer
    reads_other_cache = isinstance(mixer, Attention) and mixer.kv_source is not None
    return reads_other_cache and block[2].startswith(("attn_k", "attn_v"))


def _run(start: int, count: int) -> Strided:
    return Strided(start, (count,), (1,))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
