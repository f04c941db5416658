import pytest

from tests.support.logs import BLOCKS, FAILURES, OOM, SGLANG, WEIGHTS, frame, header, read, too_few_gib, too_few_tokens
from tests.support.planning import save_config
from tonnage.planner.catalogue import find_gpu


def flags(log, **given):
    return [" ".join(fix.flags) for fix in read(log, **given).findings[0].fixes if fix.engine != "tonnage"]


def short_by_a_little(version, utilization):
    args = f"non-default args: {{'gpu_memory_utilization': {utilization}}}\n"
    return args + header(version) + WEIGHTS + too_few_gib(32768, "4.00", "3.40")


def test_the_least_utilization_that_is_enough_comes_first():
    # 0.6 GiB is 0.026 of this card.
    assert flags(short_by_a_little("0.10.1", 0.9), gpu=find_gpu("4090"))[0] == "--gpu-memory-utilization 0.93"


@pytest.mark.parametrize(("version", "utilization"), [("0.10.1", 0.98), ("0.35.0", 0.9)])
def test_no_utilization_is_offered_where_it_cannot_help(version, utilization):
    assert not any("utilization" in each for each in flags(short_by_a_little(version, utilization)))


@pytest.mark.parametrize("name", ["loading", "profiling", "killed", "heads", "limit", "shm"])
def test_failures_that_utilization_does_not_touch(name):
    assert not any("utilization" in each for each in flags(FAILURES[name][0]))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("v0", "--enable-chunked-prefill --max-num-batched-tokens 2048"),
        ("v0", "--max-model-len 24000"),
        ("busy", "--gpu-memory-utilization 0.39"),
        ("allocating", "--gpu-memory-utilization 0.81 --max-model-len 31632"),
        ("graphs", "--enforce-eager"),
        ("sampler", "--max-num-seqs 256"),
        ("state", "--max-num-seqs 345"),
        ("killed", "--swap-space 0"),
        ("heads", "--tensor-parallel-size 4 --pipeline-parallel-size 2"),
        ("limit", "--max-model-len 40960"),
        ("prompt", "--max-model-len 16384"),
        ("sglang", "--mem-fraction-static 0.93"),
        ("sglang graphs", "--mem-fraction-static 0.78"),
    ],
)
def test_each_failure_gets_its_flag(name, wanted):
    assert wanted in flags(FAILURES[name][0])


def test_a_share_may_be_typed_without_its_zero():
    log = "vllm serve org/m --gpu-memory-utilization .98\n" + WEIGHTS + too_few_gib(32768, "4.00", "3.40")
    assert not any("utilization" in each for each in flags(log))


def test_no_context_is_offered_if_the_models_limit_was_cut_off():
    assert not flags(SGLANG + "User-specified max_model_len (65536) is greater than the derived\n")


def test_flags_are_those_of_the_version():
    def offered(first_line):
        return " ".join(flags(first_line + BLOCKS + too_few_tokens(32768, 24000)))

    oldest, middle = offered("Initializing an LLM engine with config: model='m'\n"), offered(header("0.6.3"))
    assert "fp8_e5m2" in oldest and not any(flag in oldest for flag in ("chunked", "offload", "--quantization"))
    assert all(flag in middle for flag in ("chunked", "offload", "--kv-cache-dtype fp8 "))
    assert "chunked" not in " ".join(flags(FAILURES["v1"][0]))


def test_a_shorter_context_keeps_the_chunking_that_the_longer_had():
    log = header("0.6.3", context=131072) + BLOCKS + too_few_tokens(131072, 24000)
    assert flags(log)[-1] == "--max-model-len 24000 --enable-chunked-prefill"


def test_a_tensor_size_divides_the_heads_of_the_config(tmp_path):
    model = save_config(tmp_path, hidden_size=3584, num_attention_heads=28, num_key_value_heads=4)
    log = header("0.10.1", tensor_parallel_size=4) + frame("load_model") + OOM
    assert [each for each in flags(log, model=model) if "parallel" in each] == ["--pipeline-parallel-size 2"]


def test_memory_that_went_to_dummy_images_is_named():
    log = header("0.5.0", "org/a-vision-4b", 131072) + "Loading model weights took 8.0 GB\n"
    log += "# GPU blocks: 3072, # CPU blocks: 682\n" + too_few_tokens(131072, 49152)
    (finding,) = read(log, gpu=find_gpu("H100")).findings
    assert "dummy batch of images. About 45 GiB" in finding.cause and finding.fixes[0].flags == ["--max-num-seqs", "16"]
    assert sum(finding.budget.values()) == pytest.approx(79.11, abs=0.02)


def test_neighbours_and_fragmentation_are_blamed_only_if_the_figures_show_them():
    def effects(log):
        return " ".join(fix.effect for fix in read(frame("load_model") + log).findings[0].fixes)

    assert "other processes" not in effects(OOM) and "pieces" not in effects(OOM)
    assert "other processes" in effects(OOM.replace("22.70", "9.00"))
    assert "pieces" in effects(OOM.replace("90.00 MiB", "3.00 GiB"))


def test_the_tonnage_command_comes_last_with_its_plan(tmp_path):
    log = "GPU 0: NVIDIA GeForce RTX 3090\n" + FAILURES["v0"][0]
    fixes = read(log, model=save_config(tmp_path)).findings[0].fixes
    assert [fix.loss for fix in fixes[:-1]] == sorted(fix.loss for fix in fixes[:-1])
    assert (
        fixes[-1].engine == "tonnage" and fixes[-1].effect == "Serves all 32,768 tokens on 1 x RTX 3090, at full speed."
    )


def test_tonnage_is_not_offered_for_a_model_that_it_cannot_run(tmp_path):
    fixes = read(FAILURES["v0"][0], model=save_config(tmp_path, "NovelForCausalLM")).findings[0].fixes
    assert {fix.engine for fix in fixes} == {"vllm"}
