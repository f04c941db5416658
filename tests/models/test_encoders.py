"""What MPNet, ModernBERT and EmbeddingGemma add to an encoder, on each back end and layout, against transformers."""

import functools
import json
import random
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import model_runs
from tests.support.pooling_models import (
    HIDDEN,
    SENTENCE,
    TOLERANCE,
    add_modules,
    build,
    serving,
    spec_in,
    states,
    unit,
    write,
)
from tests.support.thread_ranks import ThreadRanks
from tests.support.tiny_tokenizer import BOS, tokens_of
from tests.support.triton_rig import mend_interpreter
from tonnage import InputError, PoolingParams
from tonnage.core.sequences import SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.core import EngineCore

LENGTHS = (1, 33, 150)  # the last passes MPNet's farthest bucket
MODELS = {
    "mpnet": ("mpnet", {}),
    "modernbert": ("modernbert", {}),
    "modernbert with biases": (
        "modernbert",
        {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "local_attention": 71}
        | {"global_rope_theta": 500.0, "local_rope_theta": 30.0},
    ),
    "embeddinggemma": ("gemma3_text", {}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_and_model(name):
        folder, (model_type, settings) = tmp_path_factory.mktemp("encoder"), MODELS[name]
        return folder, build(folder, model_type, max_position_embeddings=160, num_hidden_layers=3, **settings)

    return folder_and_model


def assert_states_match(folder, model, lengths=LENGTHS, **options):
    draw = random.Random(0)
    inputs = [SequenceInput(draw.choices(range(2, 384), k=length), 0, pooling="all") for length in lengths]
    results = {}
    with closing(EngineCore(*model_runs.prepare(folder, kv_cache_memory_bytes=2 * MIB, **options))) as core:
        for each in inputs:
            core.add(each)
        while core.has_work():
            results |= {output.seq_id: output.states for output in core.step()}
    for each in inputs:
        np.testing.assert_allclose(results[each.seq_id], states(model, each.prompt), atol=TOLERANCE)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "reference"}, {"offload_weight_bytes": 200_000}, model_runs.layout(2, 2)],
    ids=["native", "reference", "streamed", "ranks"],
)
def test_every_tokens_state_matches(saved, monkeypatch, tmp_path, name, options):
    if "tensor_parallel_size" in options:
        monkeypatch.setattr("tonnage.engine.loop.core.start_ranks", ThreadRanks)
    assert_states_match(*saved(name), kv_disk_dir=str(tmp_path), **options)


@pytest.mark.parametrize("name", MODELS)
def test_int8_weights_change_an_embedding_a_little(saved, name):
    folder, model = saved(name)
    with serving(folder, quantization="int8") as llm:
        (output,) = llm.embed([*range(2, 40)])
    assert 1e-4 < np.abs(output.outputs.embedding - unit(states(model, [*range(2, 40)])[0])).max() < 0.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("model_type", ["mpnet", "modernbert", "gemma3_text"])
def test_the_triton_kernels_match(tmp_path, model_type):
    mend_interpreter()
    model, prompt = build(tmp_path, model_type, max_position_embeddings=40), [*range(2, 38)]
    with serving(tmp_path, device="cuda") as llm:
        (output,) = llm.encode(prompt, PoolingParams(task="token_embed", normalize=False))
    np.testing.assert_allclose(output.outputs.data, states(model, prompt), atol=TOLERANCE)


@pytest.mark.parametrize("name", MODELS)
def test_parameters_are_those_of_the_reference(saved, name):
    folder, model = saved(name)
    used = (tensor for key, tensor in model.named_parameters() if not key.startswith("pooler."))
    unused_positions = 2 * HIDDEN if name == "mpnet" else 0
    assert spec_in(folder).parameters == sum(tensor.numel() for tensor in used) - unused_positions


@pytest.mark.parametrize("model_type", ["mpnet", "modernbert"])
def test_omitted_keys_take_the_defaults_of_transformers(spec_of, model_type):
    whole = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    assert spec_of({key: whole[key] for key in ("model_type", *sizes)}) == spec_of(whole)


def test_modernberts_older_keys_mean_the_same(saved, spec_of):
    config = json.loads((saved("modernbert with biases")[0] / "config.json").read_text())
    older = {key: value for key, value in config.items() if key not in ("layer_types", "rope_parameters")}
    older |= {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 30.0}
    assert spec_of(older) == spec_of(config)
    assert len(spec_of(older | {"local_rope_theta": None}).ropes) == 1


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mpnet", {"relative_attention_num_buckets": 64}),
        ("modernbert", {"is_causal": True}),
        ("modernbert", {"hidden_activation": "relu"}),
        ("modernbert", {"rope_parameters": {"rope_theta": 5}}),
    ],
)
def test_what_would_change_the_result_is_refused(saved, name, overrides):
    with pytest.raises(InputError, match=next(iter(overrides))):
        spec_in(saved(name)[0], hf_overrides=overrides)


def test_embeddinggemma_runs_its_dense_modules_and_the_prompt_that_is_named(tmp_path):
    model = build(tmp_path, "gemma3_text")
    add_modules(tmp_path, {"pooling_mode_mean_tokens": True, "include_prompt": True}, "Dense", "Dense", "Normalize")
    write(tmp_path, SENTENCE, {"prompts": {"query": "one: ", "document": "two: "}, "default_prompt_name": None})
    generator = torch.Generator().manual_seed(0)
    up, down = torch.randn(96, HIDDEN, generator=generator), torch.randn(HIDDEN, 96, generator=generator)
    for module, weight in (("2_Dense", up), ("3_Dense", down)):
        sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
        write(tmp_path, f"{module}/config.json", sizes | {"bias": False, "activation_function": "torch.nn.Identity"})
        save_file({"linear.weight": weight}, tmp_path / module / "model.safetensors")

    with serving(tmp_path) as llm:
        for name, prompt in ((None, ""), ("query", "one: "), ("document", "two: ")):
            (output,) = llm.embed("the fox", pooling_params=PoolingParams(prompt_name=name, dimensions=16))
            pooled = states(model, [BOS, *tokens_of(f"{prompt}the fox")]).mean(0)
            expected = unit(((down @ up).numpy() @ pooled)[:16])
            np.testing.assert_allclose(output.outputs.embedding, expected, atol=TOLERANCE)
        with pytest.raises(InputError, match="'passage', but this model's prompts are query, document"):
            llm.embed("a", pooling_params=PoolingParams(prompt_name="passage"))
        with pytest.raises(InputError, match="prompt_name is for texts"):
            llm.embed([5, 6], pooling_params=PoolingParams(prompt_name="query"))
