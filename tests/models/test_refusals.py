"""What Tonnage cannot run correctly is refused by name."""

import contextlib
import copy
import json
import re

import pytest
import torch

from tests.support.model_runs import generate
from tests.support.tiny_models import NAMES, build
from tonnage.core.errors import InputError
from tonnage.models.common.config import Config


def config_of(model):
    path = next(path for name in ("config.json", "params.json") if (path := model.folder / name).exists())
    return json.loads(path.read_text()), path.name


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*supports LlamaForCausalLM"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'.*supports default"),
        ("llama", {"rope_scaling": {"long_mscale": 1.2}}, "long_mscale"),
        ("llama", {"rope_scaling": {"factor": 2}}, "lacks rope_type"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3; should divide"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, r"layer_types\[1\] is 'chunked"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "model_type is 'mistral4'"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1.0]}}, "short_factor.*list of 9"),
        ("chatglm", {"multi_query_attention": False}, "multi_query_attention"),
        ("chatglm", {"pre_seq_len": 128}, "pre_seq_len"),
        ("nemotron_nas", {"block_configs": [{"attention": {"num_sink_tokens": 4}}] * 6}, "num_sink_tokens"),
        ("nemotron_nas", {"num_hidden_layers": 5}, "block_configs.*list of 5"),
        ("deepseek_v3", {"topk_method": "sinkhorn"}, "topk_method is 'sinkhorn'"),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group is 1"),
        ("minimax_m1", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("mixtral_consolidated", {"llama_4_scaling": {"beta": 0.1}}, "params.json.*llama_4_scaling"),
        ("mixtral_consolidated", {"quantization": {"qformat_weight": "fp8_e5m2"}}, "qformat_weight is 'fp8_e5m2'"),
        ("ministral3_consolidated", {"yarn": {"factor": 2, "gamma": 1}}, "yarn: gamma"),
        ("ministral3_consolidated", {"llama_4_scaling": {"original_max_position_embeddings": 8}}, "lacks beta"),
        ("ministral3_consolidated", {"llama_4_scaling": {"beta": 0.1, "floor_scale": 8}}, "floor_scale"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"use_routing_bias": False}, "use_routing_bias"),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, "model_type is 'kimi_linear'"),
        ("mixtral_consolidated", {"dim": "wide"}, "params.json.*dim is 'wide'"),
    ],
)
def test_a_setting_that_cannot_be_honoured(tiny, spec_of, name, change, message):
    config, filename = config_of(tiny(name))
    with pytest.raises(InputError, match=message):
        spec_of(config | change, filename)


# What transformers reads only to train, to batch, or to arrange the same arithmetic; and what another file settles.
HARMLESS = re.compile(
    r".*(dropout|pdrop)|initializer_range|router_(aux_loss_coef|jitter_noise)|output_router_logits|use_cache"
    r"|pretraining_tp|block_size|(bos|eos|pad)_token_id|transformers_version|architectures|model_type"
)
# Derived from other keys, or switched off by them.
MOOT = {
    "qwen3": {"sliding_window"},
    "gemma3": {"_sliding_window_pattern"},
    "gemma4": {"num_experts", "top_k_experts", "moe_intermediate_size", "vocab_size_per_layer_input"}
    | {"use_double_wide_mlp"},
    "nemotron": {"chunk_size", "expand", "num_logits_to_keep", "use_mamba_kernels", "mamba_ssm_cache_dtype"}
    | {"time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "residual_in_fp32"}
    | {"mamba_proj_bias", "moe_shared_expert_overlap", "num_nextn_predict_layers", "mtp_layers_block_type"},
    "deepseek": {"qk_head_dim", "num_key_value_heads", "n_group", "topk_group"},
    **dict.fromkeys(("kimi", "glm4"), frozenset(("qk_head_dim", "num_key_value_heads"))),
}


@pytest.mark.parametrize("name", NAMES)
def test_every_key_that_transformers_saves_is_read_or_harmless(tiny, spec_of, monkeypatch, name):
    config, filename = config_of(tiny(name))
    read, has, require_unset = set(), Config.has, Config.require_unset
    monkeypatch.setattr(Config, "has", lambda self, key: read.add(key) or has(self, key))
    monkeypatch.setattr(Config, "require_unset", lambda self, *keys: read.update(keys) or require_unset(self, *keys))
    spec_of(config, filename)
    read |= MOOT.get(name.partition("_")[0], set())
    assert not {key for key in config.get("text_config", config).keys() - read if not HARMLESS.fullmatch(key)}


def corruptions(node, junk):
    """Copies with one value replaced, at any depth. Of a list, only the first entry is tried."""
    keys = node if isinstance(node, dict) else range(len(node))[:1] if isinstance(node, list) else ()
    for key in keys:
        for value in (junk, *corruptions(node[key], junk)):
            changed = copy.copy(node)
            changed[key] = value
            yield changed


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_no_value_anywhere_gives_a_traceback(tiny, spec_of, name):
    config, filename = config_of(tiny(name))
    for junk in (None, 0, 1e300, "x", [[]]):
        for corrupt in corruptions(config, junk):
            with contextlib.suppress(InputError):
                assert spec_of(corrupt, filename).parameters > 0


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("phi3", "model.layers.1.self_attn.qkv_proj.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight"),
        ("deepseek_v3", "model.layers.2.mlp.gate.e_score_correction_bias"),
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_unknown(tmp_path, name, tensor):
    model = build(name, tmp_path)
    others = {key: value.clone() for key, value in model.tensors.items()}
    right = others.pop(tensor)
    for added, message in [
        ({}, f"lacks.*{re.escape(tensor)}"),
        ({tensor: torch.cat([right, right])}, f"{re.escape(tensor)} has shape"),
        ({tensor: right, "model.extra.weight": right}, r"model\.extra\.weight.*does not use"),
    ]:
        model.rewrite(tensors=others | added)
        with pytest.raises(InputError, match=message):
            generate(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"load_format": "mistral"}, "not LlamaForCausalLM"),
        ("mistral", {"load_format": "mistral"}, "no consolidated.safetensors: leave out --load-format"),
        ("mistral", {"config_format": "mistral"}, "no params.json.*leave out --config-format"),
        ("mixtral_consolidated", {"config_format": "hf"}, "no config.json.*leave out --config-format"),
    ],
)
def test_a_format_that_the_model_lacks(tiny, name, options, message):
    with pytest.raises(InputError, match=message):
        generate(tiny(name).folder, **options)


@pytest.mark.parametrize("has_weights", [True, False])
def test_an_adapter_in_place_of_a_model_gets_the_line_that_serves_it(tmp_path, has_weights):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    (tmp_path / ("model.safetensors" if has_weights else "adapter_model.safetensors")).touch()
    line = f"tonnage serve {tmp_path if has_weights else 'org/base'} --lora-modules adapter={tmp_path}"
    with pytest.raises(InputError, match=re.escape(line)):
        generate(tmp_path)
