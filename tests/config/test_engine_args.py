import argparse
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from tonnage import AsyncEngineArgs, EngineArgs, InputError
from tonnage.core.options import DraftModel, Options, Speculation
from tonnage.core.sizes import GIB


def several_connectors(*names):
    parts = {"connectors": [{"kv_connector": name, "kv_role": "kv_both"} for name in names]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": parts}


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in ("VLLM_CPU_KVCACHE_SPACE", "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "TONNAGE_BACKEND"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {}),
        ({"max_model_len": "32K", "memory_limit": "4GiB"}, {"max_model_len": 32768, "memory_limit": 4 * GIB}),
        ({"max_model_len": -1}, {"max_model_len": "auto"}),
        ({"dtype": "half", "kv_cache_dtype": "fp8"}, {"dtype": "fp16", "kv_cache_dtype": "fp8_e4m3"}),
        ({"swap_space": 4}, {"kv_host_bytes": 4 * GIB}),
        ({"swap_space": 4, "kv_offloading_size": 0.5}, {"kv_host_bytes": GIB // 2}),
        ({"swap_space": 4, "kv_host_bytes": 0}, {"kv_host_bytes": 0}),
        ({"cpu_offload_gb": "1.5", "kv_disk_bytes": 2e9}, {"offload_weight_bytes": 1.5 * GIB, "kv_disk_bytes": 2e9}),
        ({"load_format": "dummy"}, {"dummy_weights": True}),
        ({"load_format": "mistral", "config_format": "hf"}, {"load_format": "mistral", "config_format": "hf"}),
        ({"quantization": "AWQ_Marlin"}, {"quantization": "awq_marlin"}),
        ({"quantization": "None"}, {}),
        ({"load_format": "fastsafetensors"}, {"load_format": "safetensors"}),
        ({"max_num_seqs": 8, "max_num_active_seqs": 3}, {"max_num_seqs": 3}),
        ({"media_io_kwargs": {"video": {"fps": 2}}}, {}),
        ({"kv_transfer_config": several_connectors("OffloadingConnector", "MooncakeStoreConnector")}, {}),
        ({"long_prefill_token_threshold": "2k"}, {"long_prefill_token_threshold": 2000}),
        ({"kv_transfer_config": '{"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}'}, {}),
        ({"enable_prefix_caching": None, "max_num_seqs": None, "seed": None}, {}),
        (
            {"hf_overrides": '{"a": 1}', "rope_scaling": {"factor": 2}, "rope_theta": "1e6"},
            {"hf_overrides": {"a": 1, "rope_scaling": {"factor": 2}, "rope_theta": 1e6}},
        ),
    ],
)
def test_flags_become_options(flags, expected):
    assert EngineArgs("m", **flags).to_options() == Options(**expected)


def test_the_environment_counts_unless_a_flag_is_given(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    monkeypatch.setenv("TONNAGE_BACKEND", "reference")
    expected = Options(kv_cache_memory_bytes=2 * GIB, allow_long_max_model_len=True, backend="reference", device="cpu")
    assert EngineArgs("m").to_options() == expected
    assert EngineArgs("m", kv_cache_memory_bytes=5).to_options().kv_cache_memory_bytes == 5
    monkeypatch.setenv("TONNAGE_BACKEND", "tpu")
    with pytest.raises(InputError, match="TONNAGE_BACKEND=tpu"):
        EngineArgs("m").to_options()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_lora_bias", True),
        ("lora_modules", ["a"]),
        ("lora_modules", ["a=b", "a=c"]),
        ("lora_modules", ["m=b"]),
        ("reasoning_parser", "granite"),
        ("runner", "draft"),
        ("task", "reward"),
        ("data_parallel_size", 2),
        ("tensor_parallel_size", 0),
        ("distributed_executor_backend", "external_launcher"),
        ("device", "tpu"),
        ("load_format", "tensorizer"),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", float("nan")),
        ("max_model_len", 0),
        ("memory_limit", "lots"),
        ("kv_cache_dtype", "nvfp4"),
        ("hf_overrides", "{a: 1}"),
        ("media_io_kwargs", {"image": {"rgba_background_color": [0, 0, 0]}}),
        ("kv_transfer_config", several_connectors("OffloadingConnector", "NixlConnector")),
        ("kv_transfer_config", {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_consumer"}),
        ("kv_transfer_config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'),
        ("structured_outputs_config", {"enable_in_reasoning": True}),
        ("structured_outputs_config", {"reasoning_parser_plugin": "mine.py"}),
        ("structured_outputs_config", {"reasoning_parser": "unknown"}),
    ],
)
def test_a_refused_or_bad_flag_is_named_even_when_set_later(name, value):
    args = EngineArgs("m")
    setattr(args, name, value)
    with pytest.raises(InputError, match="--" + name.replace("_", "-")):
        args.to_options()


def test_the_structured_outputs_config_names_the_reasoning_parser_unless_the_flag_does():
    config = '{"backend": "xgrammar", "enable_in_reasoning": false, "reasoning_parser": "qwen3"}'
    assert EngineArgs("m", structured_outputs_config=config).reasoning_parser == "qwen3"
    both = EngineArgs("m", structured_outputs_config=config, reasoning_parser="deepseek_r1")
    assert both.reasoning_parser == "deepseek_r1"


@pytest.mark.parametrize("flags", [{"calculate_kv_scales": True}, {"quantization_param_path": "scales.json"}])
def test_kv_scales_are_refused_only_for_an_fp8_cache(flags):
    assert EngineArgs("m", **flags).to_options() == Options()
    with pytest.raises(InputError, match="fp8 KV cache takes the checkpoint's scales"):
        EngineArgs("m", kv_cache_dtype="fp8", **flags)


def test_a_wrapper_can_use_its_own_parser_and_read_the_signature():
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser())
    args = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", "m", "--max-model-len", "8k", "-tp", "1"]))
    assert (args.tokenizer, args.max_model_len) == ("m", 8000)
    assert {"disable_log_requests", "max_lora_rank", "seed"} <= set(inspect.signature(AsyncEngineArgs).parameters)


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    names = ["--" + field.name.replace("_", "-") for field in dataclasses.fields(EngineArgs)]
    assert [name for name in names if f"`{name}`" not in manual and f"`{name} " not in manual] == []


def test_planning_imports_nothing_heavy():
    code = "import sys, tonnage.cli.main, tonnage.cli.plan; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "torch", "fastapi", "huggingface_hub", "tokenizers", "tonnage.runner"}.intersection(loaded)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('{"method": "ngram", "num_speculative_tokens": 7}', Speculation(7, 5, 5)),
        ({"model": "[ngram]", "num_speculative_tokens": 3, "prompt_lookup_max": 4}, Speculation(3, 4, 4)),
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2}, Speculation(3, 2, 2)),
        ({}, None),
        ({"method": "eagle3", "num_speculative_tokens": 3}, None),
        ({"method": "mtp", "num_speculative_tokens": 3}, None),
        ({"model": "some/EAGLE-Llama", "num_speculative_tokens": 3}, None),
        ({"model": "m", "num_speculative_tokens": 1}, None),
        ({"model": "some/draft"}, DraftModel("some/draft", 7)),
        (
            {"model": "m", "num_speculative_tokens": 3, "max_model_len": 512, "quantization": "int4", "revision": "v2"},
            DraftModel("m", 3, 512, "int4", "v2"),
        ),
        ({"method": "draft_model"}, "model should be"),
        ({"model": "some/draft", "max_model_len": 3}, "max_model_len should be"),
        ({"num_speculative_tokens": 3}, "names no method"),
        ({"method": "ngram"}, "num_speculative_tokens should be"),
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "at most"),
    ],
)
def test_the_speculative_config_drafts_by_ngrams_or_by_a_model(config, expected, caplog):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=f"--speculative-config .*{expected}"):
            EngineArgs(model="m", speculative_config=config)
    else:
        assert EngineArgs(model="m", speculative_config=config).to_options().speculation == expected
        assert ("without speculative decoding" in caplog.text) == (bool(config) and not expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"spec_method": "ngram", "num_speculative_tokens": "3"}, Speculation(3, 5, 5)),
        (
            {"speculative_model": "[ngram]", "num_speculative_tokens": 2, "ngram_prompt_lookup_max": 4},
            Speculation(2, 4, 4),
        ),
        ({"speculative_config": {"method": "ngram"}, "num_speculative_tokens": 2}, Speculation(2, 5, 5)),
        ({"num_speculative_tokens": 3}, None),
    ],
)
def test_flags_of_their_own_set_the_keys_of_the_speculative_config(flags, expected):
    assert EngineArgs("m", **flags).to_options().speculation == expected


def test_layers_are_exempt_from_the_kv_type_only_where_that_changes_nothing():
    with pytest.raises(InputError, match="--interleave-mm-strings is not supported"):  # it changes vLLM's prompt
        EngineArgs("m", interleave_mm_strings=True)
    assert EngineArgs("m", kv_cache_dtype_skip_layers=["0"]).to_options() == Options()
    with pytest.raises(InputError, match="--kv-cache-dtype-skip-layers is not supported"):
        EngineArgs("m", kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=["0"])
