"""Every family gives its reference's logprobs, through chunked prefill, decode, batching and spilling."""

import pytest
import torch

from tests.support.kernel_rig import BF16_BUILDS
from tests.support.model_runs import PROMPT_LENGTHS, TOLERANCE, generate, largest_error, spilling
from tests.support.tiny_models import CONTEXT, NAMES, SHORT_TOKENS, add_mistral_format, build, renamed
from tonnage.kernels.cpu.builds import choose_build

pytestmark = pytest.mark.slow

BACKENDS = ("cpu", "reference")
KINDS_OF_CACHE = ("phi3", "gemma2", "gemma4", "gpt_oss", "deepseek_v3", "minimax", "qwen3_5")
TRAINED = {"factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
PAIRS = range(1, 17)


def error_of(model, **options):
    return largest_error(model, generate(model.folder, **options).sequences)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_family_matches_its_reference(tiny, name, backend):
    """The reference back end is slow, so it takes the long prompt only below, once for each kind of cache."""
    lengths = PROMPT_LENGTHS if backend == "cpu" else PROMPT_LENGTHS[:-1]
    assert error_of(tiny(name), lengths=lengths, backend=backend) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "cpu") for name in NAMES), *((name, "reference") for name in KINDS_OF_CACHE)]
)
def test_a_family_matches_its_reference_when_pages_spill(tiny, name, backend):
    model = tiny(name)
    sequences, stats = generate(model.folder, **spilling(model.folder, backend=backend))
    assert stats.spill_written_bytes_total > 0 and stats.spill_read_bytes_total > 0
    assert largest_error(model, sequences) < TOLERANCE


LLAMAS = {
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", **TRAINED}},
    "tuned yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "beta_fast": 8.0,
            "beta_slow": 2.0,
            "truncate": False,
            "attention_factor": 0.8,
            **TRAINED,
        }
    },
    "longrope": {
        "rope_parameters": {
            "rope_type": "longrope",
            "factor": 3.0,
            "original_max_position_embeddings": SHORT_TOKENS,
            "short_factor": [i**0.2 for i in PAIRS],
            "long_factor": [i + 0.5 for i in PAIRS],
        }
    },
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "odd sizes": {
        "hidden_size": 60,
        "intermediate_size": 77,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 20,
        "vocab_size": 401,
    },
}


@pytest.mark.parametrize("settings", LLAMAS.values(), ids=LLAMAS)
def test_llama_matches_with_each_setting(tmp_path, settings):
    model = build("llama", tmp_path, **settings)
    assert max(error_of(model), error_of(model, lengths=(1, 70), backend="reference")) < TOLERANCE


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float16, 0.03), (torch.bfloat16, 0.2)])
def test_sixteen_bit_files_differ_only_by_the_rounding_of_the_cache(tmp_path, monkeypatch, dtype, rounding):
    model = build("llama", tmp_path, dtype)
    assert max(error_of(model, backend=backend) for backend in BACKENDS) < rounding
    if choose_build() in BF16_BUILDS:  # which round activations too
        monkeypatch.setenv("TONNAGE_CPU_ISA", "avx2")
    assert max(error_of(model, backend=backend, kv_cache_dtype="fp32") for backend in BACKENDS) < TOLERANCE


def test_sharded_files_read_as_one(tmp_path):
    model = build("llama", tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert error_of(model) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama", {"rms_norm_eps": 0.009}),
        ("mistral", {"sliding_window": 301}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma3", {"rope_local_base_freq": 1e6}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gpt_oss", {"swiglu_limit": 1e6}),
        ("gpt_oss", {"swiglu_alpha": 1.702}),
        ("gpt_oss", {"rope_scaling": {"rope_type": "yarn", **TRAINED}}),  # truncated
        ("phi3", {"max_position_embeddings": CONTEXT + 99}),
        ("chatglm", {"rope_ratio": 1}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"topk_group": 4}),
        ("minimax_m1", {"postnorm": False}),
        ("glm4_moe", {"routed_scaling_factor": 1}),
        (
            "ministral3",
            {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1, "llama_4_scaling_beta": 0, **TRAINED}},
        ),
        ("muse_glimmer", {"post_norm_eps": 0.01}),
        ("muse_glimmer", {"final_logit_softcapping": 1e6}),
    ],
)
def test_the_comparison_notices_one_wrong_setting(tiny, name, overrides):
    assert error_of(tiny(name), hf_overrides=overrides) > 10 * TOLERANCE


@pytest.mark.parametrize(
    "names",
    [
        {r"^language_model\.lm_head": "lm_head", r"^language_model\.model": "language_model", "^(?!lm_head)": "model."},
        {r"^language_model\.model": "language_model"},
    ],
)
def test_a_wrapped_model_loads_under_each_set_of_names(tmp_path, names):
    model = build("mistral3", tmp_path)
    model.rewrite(tensors=renamed(model.tensors, names))
    assert error_of(model) < TOLERANCE


def test_a_draft_layer_is_left_unread(tmp_path):
    model = build("deepseek_v3", tmp_path)
    model.rewrite(tensors=model.tensors | {"model.layers.3.eh_proj.weight": torch.ones(2, 2)})
    assert error_of(model) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ({}, "consolidated.safetensors"),
        ({"config_format": "mistral"}, "model.safetensors"),
        ({"load_format": "mistral"}, "model.safetensors"),
        ({"config_format": "mistral", "load_format": "safetensors"}, "consolidated.safetensors"),
    ],
)
def test_of_two_formats_in_a_folder_one_is_read(tmp_path, options, unread):
    model = build("mistral3", tmp_path)
    add_mistral_format(model)
    (tmp_path / unread).write_text("not to be opened")
    assert error_of(model, dtype="fp32", **options) < TOLERANCE
