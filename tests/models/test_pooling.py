"""Tiny embedding models and classifiers, from their files to their results, against transformers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.pooling_models import (
    HIDDEN,
    POSITIONS,
    SENTENCE,
    TOLERANCE,
    VOCABULARY,
    add_modules,
    assert_pools,
    build,
    serving,
    spec_in,
    states,
    unit,
    write,
)
from tests.support.tiny_models import renamed
from tests.support.triton_rig import mend_interpreter
from tonnage import InputError, PoolingParams
from tonnage.core.errors import NumericalError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.tokenizer.hf import HfTokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "form", "flags", "token"),
    [
        ("bert", "", {}, 0),
        ("bert", "ForMaskedLM", {}, 0),
        ("bert", "ForSequenceClassification", {"convert": "embed"}, 0),
        ("roberta", "ForMaskedLM", {}, 0),
        ("xlm-roberta", "", {}, 0),
        ("distilbert", "ForMaskedLM", {}, 0),
        ("mpnet", "ForMaskedLM", {}, 0),
        ("modernbert", "ForMaskedLM", {}, 0),
        ("mistral", "", {}, -1),
        ("qwen2", "", {"max_num_batched_tokens": 32}, -1),
        ("llama", "ForCausalLM", {"runner": "pooling"}, -1),
    ],
)
def test_an_embedding_model_matches(tmp_path, model_type, form, flags, token):
    model = build(tmp_path, model_type, form)
    with serving(tmp_path, **flags) as llm:
        assert_pools(llm, lambda prompt: unit(states(model, prompt)[token]))
        assert_pools(llm, lambda prompt: states(model, prompt), PoolingParams(task="token_embed", normalize=False))


@pytest.mark.parametrize(
    ("model_type", "settings", "activation"),
    [
        ("bert", {"num_labels": 3}, lambda logits: logits.softmax(0)),
        ("roberta", {"num_labels": 1}, torch.sigmoid),
        ("distilbert", {"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("mpnet", {"num_labels": 1}, torch.sigmoid),
        ("modernbert", {"num_labels": 1}, torch.sigmoid),
        (
            "modernbert",
            {"num_labels": 3, "classifier_pooling": "mean", "classifier_activation": "silu"}
            | {"classifier_bias": True, "norm_bias": True},
            lambda logits: logits.softmax(0),
        ),
        ("gemma3_text", {"num_labels": 1}, torch.sigmoid),
        ("qwen3", {"num_labels": 1, "sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, torch.tanh),
    ],
)
def test_a_classifier_matches(tmp_path, model_type, settings, activation):
    model = build(tmp_path, model_type, "ForSequenceClassification", **settings)
    with serving(tmp_path) as llm:
        assert_pools(llm, lambda prompt: activation(model(torch.tensor([prompt])).logits[0]))


def test_a_cross_encoder_tells_its_texts_apart_and_cuts_the_longer(tmp_path):
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    model = build(tmp_path, "bert", "ForSequenceClassification", num_labels=1, **identity)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    queries, documents = (
        ["The Café, ☃", "a b c d e f g h i", "fox", "abcdefgh"],
        ["dog", "z", "jumps over it", "stuvwxyz"],
    )
    with serving(tmp_path) as llm:
        for kept in (None, 12):
            outputs = llm.score(queries, documents, truncate_prompt_tokens=kept)
            for query, document, output in zip(queries, documents, outputs, strict=True):
                pair = tokenizer(query, document, truncation=bool(kept), max_length=kept, return_tensors="pt")
                assert output.prompt_token_ids == pair.input_ids[0].tolist()
                assert output.outputs.score == pytest.approx(model(**pair).logits.item(), abs=TOLERANCE)


def test_the_first_checkpoints_names_are_read(tmp_path):
    model, path = build(tmp_path, "bert", "ForPreTraining"), tmp_path / "model.safetensors"
    old = renamed(load_file(path), {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"})
    save_file(old | {"bert.embeddings.position_ids": torch.arange(POSITIONS)[None]}, path)
    with serving(tmp_path, pooler_config={"pooling_type": "MEAN", "normalize": False, "dimensions": 8}) as llm:
        assert_pools(llm, lambda prompt: states(model, prompt).mean(0)[:8])


def test_sentence_transformers_modules_are_followed(tmp_path):
    """Like Qwen3-Embedding, it names an architecture that generates, and has no "model." before its tensors."""
    model = build(tmp_path, "qwen3")
    write(
        tmp_path,
        "config.json",
        json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["Qwen3ForCausalLM"]},
    )
    add_modules(tmp_path, {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "Dense", "Normalize")
    write(
        tmp_path,
        "2_Dense/config.json",
        {"in_features": HIDDEN, "out_features": 24, "activation_function": "torch.nn.Tanh"},
    )
    write(tmp_path, "sentence_bert_config.json", {"max_seq_length": 50, "do_lower_case": True})
    dense = torch.nn.Linear(HIDDEN, 24).requires_grad_(False).bfloat16()
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    with serving(tmp_path, max_num_batched_tokens=32) as llm:
        assert llm.model_config.max_model_len == 50
        assert_pools(
            llm, lambda prompt: unit(dense.float()(torch.tensor(states(model, prompt).mean(0))).tanh().numpy())
        )
        upper, lower = llm.embed(["The FOX", "the fox"])
        assert upper.prompt_token_ids == lower.prompt_token_ids
    assert spec_in(tmp_path, max_model_len=70).max_context == 70
    assert spec_in(tmp_path, task="generate").pooler is None


@pytest.fixture(scope="module")
def saved_bert(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("bert"), "bert")
    add_modules(folder, {"pooling_mode": "mean"})
    return folder


@pytest.fixture
def bert(saved_bert, tmp_path):
    return shutil.copytree(saved_bert, tmp_path / "bert")


def test_without_a_normalize_module_nothing_is_normalized(bert):
    pooler = spec_in(bert).pooler
    assert (pooler.pooling, pooler.activates) == ("mean", False)


@pytest.mark.parametrize(("mode", "includes"), [("mean", True), ("mean", False), ("cls", False)])
def test_the_default_prompt_goes_before_each_text_and_may_be_left_out_of_the_pooling(tmp_path, mode, includes):
    model = build(tmp_path, "bert")
    add_modules(tmp_path, {"pooling_mode": mode, "include_prompt": includes}, "Normalize")
    write(tmp_path, SENTENCE, {"prompts": {"ask": "the q, "}, "default_prompt_name": "ask", "truncate_dim": 16})
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)("the q, fox").input_ids
    rows = states(model, tokens)[0 if includes else 4 :]
    with serving(tmp_path) as llm:
        text, ids = llm.embed(["fox", {"prompt_token_ids": tokens[-3:]}])
    assert (text.prompt_token_ids, ids.prompt_token_ids) == (tokens, tokens[-3:])
    expected = unit((rows.mean(0) if mode == "mean" else rows[0])[:16])
    np.testing.assert_allclose(text.outputs.embedding, expected, atol=TOLERANCE)


@pytest.mark.parametrize(("name", "similarity"), [("dot", np.dot), ("euclidean", lambda a, b: -np.linalg.norm(a - b))])
def test_a_score_is_the_models_own_similarity_and_its_tokenizer_says_where_to_cut(bert, name, similarity):
    write(bert, SENTENCE, {"similarity_fn_name": name})
    write(bert, "tokenizer_config.json", {"truncation_side": "left"})
    with serving(bert) as llm:
        expected = similarity(*(output.outputs.data for output in llm.encode(["a b", "e f"])))
        assert llm.score("a b", "c d e f", truncate_prompt_tokens=4)[0].outputs.score == pytest.approx(expected, 1e-4)


def test_a_decoder_classifies_by_its_last_token_that_is_no_padding(tmp_path):
    model, prompt = build(tmp_path, "llama", "ForSequenceClassification", num_labels=3), [5, 1, 6, 1, 1]
    with serving(tmp_path) as llm:
        probs = llm.classify({"prompt_token_ids": prompt})[0].outputs.probs
    np.testing.assert_allclose(probs, model(torch.tensor([prompt])).logits[0].softmax(0), atol=TOLERANCE)


def test_a_nan_fails_the_request_that_meets_it(bert):
    tensors = load_file(bert / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][VOCABULARY.index("z"), 0] = torch.nan
    save_file(tensors, bert / "model.safetensors")
    with serving(bert) as llm:
        with pytest.raises(NumericalError, match="NaN"):
            llm.embed("a z")
        assert np.isfinite(llm.embed("a b")[0].outputs.embedding).all()


def test_files_from_another_editor_mean_the_same(bert):
    spec, tokens = spec_in(bert), HfTokenizer.load(ModelFiles.open(str(bert))).encode("the fox")
    for name in ("modules.json", "1_Pooling/config.json", "vocab.txt"):
        (bert / name).write_text((bert / name).read_text() + "\n", "utf-16", newline="\r\n")
    assert spec_in(bert) == spec and HfTokenizer.load(ModelFiles.open(str(bert))).encode("the fox") == tokens


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({}, {"runner": "generate"}, "cannot generate text"),
        ({}, {"convert": "classify"}, "lacks the tensor classifier.weight"),
        ({}, {"max_model_len": POSITIONS + 1}, f"{POSITIONS} positions"),
        ({}, {"hf_overrides": {"position_embedding_type": "alibi"}}, "position_embedding_type is 'alibi'"),
        ({}, {"hf_overrides": {"is_decoder": True}}, "is_decoder"),
        ({}, {"pooler_config": {"pooling_type": "STEP"}}, "supports CLS, LAST, MEAN, ALL"),
        ({}, {"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({}, {"override_pooler_config": {"dimensions": 65}}, "only 64 values"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, {}, "max_tokens.*supports cls, mean"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, {}, "supports cls, mean"),
        ({"modules.json": {"type": "Pooling"}}, {}, "should hold a list"),
        ({"modules.json": [{"type": "Pooling", "path": "../x"}]}, {}, "not inside the model"),
        ({"modules.json": [{"type": "SpladePooling", "path": ""}]}, {}, "SpladePooling.*Tonnage supports"),
        ({"modules.json": [{"type": "custom_st.Transformer", "path": ""}]}, {}, r"custom_st\.Transformer"),
        ({"modules.json": [{"type": "sentence_transformers.Transformer", "path": "0_T"}]}, {}, "in '0_T'"),
        ({"1_Pooling/config.json": {"pooling_mode": "mean", "novel": 1}}, {}, "novel is 1"),
        ({SENTENCE: {"default_prompt_name": "ask"}}, {}, "default_prompt_name is 'ask'"),
        ({"sentence_bert_config.json": {"tokenizer_args": {"do_lower_case": True}}}, {}, "tokenizer_args: do_lower"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {"format": "flat"}}}}, {}, "chat template"),
        ({"sentence_roberta_config.json": {"processing_kwargs": {"text": {}}}}, {}, "processing_kwargs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bert, files, flags, message):
    for filename, value in files.items():
        write(bert, filename, value)
    with pytest.raises(InputError, match=message), serving(bert, **flags):
        pass


def test_quantizing_leaves_the_positions_exact(bert):
    with serving(bert) as exact, serving(bert, quantization="int8") as rounded:
        first, second = (llm.encode("the quick fox")[0].outputs.data for llm in (exact, rounded))
    assert 0 < np.abs(first - second).max() < 0.05
    assert not any(table.quantized for table in spec_in(bert, quantization="int8").added_embeddings)


@pytest.mark.slow
def test_real_weights_give_the_published_scores_without_torch():
    """The pairs and their scores are those of the model's card."""
    program = """if True:
        import sys, tonnage
        documents = [
            "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
            "Berlin is well known for its museums.",
        ]
        llm = tonnage.LLM("cross-encoder/ms-marco-MiniLM-L6-v2", kv_cache_memory_bytes="16MiB", kv_disk_bytes=0)
        print(*(output.outputs.score for output in llm.score("How many people live in Berlin?", documents)))
        assert not {"torch", "transformers"} & set(sys.modules)"""
    scores = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [*map(float, scores)] == pytest.approx([8.607138, -4.320078], abs=0.05)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_run_an_encoder(tmp_path):
    mend_interpreter()
    model = build(tmp_path, "bert", num_hidden_layers=1)
    with serving(tmp_path, device="cuda") as llm:
        assert_pools(llm, lambda prompt: unit(states(model, prompt)[0]))


def test_a_list_of_modules_that_python_cannot_parse_is_refused(bert):
    (bert / "modules.json").write_text(f'[{{"idx": {"1" * 5000}}}]')
    with pytest.raises(InputError, match="too many digits"):
        spec_in(bert)
