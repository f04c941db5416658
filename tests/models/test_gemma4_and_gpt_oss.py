"""What Gemma 4 and gpt-oss add to a layer. test_logprobs.py and test_sharding.py match them with transformers."""

import re
import shutil
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from tests.models.test_lora import adapted, scores
from tests.support import planning
from tests.support.adapters import save_adapter, save_merged
from tests.support.model_runs import (
    NEW_TOKENS,
    TOLERANCE,
    assert_same_scores,
    generate,
    largest_error,
    layout,
    prepare,
    run_batch,
    run_sequences,
    spilling,
)
from tests.support.tiny_models import VOCABULARY, TinyModel, renamed
from tonnage.core.errors import InputError
from tonnage.core.options import Options, Speculation
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import GIB, MIB
from tonnage.engine.loop.core import EngineCore
from tonnage.planner.ladder import make_plan
from tonnage.runner.runner import open_weights
from tonnage.spec.sublayers.mixers import Attention

pytestmark = pytest.mark.usefixtures("thread_ranks")

NAMES = ("gemma4", "gemma4_moe", "gpt_oss")
SHORT = (45,)  # past the window
SLIDING, FULL = "sliding_attention", "full_attention"
E4B = {"model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42}
E4B |= {"num_key_value_heads": 2, "num_kv_shared_layers": 18}


def copy_of(model, folder):
    return TinyModel(shutil.copytree(model.folder, folder), model.reference)


@pytest.mark.parametrize(
    ("name", "tensors", "neutral"),
    [
        ("gemma4", "layer_scalar", 1),
        ("gemma4", "embed_tokens_per_layer", 0),
        ("gemma4", "per_layer_model_projection", 0),
        ("gemma4", "per_layer_projection_norm", 1),
        ("gemma4", "post_per_layer_input_norm", 1),
        ("gemma4", "q_norm", 1),
        ("gemma4", "k_norm", 1),
        ("gemma4_moe", r"router\.scale", 1),
        ("gemma4_moe", "per_expert_scale", 1),
        ("gemma4_moe", "pre_feedforward_layernorm_2", 1),
        ("gemma4_moe", "post_feedforward_layernorm_1", 1),
        ("gemma4_moe", "post_feedforward_layernorm_2", 1),
        ("gpt_oss", "sinks", -1e4),
        ("gpt_oss", r"router\.bias", 0),
        ("gpt_oss", "gate_up_proj_bias", 0),
        ("gpt_oss", "down_proj_bias", 0),
        ("gpt_oss", r"o_proj\.bias", 0),
    ],
)
def test_the_comparison_notices_a_tensor_that_is_left_out(tiny, tmp_path, name, tensors, neutral):
    model = copy_of(tiny(name), tmp_path / "model")
    stored = model.tensors
    model.rewrite(tensors=stored | {k: torch.full_like(v, neutral) for k, v in stored.items() if re.search(tensors, k)})
    assert largest_error(model, generate(model.folder, SHORT).sequences) > 10 * TOLERANCE


def test_the_comparison_notices_values_without_their_norm(tiny):
    def without_norm(body):
        return replace(body, value_norm=None) if isinstance(body, Attention) else body

    files, spec, plan, options = prepare(tiny("gemma4_moe").folder)
    spec = replace(spec, layers=tuple(layer.map_bodies(without_norm) for layer in spec.layers))
    with closing(EngineCore(files, spec, plan, options)) as core:
        assert largest_error(tiny("gemma4_moe"), run_batch(core, VOCABULARY, SHORT).sequences) > 10 * TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_cached_prefixes_drafts_and_chunks_without_a_result_change_nothing(tiny, name):
    """Without prompt logprobs, a chunk stops at the last layer that caches, or goes on with only its last row."""
    model, prompt = tiny(name), [*range(200, 300), *range(200, 230)]
    drafts = Speculation(num_speculative_tokens=3, prompt_lookup_max=2, prompt_lookup_min=1)
    with closing(EngineCore(*prepare(model.folder, speculation=drafts))) as core:
        for _ in range(2):
            core.step = mock.Mock(wraps=core.step)
            run = run_sequences(core, [SequenceInput(prompt, 16, Sampling(logprobs=0, logit_bias={7: 100}))])
            expected = model.logprobs(prompt + 15 * [7], len(prompt))[-16:, 7].tolist()
            assert [score.logprob for score in run.sequences[0].scores] == pytest.approx(expected, abs=TOLERANCE)
    assert run.stats.prefix_hit_tokens_total >= 96 and core.step.call_count < 12


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tensor", "pipeline"), [("gemma4", 2, 2), ("gemma4_moe", 1, 2), ("gpt_oss", 2, 1)])
def test_ranks_spill_stream_their_weights_and_leave_their_tables_in_the_checkpoint(tiny, name, tensor, pipeline):
    model = tiny(name)
    settings = spilling(model.folder, offload_weight_bytes=100 * MIB, **layout(tensor, pipeline))
    files, spec, plan, options = prepare(model.folder, **settings)
    plan = replace(plan, stages=tuple(replace(stage, embedding_resident=False) for stage in plan.stages))
    with closing(EngineCore(files, spec, plan, options)) as core:
        run = run_batch(core, VOCABULARY, (3, 600))
    assert largest_error(model, run.sequences) < TOLERANCE
    assert run.stats.spill_read_bytes_total and run.stats.weight_read_bytes_total


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.065), ("int4", 0.6)])
@pytest.mark.parametrize("name", NAMES)
def test_weights_that_are_quantized_while_they_load_stay_close(tiny, name, quantization, most):
    (sequence,) = generate(tiny(name).folder, SHORT, quantization=quantization).sequences
    prompt = torch.tensor(sequence.prompt)
    expected = tiny(name).logprobs(sequence.prompt, len(prompt))[:-1].gather(1, prompt[1:, None])[:, 0]
    actual = torch.tensor([score.logprob for score in sequence.scores[:-NEW_TOKENS]])
    assert 0 < (actual - expected).abs().median() < most


def test_unused_keys_and_values_of_sharing_layers_are_passed_over_in_a_checkpoint_and_an_adapter(tiny, tmp_path):
    model = copy_of(tiny("gemma4"), tmp_path / "model")
    stored = model.tensors
    unused = {k.replace(".2.", ".4."): v for k, v in stored.items() if re.search(r"\.2\.self_attn\.[kv]_", k)}
    model.rewrite(tensors=stored | unused)
    merged = save_merged(model.folder, tmp_path / "merged", save_adapter(model.folder, tmp_path / "adapter"))
    assert len(unused) == 3 and largest_error(model, generate(model.folder, SHORT).sequences) < TOLERANCE
    assert_same_scores(adapted(model.folder, tmp_path / "adapter"), scores(merged))

    for targets, message in [(r"4\.self_attn\.k_proj", "never runs"), ("input_gate", "per_layer_input_gate', which")]:
        save_adapter(model.folder, tmp_path / "refused", targets=targets)
        with pytest.raises(InputError, match=message):
            adapted(model.folder, tmp_path / "refused")


@pytest.mark.parametrize(("prefix", "task"), [("model.language_model.", "generate"), ("", "embed")])
def test_a_text_model_opens_under_each_prefix(tiny, tmp_path, prefix, task):
    model = copy_of(tiny("gemma4"), tmp_path / "model")
    model.rewrite(tensors=renamed(model.tensors, {r"^model\.": prefix}))
    files, spec, _, options = prepare(model.folder, task=task)
    with closing(open_weights(files, spec, options)) as checkpoint:
        assert "model.embed_tokens_per_layer.weight" in checkpoint.tensors


def test_no_stage_comes_between_a_kv_cache_and_its_readers(spec_of):
    spec, machine = spec_of(E4B), planning.machine(gpus_gib=[24] * 32)
    for stages in (2, 5, 23):
        assert make_plan(spec, machine, Options(**layout(1, stages))).stages[-1].layers.start <= 22
    with pytest.raises(InputError, match=r"share a KV cache.* at most 23 stages"):
        make_plan(spec, machine, Options(**layout(1, 24)))


def test_the_per_layer_table_leaves_a_small_gpu_while_the_tied_embedding_stays(spec_of):
    spec = spec_of(E4B)
    roomy, tight = (make_plan(spec, planning.machine(gpus_gib=[size]), Options()) for size in (24, 16))
    assert tight.is_resident and any("per-layer embedding" in each.why for each in tight.decisions)
    assert roomy.devices[0].items["weights"] - tight.devices[0].items["weights"] == 5.25 * GIB


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
@pytest.mark.parametrize("values_are_keys", [False, True])
def test_a_published_config_means_what_transformers_makes_of_it(spec_of, model_type, values_are_keys):
    text = {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, SLIDING], "global_head_dim": 128}
    text |= {"num_global_key_value_heads": 1, "attention_k_eq_v": values_are_keys}
    towers = {"vision_config": {"num_hidden_layers": 2}, "audio_config": {"num_hidden_layers": 2}}
    spec = spec_of({"model_type": model_type, "text_config": text, **towers}, language_model_only=True)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **towers)
    with torch.device("meta"):
        reference = transformers.AutoModelForImageTextToText.from_config(config)
    assert spec.parameters == reference.num_parameters() + 3  # each layer's scalar is a buffer there
    assert spec == spec_of(config.to_dict(), language_model_only=True)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 40}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"3": {"intermediate_size": 64}}}, "intermediate_size"),
        ({"per_layer_config": {"41": {"head_dim": 64}}}, "per_layer_config"),
        ({"per_layer_config": {"42": {"head_dim": 64}}}, "a layer's number"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_theta": 5}}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma4_unified_text", "enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_a_setting_that_gemma4_cannot_honour_is_refused_by_name(spec_of, changes, key):
    with pytest.raises(InputError, match=f"{key} is "):
        spec_of(E4B | changes)


def test_a_clamped_swiglu_refuses_act_order(tiny, spec_of):
    act_order = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    with pytest.raises(InputError, match=r"experts\.0\.gate_proj is quantized with act-order"):
        spec_of(tiny("gpt_oss").config | {"quantization_config": act_order})
