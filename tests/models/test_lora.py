"""An adapter gives what the model with that adapter merged gives, whatever else is in the batch."""

import json
import math
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import save_adapter, save_merged
from tests.support.model_runs import (
    NEW_TOKENS,
    SCORING,
    TOLERANCE,
    assert_same_scores,
    layout,
    prepare,
    run_sequences,
    spilling,
)
from tests.support.quantized_models import FORMATS, quantize
from tests.support.tiny_models import build
from tests.support.triton_rig import mend_interpreter
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.sequences import Adapter, Sampling, SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.core import EngineCore
from tonnage.models.peft import read_adapter
from tonnage.runner.loader.tensor_files import TensorFiles

SLOTS = {"max_loras": 2, "max_lora_rank": 8}
PROMPT = [(7 * position) % 300 for position in range(100)]


def checked(folder, spec):
    return Adapter(str(folder), read_adapter(ModelFiles.open(str(folder)), spec).digest())


def scores(folder, prompt=PROMPT, sampling=SCORING, **options):
    with closing(EngineCore(*prepare(folder, **options))) as core:
        return run_sequences(core, [SequenceInput(prompt, NEW_TOKENS, sampling)])


def adapted(folder, adapter_folder, prompt=PROMPT, **options):
    files, spec, plan, options = prepare(folder, **SLOTS, **options)
    with closing(EngineCore(files, spec, plan, options)) as core:
        return run_sequences(core, [SequenceInput(prompt, NEW_TOKENS, SCORING, adapter=checked(adapter_folder, spec))])


def assert_each_is_its_merged_model(model, tmp_path, *, prompt=PROMPT, sampling=SCORING, **options):
    """Three adapters take turns in two slots, beside the model itself."""
    files, spec, plan, options = prepare(model.folder, **SLOTS, **options)
    seq_inputs, expected = [SequenceInput(prompt, NEW_TOKENS, sampling)], [scores(model.folder, prompt, sampling)]
    for seed, shape in enumerate(
        [{"rank": 8}, {"rank": 3, "targets": r"layers\.[01]\.(self_attn.o|mlp.down)_proj"}, {"rank": 4}]
    ):
        deltas = save_adapter(model.folder, tmp_path / f"adapter-{seed}", seed=seed, **shape)
        seq_inputs.append(
            SequenceInput(prompt, NEW_TOKENS, sampling, adapter=checked(tmp_path / f"adapter-{seed}", spec))
        )
        expected.append(scores(save_merged(model.folder, tmp_path / f"merged-{seed}", deltas), prompt, sampling))
    assert len({run.sequences[0].scores[-1].logprob for run in expected}) == 4
    with closing(EngineCore(files, spec, plan, options)) as core:
        run = run_sequences(core, seq_inputs)
    assert_same_scores(run, run._replace(sequences=[each.sequences[0] for each in expected]))
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["llama", "qwen2", "phi3", "gemma2", "mixtral", "deepseek_v3", "nemotron_nas", "gemma4", "gemma4_moe", "gpt_oss"],
)
def test_adapters_share_a_batch(tiny, tmp_path, name):
    assert_each_is_its_merged_model(tiny(name), tmp_path)


@pytest.mark.parametrize("options", [{}, {"backend": "reference"}, {"offload_weight_bytes": 100 * MIB}])
def test_the_prefix_cache_keeps_adapters_apart(tiny, tmp_path, options):
    """Without prompt logprobs, the cache is used, and the last layer runs on fewer rows."""
    assert_each_is_its_merged_model(tiny("llama"), tmp_path, sampling=Sampling(logprobs=1), **options)


@pytest.mark.slow
def test_an_adapter_reaches_the_gate_of_attention(tiny, tmp_path):
    folder = tiny("muse_glimmer").folder
    deltas = save_adapter(folder, tmp_path / "adapter", targets=r"self_attn\.gate_proj")
    assert_same_scores(adapted(folder, tmp_path / "adapter"), scores(save_merged(folder, tmp_path / "merged", deltas)))


def test_adapters_are_cut_as_the_model_is(tiny, tmp_path, thread_ranks):
    assert_each_is_its_merged_model(tiny("phi3"), tmp_path, **layout(2, 2))


def test_spilled_requests_take_adapters(tiny, tmp_path):
    model = tiny("llama")
    run = assert_each_is_its_merged_model(model, tmp_path, prompt=4 * PROMPT, **spilling(model.folder))
    assert run.stats.spill_read_bytes_total > 0


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"lora_alpha": 6}, lambda name: 1.5),
        ({"lora_alpha": 3, "use_rslora": True}, lambda name: 1.5),
        (
            {"alpha_pattern": {r"1\.self_attn\.[qv]_proj": 8}},
            lambda n: 1 + ("1.self_attn.q" in n or "1.self_attn.v" in n),
        ),
    ],
)
def test_the_config_sets_the_scale(tiny, tmp_path, config, scale):
    model = tiny("llama")
    merged = save_merged(model.folder, tmp_path / "merged", save_adapter(model.folder, tmp_path / "a", **config), scale)
    assert_same_scores(adapted(model.folder, tmp_path / "a"), scores(merged))


@pytest.mark.parametrize("kind", ["awq", "gptq, act-order", "mixed", "mixed floats"])
def test_a_quantized_model_takes_adapters(tmp_path, kind):
    model = quantize(
        build("llama", tmp_path / "plain", hidden_size=128, intermediate_size=256), tmp_path / "q", FORMATS[kind]
    )
    floats = model.dequantized.folder
    merged = save_merged(floats, tmp_path / "merged", save_adapter(floats, tmp_path / "a"))
    assert_same_scores(adapted(model.folder, tmp_path / "a"), scores(merged), 20 * TOLERANCE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_run_adapters(tmp_path):
    mend_interpreter()
    model = build("llama", tmp_path / "plain", num_hidden_layers=1, num_key_value_heads=1).folder
    merged = save_merged(model, tmp_path / "merged", save_adapter(model, tmp_path / "a"))
    assert_same_scores(adapted(model, tmp_path / "a", PROMPT[:5], device="cuda"), scores(merged, PROMPT[:5]))


def test_slots_are_in_the_plan(tiny):
    sizes = [prepare(tiny("llama").folder, **SLOTS | {"max_loras": n})[2].devices[0].items["adapters"] for n in (8, 16)]
    assert sizes[1] == 2 * sizes[0] > 0


def edit_tensors(change):
    def edit(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        save_file(change(tensors, min(tensors)), folder / "adapter_model.safetensors")

    return edit


def edit_config(**values):
    return lambda folder: (folder / "adapter_config.json").write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "safe_serialization"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (edit_config(use_dora=True), "use_dora.*merge"),
        (edit_config(peft_type="IA3"), "peft_type"),
        (edit_config(init_lora_weights="pissa_niter_4"), "change the base model"),
        (edit_config(init_lora_weights="lora_ga"), "init_lora_weights"),
        (edit_config(init_lora_weights="astra"), "init_lora_weights"),
        (edit_config(r=8), "r is 8.*rank of 4"),
        (edit_config(kasa_config={"beta": 1}), "kasa_config.*merge"),
        (edit_config(use_next_years_variant=True), "use_next_years_variant"),
        (edit_config(target_modules=["q_proj"]), "target_modules.*leaves out"),
        (edit_config(exclude_modules=".*up_proj"), "exclude_modules.*leaves out"),
        (edit_config(layers_to_transform=0), r"layers_to_transform.*leaves out model\.layers\.1"),
        (edit_config(alpha_pattern={"(": 1}), "regular expression"),
        (edit_tensors(lambda tensors, name: {}), "no tensors"),
        (edit_tensors(lambda tensors, name: {name: tensors[name]}), "lacks .*lora_B"),
        (edit_tensors(lambda tensors, name: tensors | {name: torch.ones(4, 7)}), "made for this model"),
        (edit_tensors(lambda tensors, name: tensors | {"lm_head.weight": torch.ones(1)}), "no LoRA matrix"),
        (edit_tensors(lambda tensors, name: tensors | {"lm_head.lora_A.weight": torch.ones(1)}), "adapts 'lm_head'"),
    ],
)
def test_what_is_no_plain_adapter_of_this_model_is_refused(tiny, tmp_path, spoil, words):
    model = tiny("llama")
    save_adapter(model.folder, tmp_path)
    spoil(tmp_path)
    with pytest.raises(InputError, match=words):
        checked(tmp_path, prepare(model.folder, **SLOTS)[1])


@pytest.mark.parametrize("targets", [["q_proj", "mlp.up_proj"], r".*\.(q|up)_proj"])
def test_settings_that_only_training_reads_are_passed_over(tiny, tmp_path, targets):
    settings = {"init_lora_weights": "gaussian", "lora_dropout": 0.1, "bias": "none", "qalora_group_size": 16}
    settings |= {"target_modules": targets, "layers_to_transform": [0, 1], "use_dora": False, "peft_version": "0.22"}
    save_adapter(tiny("llama").folder, tmp_path, targets="(q|up)_proj", **settings)
    assert checked(tmp_path, prepare(tiny("llama").folder, **SLOTS)[1]).folder == str(tmp_path)


@pytest.mark.parametrize("fault", ["changed", "NaN"])
def test_an_adapter_that_cannot_be_loaded_fails_only_its_own_request(tiny, tmp_path, fault):
    model = tiny("llama")
    files, spec, plan, options = prepare(model.folder, **SLOTS)
    save_adapter(model.folder, tmp_path)
    before = checked(tmp_path, spec)
    edit_tensors(lambda tensors, name: tensors | {name: tensors[name] * math.nan})(tmp_path)
    bad = SequenceInput(PROMPT[:9], 2, adapter=before if fault == "changed" else checked(tmp_path, spec))
    good = SequenceInput(PROMPT[:9], 1, Sampling(logprobs=0))
    with closing(EngineCore(files, spec, plan, options)) as core:
        core.add(bad)
        core.add(good)
        failed, finished = core.step()
        assert not core.has_work()
    assert failed.seq_id == bad.seq_id and fault in str(failed.error)
    alone = scores(model.folder, PROMPT[:9], good.sampling).sequences[0].scores[0]
    assert finished.logprobs.logprob == pytest.approx(alone.logprob, abs=1e-4)


@pytest.mark.parametrize(("fault", "words"), [("rewritten", "changed"), ("deleted", "cannot read")])
def test_an_adapter_that_changes_as_it_loads_is_not_served(tiny, tmp_path, monkeypatch, fault, words):
    model, weights = tiny("llama"), tmp_path / "a" / "adapter_model.safetensors"
    files, spec, plan, options = prepare(model.folder, **SLOTS)
    save_adapter(model.folder, tmp_path / "a")
    save_adapter(model.folder, tmp_path / "b", seed=1)

    def opening(*arguments):
        if fault == "deleted":
            weights.unlink()
        else:
            weights.write_bytes((tmp_path / "b" / weights.name).read_bytes())
        return TensorFiles(*arguments)

    monkeypatch.setattr("tonnage.runner.lora.TensorFiles", opening)
    with closing(EngineCore(files, spec, plan, options)) as core:
        core.add(SequenceInput(PROMPT[:9], 2, adapter=checked(tmp_path / "a", spec)))
        (failed,) = core.step()
    assert words in str(failed.error)
