"""`plan --concurrency`: each option is enough, and what it counts is what the engine runs at once."""

import json

import pytest

import tonnage
from tests.support.planning import save_config
from tonnage.cli.main import main
from tonnage.core.sizes import GIB
from tonnage.engine.frontend.admission import Admission

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TINY |= {"num_hidden_layers": 4, "vocab_size": 64, "max_position_embeddings": 512}
KINDS = {
    "full": ("LlamaForCausalLM", {}),
    "window": ("Gemma2ForCausalLM", {"sliding_window": 64}),
    "state": (
        "Qwen3_5ForCausalLM",
        {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        },
    ),
}


def traffic(capsys, *words):
    main(["plan", *map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)["traffic"]


def test_the_count_is_of_whole_contexts_in_the_pool(tmp_path, capsys):
    flags = [save_config(tmp_path), "--gpu", "80GiB", "--max-model-len", "8K", "--kv-cache-memory-bytes", "4GiB"]
    enough, more = traffic(capsys, *flags, "--concurrency", 4), traffic(capsys, *flags, "--concurrency", 5)
    assert (enough["fits"], enough["at_once"], enough["kv_bytes"], enough["options"]) == (True, 4, 4 * GIB, [])
    assert not more["fits"] and [option["flags"] for option in more["options"]] == [
        ["--kv-cache-memory-bytes", "5GiB"],
        ["--kv-cache-dtype", "fp8"],
        ["--max-model-len", "6528"],
    ]
    assert main(["plan", *flags, "--concurrency", "5"]) == 0
    shown = capsys.readouterr().out
    assert "Concurrency: no. 5 x 8,192 tokens need 5.00 GiB" in shown and "--concurrency" not in shown


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--gpu", "4090", "--concurrency", 8], "--gpu-count"),
        (["--gpu", "2x4090", "--concurrency", 4], "--tensor-parallel-size"),
        (["--gpu", "H100", "--concurrency", 300, "--max-model-len", 512], "--max-num-seqs"),
        (["--gpu", "H100", "--concurrency", 8, "--gpu-memory-utilization", 0.4], "--gpu-memory-utilization"),
        (["--gpu", "4090", "--concurrency", 3, "--max-model-len", "auto"], "--max-model-len"),
    ],
)
def test_each_option_is_enough_when_it_is_added_to_the_line(tmp_path, capsys, flags, wanted):
    line = [save_config(tmp_path), *flags]
    options = traffic(capsys, *line)["options"]
    assert wanted in options[0]["flags"] and not options[0]["lossy"]
    assert [option for option in options if not traffic(capsys, *line, *option["flags"])["fits"]] == []


@pytest.mark.parametrize("flags", [["--concurrency", "0"], ["--concurrency", "5000"], ["--concurrency=2", "--gpu=all"]])
def test_a_count_that_cannot_be_planned_is_refused(tmp_path, capsys, flags):
    assert main(["plan", save_config(tmp_path), "--gpu", "4090", *flags]) == 2
    assert "--concurrency" in capsys.readouterr().err


def test_the_reserve_holds_as_many_requests_as_are_promised(tmp_path):
    model = save_config(tmp_path, **TINY | {"max_position_embeddings": 2**17, "num_hidden_layers": 1})
    plan = tonnage.plan(model, gpu="H100", concurrency=256)
    assert "reserve" in plan["traffic"]["limit"] and not plan["traffic"]["fits"]
    prompt, params = range(2**17 - 1), tonnage.SamplingParams()
    for lengths in ((prompt, 1), (prompt[:1], len(prompt))):
        admission, text = Admission(plan["host"]["reserve_bytes"], 4096, None), "word " * len(lengths[0])
        assert all(admission.claim(text, *lengths, params).try_start() for _ in range(plan["traffic"]["at_once"]))


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_runs_them_at_once_in_the_pool_that_is_offered(tmp_path, kind):
    architecture, changes = KINDS[kind]
    model = save_config(tmp_path, architecture, **TINY | changes)
    flags = {"max_num_batched_tokens": 64, "load_format": "dummy", "skip_tokenizer_init": True}
    pool_bytes = 4 * tonnage.plan(model, **flags)["model"]["kv_bytes"]
    offered = tonnage.plan(model, concurrency=5, kv_cache_memory_bytes=pool_bytes, **flags)["traffic"]["options"][0]
    assert offered["flags"][0] == "--kv-cache-memory-bytes"
    engine = tonnage.LLMEngine.from_engine_args(
        tonnage.EngineArgs(model, kv_cache_memory_bytes=offered["flags"][1], **flags)
    )
    for index in range(5):
        params = tonnage.SamplingParams(max_tokens=112, ignore_eos=True)
        engine.add_request(str(index), {"prompt_token_ids": [index + 3] * 400}, params)
    history = []
    while engine.has_unfinished_requests():
        engine.step()
        history.append(engine.stats())
    engine.shutdown()
    assert max(stats.running for stats in history) == 5
    assert not any(stats.spilled or stats.preemptions_total for stats in history)
