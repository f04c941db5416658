import pytest

from tests.support.logs import BLOCKS, FAILURES, OOM, SGLANG, WEIGHTS, frame, header, read, too_few_gib, too_few_tokens
from tests.support.planning import save_config
from tonnage.doctor.findings import Loss
from tonnage.planner.hardware.gpus import find_gpu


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
        ("sglang weights", "--mem-fraction-static 0.95"),
        ("cpu", "--gpu-memory-utilization 0.31"),
        ("preempted", "--max-num-seqs 36"),
        ("prompt, passed", "--max-model-len 8192"),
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
    assert "--max-model-len 24000 --enable-chunked-prefill" in flags(log)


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
    assert (
        fixes[-1].engine == "tonnage" and fixes[-1].effect == "Serves all 32,768 tokens on 1 x RTX 3090, at full speed."
    )


def test_tonnage_is_not_offered_for_a_model_that_it_cannot_run(tmp_path):
    fixes = read(FAILURES["v0"][0], model=save_config(tmp_path, "NovelForCausalLM")).findings[0].fixes
    assert {fix.engine for fix in fixes} == {"vllm"}


def theirs(log, **given):
    return [fix for fix in read(log, **given).findings[0].fixes if fix.engine != "tonnage"]


@pytest.mark.parametrize("gpu", [None, find_gpu("H100")])
def test_a_large_graph_estimate_is_blamed_and_only_what_is_enough_is_offered(gpu):
    log = FAILURES["graph estimate"][0]
    assert "60.00 GiB for CUDA graphs" in read(log, gpu=gpu).findings[0].cause
    assert flags(log, gpu=gpu)[0] == "--enforce-eager"
    assert not any("utilization" in each or "quantization" in each for each in flags(log, gpu=gpu))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("I pass `--gpu-memory-utilization 0.95`:\n", ""),
        ("I raised gpu_memory_utilization from 0.9 to 0.95, and get\n", ""),
        ("llm = LLM(model='m', gpu_memory_utilization=.95)\n", ""),
        ("- name: GPU_MEMORY_UTILIZATION\n  value: '0.95'\n", ""),
        ("", "That is with a GPU memory utilization of 95%.\n"),
        ("", "The KV cache gets what is left within `gpu_memory_utilization`=0.95; increase it\n"),
        ("vllm serve m --gpu-memory-utilization 0.9\n", "It fails with gpu_memory_utilization 0.93 and 0.95 too.\n"),
    ],
)
def test_no_share_is_offered_that_has_failed(before, after):
    offered = flags(before + WEIGHTS + too_few_gib(32768, "4.00", "3.60") + after, gpu=find_gpu("4090"))
    fractions = [float(each.split()[1]) for each in offered if "utilization" in each]
    assert fractions and min(fractions) > 0.95


def test_a_share_that_is_only_advised_has_not_failed():
    log = WEIGHTS + too_few_gib(32768, "4.00", "3.60") + "Try --gpu-memory-utilization 0.95\n"
    assert flags(log, gpu=find_gpu("4090"))[0] == "--gpu-memory-utilization 0.92"


@pytest.mark.parametrize("count", [None, 1])
def test_sure_fixes_for_the_hardware_at_hand_come_first(count):
    for name, (log, _, _) in FAILURES.items():
        ranks = [(fix.loss == Loss.HARDWARE, fix.doubtful) for fix in theirs(log, count=count)]
        assert ranks == sorted(ranks), name
    assert flags(FAILURES["v1"][0], count=count)[-1] == "--tensor-parallel-size 2"
    assert "--tensor-parallel-size 2" in flags(FAILURES["v1"][0], count=2)[:2]


def test_as_many_gpus_are_offered_as_are_enough():
    log = header("0.10.1", context=262144) + WEIGHTS + too_few_gib(262144, "32.00", "3.00")
    assert [each for each in flags(log) if "parallel" in each] == ["--tensor-parallel-size 4"]


def workers(count):
    return "".join(
        f"(VllmWorkerProcess pid={70 + n}) INFO 08-15 10:00:00 utils.py:9] Worker exiting\n" for n in range(count)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("lines", "gpu"), [(workers(7), None), ("[rank7]: x\n", None), ("", find_gpu("A100-80GB"))])
def test_no_fewer_gpus_are_offered_than_it_ran_on(tmp_path, lines, gpu):
    model = save_config(tmp_path, num_hidden_layers=1000)  # 407 GiB
    (finding,) = read(too_few_tokens(32768, 13000) + lines, model=model, gpu=gpu).findings
    (fix,) = (fix for fix in finding.fixes if fix.loss == Loss.HARDWARE)
    assert not fix.flags and "the 8 or more" in fix.effect and not finding.budget


def test_another_makers_device_gets_no_fix_that_needs_nvidias():
    fixes = read(FAILURES["npu"][0]).findings[0].fixes
    assert {fix.engine for fix in fixes} == {"vllm"} and not any("fp8" in fix.flags for fix in fixes)
