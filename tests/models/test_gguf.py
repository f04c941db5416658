"""Models in GGUF files, against transformers with the weights that the files stand for."""

import itertools
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support.adapters import save_adapter
from tests.support.experts_off import generate_with_experts_off
from tests.support.gguf_files import FAMILIES, build_for_gguf, write_model
from tests.support.model_runs import (
    NEW_TOKENS,
    SCORING,
    TOLERANCE,
    generate,
    largest_error,
    layout,
    prepare,
    run_batch,
    run_sequences,
)
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS, START
from tonnage.config.engine_args import EngineArgs
from tonnage.core.errors import InputError
from tonnage.core.files.gguf_header import GGML_TYPES
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.sequences import Adapter, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.startup.load import prepare_model
from tonnage.engine.startup.preflight import open_model, preflight
from tonnage.models.gguf.config import translate_metadata
from tonnage.models.peft import read_adapter
from tonnage.spec.sharding import CannotShardError, shard
from tonnage.text.chat.template_files import read_templates

LENGTHS = (1, 70)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}  # so that two ranks get whole blocks
HYBRID = WIDE | {"linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_value_head_dim": 128}
ROUNDED = 0.01  # the CPU's kernels round the inputs of quantized weights to 16 bits


def in_turn(*types):
    """Gives each matrix the next of these types."""
    turns = itertools.cycle(types)
    return lambda name: next(turns)


def error_of(model, file, **options):
    return largest_error(model, generate(file, LENGTHS, **options).sequences)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Only for files of F32, which leave its reference as it is."""
    return build_for_gguf("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A model whose file has every quantized type, and so mixes them within q, k, v and within gate and up."""
    folder = tmp_path_factory.mktemp("mixed")
    model = build_for_gguf("llama", folder, num_hidden_layers=3, tie_word_embeddings=True, **WIDE)
    types = in_turn("Q6_K", *(kind.name for kind in GGML_TYPES.values() if kind.name not in ("F16", "F32")))
    return model, write_model(model, folder / "model.gguf", types)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_alone_gives_the_logprobs_of_the_original(name, tmp_path):
    model = build_for_gguf(name, tmp_path)
    assert error_of(model, write_model(model, tmp_path / "model.gguf")) < TOLERANCE


def test_every_type_keeps_its_values_and_its_size(mixed):
    model, file = mixed
    _, spec, plan, _ = prepare(file)
    assert spec.tied and spec.embedding.quantized.number == "q6_k"
    assert plan.model.weight_bytes < 1.01 * os.path.getsize(file)
    assert error_of(model, file, dtype="fp32", backend="reference") < TOLERANCE
    assert (
        error_of(model, file, dtype="fp32") < ROUNDED < error_of(model, file, dtype="fp32", int8_activations=True) < 1
    )


def test_floats_of_another_type_than_the_models_are_not_rounded(tmp_path):
    types = {"attn_q": "F32", "attn_output": "BF16"}
    model = build_for_gguf("llama", tmp_path)
    file = write_model(model, tmp_path / "model.gguf", lambda name: types.get(name.split(".")[-2], "F16"))
    assert prepare(file)[1].dtype == "fp16"
    assert error_of(model, file, kv_cache_dtype="fp32", backend="reference") < TOLERANCE


def test_a_float_tensor_does_not_widen_the_others_of_its_fused_matrix(tmp_path):
    types = {"attn_k": "F32", "ffn_gate": "F32"}
    model = build_for_gguf("llama", tmp_path, **WIDE)
    file = write_model(model, tmp_path / "model.gguf", lambda name: types.get(name.split(".")[-2], "Q4_0"))
    _, _, plan, _ = prepare(file, kv_cache_dtype="fp32")
    assert plan.model.weight_bytes < 1.01 * os.path.getsize(file)
    assert error_of(model, file, kv_cache_dtype="fp32") < ROUNDED


@pytest.mark.parametrize(
    ("name", "settings", "types"),
    [
        ("gpt_oss", {}, ("Q8_0", "Q5_0", "Q4_0")),
        ("gemma4_moe", {}, ("Q4_0", "Q5_1", "Q8_0")),
        ("qwen3_5_moe_vision", {}, ("Q8_0", "IQ4_NL", "Q4_0")),
        ("qwen3_5", HYBRID, ("Q4_K", "Q6_K")),  # whose blocks span two value heads
    ],
)
def test_quantized_experts_and_delta_nets(name, settings, types, tmp_path):
    model = build_for_gguf(name, tmp_path, **settings)
    others = in_turn(*types)
    file = write_model(
        model, tmp_path / "m.gguf", lambda at: "MXFP4" if name == "gpt_oss" and "exps" in at else others(at)
    )
    assert error_of(model, file, dtype="fp32") < ROUNDED


def test_experts_off_the_device_are_packed_once(tmp_path):
    model = build_for_gguf("mixtral", tmp_path)
    file = write_model(model, tmp_path / "model.gguf", in_turn("Q5_0", "Q8_0", "IQ4_NL", "Q4_0"))
    run = generate_with_experts_off(file, tmp_path / "disk", LENGTHS, cache_slots=3, dtype="fp32")
    assert largest_error(model, run.sequences) < ROUNDED
    assert len(list((tmp_path / "disk/experts").iterdir())) == 2


def test_quantized_tables_may_stay_in_the_file(tmp_path):
    model = build_for_gguf("gemma4", tmp_path, hidden_size_per_layer_input=32, tie_word_embeddings=False)
    types = {"token_embd.weight": "Q4_0", "per_layer_token_embd.weight": "Q5_1"}
    files, spec, plan, options = prepare(write_model(model, tmp_path / "m.gguf", lambda name: types.get(name, "F32")))
    assert set(spec.offloadable_tables) == {spec.embedding, spec.layer_inputs.table}
    plan = replace(plan, stages=(replace(plan.stages[0], embedding_resident=False),))
    with closing(EngineCore(files, spec, plan, options)) as core:
        assert largest_error(model, run_batch(core, spec.vocab_size, LENGTHS).sequences) < TOLERANCE


@pytest.mark.slow
def test_two_ranks_in_two_stages_cut_every_type(mixed, thread_ranks):
    assert error_of(*mixed, dtype="fp32", **layout(2, 2)) < ROUNDED


@pytest.mark.slow
def test_a_delta_net_is_cut_between_its_tiles_and_takes_an_adapter(tmp_path, thread_ranks):
    model = build_for_gguf("qwen3_5", tmp_path, **HYBRID)
    file = write_model(model, tmp_path / "model.gguf", lambda name: "Q5_K")
    for name, delta in save_adapter(model.folder, tmp_path / "adapter").items():
        model.reference.state_dict()[name] += delta
    files, spec, plan, options = prepare(file, max_loras=1, dtype="fp32", **layout(2, 1))
    adapter = Adapter(
        str(tmp_path / "adapter"), read_adapter(ModelFiles.open(str(tmp_path / "adapter")), spec).digest()
    )
    with closing(EngineCore(files, spec, plan, options)) as core:
        run = run_sequences(core, [SequenceInput(list(range(40)), NEW_TOKENS, SCORING, adapter=adapter)])
    assert largest_error(model, run.sequences) < ROUNDED
    with pytest.raises(CannotShardError, match="span 2 key heads"):
        shard(spec, 0, 4)


def test_a_split_set_and_a_file_with_no_suffix(llama, tmp_path):
    first = write_model(llama, tmp_path / "model.gguf", split_max_tensors=9, small_first_shard=True)
    assert first.name == "model-00001-of-00005.gguf" and error_of(llama, first) < TOLERANCE
    assert prepare(tmp_path)[1] == prepare(write_model(llama, tmp_path / "sha256-0a1b"))[1]
    (tmp_path / "model-00003-of-00005.gguf").unlink()
    with pytest.raises(InputError, match="lacks model-00003-of-00005"):
        prepare(first)
    with pytest.raises(InputError, match="give the parts of a split model their own names"):
        prepare(first.rename(tmp_path / "renamed.gguf"))


def test_hf_config_path_supplies_what_the_file_cannot_hold(tmp_path):
    model = build_for_gguf("gemma2", tmp_path, query_pre_attn_scalar=8)
    file = write_model(model, tmp_path / "model.gguf")
    assert error_of(model, file) > 0.05
    files, options = open_model(EngineArgs(str(file), hf_config_path=str(model.folder), max_num_seqs=4))
    spec, plan, _ = preflight(files, options)
    with closing(EngineCore(files, spec, plan, options)) as core:
        assert largest_error(model, run_batch(core, spec.vocab_size, LENGTHS).sequences) < TOLERANCE


def test_sampling_defaults_stop_tokens_and_the_template_come_from_the_file(llama, tmp_path):
    def change(metadata, _):
        metadata["tokenizer.ggml.tokens"][START] = "<|im_end|>"
        metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eom_token_id": 7}
        metadata["tokenizer.ggml.eos_token_ids"] = [EOS, 9]

    file = str(write_model(llama, tmp_path / "model.gguf", change=change))
    served = prepare_model(EngineArgs(file))
    assert served.generation.defaults == {"temperature": 0.6, "top_k": 20}
    assert served.generation.eos_token_ids == {EOS, START, 7, 9}
    assert read_templates(ModelFiles.open(file), None)[1] == {"default": CHAT_TEMPLATE}
    assert prepare_model(EngineArgs(file, tokenizer=str(llama.folder))).tokenizer.token_name(START) == "<|start|>"


def with_keys(**keys):
    return lambda metadata, _: metadata.update({key.replace("__", "."): value for key, value in keys.items()})


def with_tensor(name, data, kind="F32"):
    return lambda _, tensors: tensors.update({name: (data, kind)})


def test_keys_that_old_converters_wrote_and_llama_cpp_ignores(llama, tmp_path):
    old = with_keys(
        llama__tensor_data_layout="Meta AI original pth",
        llama__use_parallel_residual=True,
        llama__attention__layer_norm_epsilon=1e-5,
    )
    spec = prepare(write_model(llama, tmp_path / "new.gguf"))[1]
    assert prepare(write_model(llama, tmp_path / "old.gguf", change=old))[1] == spec


def test_the_first_files_of_gemma_2_state_no_window(tmp_path):
    def change(metadata, _):
        del metadata["gemma2.attention.sliding_window"]

    config = translate_metadata(gguf_of(build_for_gguf("gemma2", tmp_path), tmp_path, change))
    assert config["sliding_window"] == 4096 and config["layer_types"][:2] == ["sliding_attention", "full_attention"]


def test_yarns_attention_factor_is_read_where_its_meaning_is_clear(tmp_path):
    model = build_for_gguf("qwen2", tmp_path)
    config = translate_metadata(gguf_of(model, tmp_path, with_keys(qwen2__rope__scaling__yarn_attn_factor=0.878)))
    assert config["rope_scaling"]["attn_factor"] == 0.878
    with pytest.raises(InputError, match=r"yarn_attn_factor is 1\.2.*--hf-config-path"):
        translate_metadata(gguf_of(model, tmp_path, with_keys(qwen2__rope__scaling__yarn_attn_factor=1.2)))


def gguf_of(model, folder, change):
    return ModelFiles.open(str(write_model(model, folder / "model.gguf", change=change))).gguf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_keys(general__architecture="rwkv7"), "'rwkv7'; from GGUF, Tonnage reads llama"),
        (with_keys(general__type="adapter"), "'adapter', not a model"),
        (with_keys(llama__attention__clamp_kqv=8.0), "llama.attention.clamp_kqv is 8.0"),
        (with_keys(llama__pooling_type=1), "embedding and reranking models"),
        (with_keys(llama__block_count=2**30), "llama.block_count"),
        (with_keys(llama__embedding_length="wide"), "llama.embedding_length is 'wide'"),
        (with_keys(llama__feed_forward_length=128), r"blk.0.ffn_gate.weight has shape \[160, 96\]"),
        (lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up.weight"),
        (with_tensor("blk.0.attn_gate.weight", np.ones(4, np.float32)), "blk.0.attn_gate.weight', which Tonnage does"),
        (with_tensor("blk.0.ffn_gate.0.weight", np.ones(4, np.float32)), "each expert in a tensor of its own"),
        (with_tensor("output_norm.weight", np.ones(102, np.uint8), "Q8_0"), "output_norm.weight is Q8_0"),
        (with_tensor("output.weight", np.ones((4, 66), np.uint8), "IQ2_XXS"), "'output.weight' as IQ2_XXS"),
    ],
)
def test_what_would_change_the_results_is_refused_by_name(llama, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        prepare(write_model(llama, tmp_path / "model.gguf", change=change))


def test_flags_that_contradict_the_file_are_refused(llama, mixed, tmp_path):
    assert prepare(mixed[1], quantization="gguf", load_format="gguf")[1] == prepare(mixed[1])[1]
    assert prepare(write_model(llama, tmp_path / "m.gguf"), quantization="int8")[1].head.quantized.number == "int8"
    for model, options, message in [
        (mixed[1], {"quantization": "int4"}, "already quantized"),
        (mixed[1], {"load_format": "safetensors"}, "leave out --load-format"),
        (mixed[1], {"config_format": "mistral"}, "leave out --config-format"),
        (llama.folder, {"load_format": "gguf"}, "names no GGUF file"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(model, **options)


def test_a_file_that_changes_after_the_plan_or_holds_no_numbers_is_refused(tmp_path):
    model, path = build_for_gguf("llama", tmp_path), tmp_path / "model.gguf"
    planned = prepare(write_model(model, path, lambda name: "Q8_0"))
    write_model(model, path, lambda name: "Q4_0")
    with pytest.raises(InputError, match="replaced after the plan"):
        EngineCore(*planned)
    write_model(model, path, lambda name: "Q8_0", lambda _, tensors: tensors["output.weight"][0].fill(255))
    with pytest.raises(InputError, match=r"output\.weight holds a scale that is no number"):
        EngineCore(*planned)
