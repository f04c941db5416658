"""Finding GPUs, with NVML's own package over a made-up driver."""

import logging
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

import tonnage
from tests.support.fake_machine import fake_machine
from tests.support.planning import save_config
from tonnage.cli.main import main
from tonnage.config.engine_args import EngineArgs
from tonnage.core.errors import InputError, TonnageError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, MIB
from tonnage.engine.startup import gpu_context
from tonnage.engine.startup.load import prepare_model
from tonnage.engine.startup.preflight import open_model, preflight
from tonnage.parallel.worker import RankMemory
from tonnage.planner.hardware import nvidia
from tonnage.planner.hardware.detect import detect_gpus, detect_hardware


def card(uuid, free_gib, name="NVIDIA A10", capability=(8, 6)):
    return SimpleNamespace(uuid=uuid, free=free_gib * GIB, name=name, capability=capability)


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def cards(monkeypatch):
    """By bus. They are told apart by what they have free."""
    cards = [card("GPU-aa10", 20), card("GPU-aa20", 21), card("GPU-bb30", 22)]
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: cards[index],
        "nvmlDeviceGetHandleByUUID": lambda uuid: next((c for c in cards if c.uuid == uuid), None) or unsupported(),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": lambda card, _: SimpleNamespace(total=24 * GIB, reserved=GIB, free=card.free),
        "nvmlDeviceGetMaxClockInfo": lambda *_: 6250,
        "nvmlDeviceGetMemoryBusWidth": lambda _: 384,
        "nvmlDeviceGetMigMode": unsupported,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": unsupported,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, mock.create_autospec(getattr(pynvml, name), side_effect=answer))
    monkeypatch.setattr(nvidia, "_DRIVER_FILES", (__file__,))
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    return cards


def found(**options):
    return [gpu.free_bytes // GIB for gpu in detect_gpus(Options(**options))]


def test_a_gpu_is_described_as_cuda_will_see_it(cards):
    gpu = detect_gpus(Options())[0]
    assert (gpu.name, gpu.total_bytes, gpu.capability, gpu.bandwidth_gb_s) == ("NVIDIA A10", 23 * GIB, (8, 6), 600)
    assert found() == [20, 21, 22] and found(device="cpu") == []


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2,0", [22, 20]),
        (" 1, 2", [21, 22]),
        ("0,2,-1,1", [20, 22]),
        ("1,7,0", [21]),
        ("GPU-bb,GPU-aa10", [22, 20]),
        ("GPU-aa", []),
        ("1,1", []),
        ("", []),
        ("-1", []),
    ],
)
def test_cuda_visible_devices_chooses_and_orders(cards, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert found() == expected


def test_cuda_orders_cards_that_differ(cards, monkeypatch):
    cards[0].name, cards[2].uuid = "Tesla T4", "MIG-bb30"
    monkeypatch.setattr(nvidia, "_ASK_CUDA", "print('aa20 bb30 aa10')")
    assert found() == [21, 22, 20]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert found() == [20, 21, 22]


def test_a_gpu_that_cannot_serve_is_a_warning_unless_it_was_asked_for(cards, tmp_path, caplog, capsys):
    cards[1].capability = (6, 1)
    assert found() == [20] and "GPU 1 and any after it are left out" in caplog.text
    del cards[0]
    folder = save_config(tmp_path, num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    assert main(["plan", folder]) == 0 and "\nTHE GPU IS NOT USED, as the NVIDIA A10" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING, "tonnage"):
        warning = prepare_model(EngineArgs(folder, skip_tokenizer_init=True)).plan.to_json()["gpu_warning"]
    assert "6.1" in warning and caplog.messages[-1] == warning
    assert detect_hardware(Options(device="cpu")).gpu_warning is None
    with pytest.raises(InputError, match=r"has compute capability 6\.1, and Tonnage needs 7\.5"):
        found(device="cuda")
    pynvml.nvmlInit.side_effect = unsupported
    with pytest.raises(InputError, match="the NVIDIA driver says 'Not Supported'"):
        found(device="cuda")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"pci/a/vendor": "0x10de", "pci/a/class": "0x030200"}, "no driver for the NVIDIA GPU"),
        ({"pci/a/vendor": "0x10de", "pci/a/class": "0x060400", "pci/b/class": "0x030000"}, None),  # a bridge
        ({"kfd": ""}, "AMD's"),
    ],
)
def test_a_gpu_without_our_driver_is_noticed(cards, tmp_path, monkeypatch, files, words):
    machine = fake_machine(tmp_path, files)
    for name, value in {
        "_DRIVER_FILES": (),
        "_PCI_DEVICES": tmp_path / "pci",
        "_AMD_DRIVER_FILE": tmp_path / "kfd",
    }.items():
        monkeypatch.setattr(nvidia, name, value)
    warning = detect_hardware(Options(), machine).gpu_warning
    assert words in warning if words else warning is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_hardware(Options(), machine).gpu_warning is None


def test_a_driver_whose_libraries_are_elsewhere_names_the_variable_and_the_image_sets_it(cards):
    pynvml.nvmlInit.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert "LD_LIBRARY_PATH" in detect_hardware(Options()).gpu_warning
    last_stage = (Path(__file__).parents[2] / "Dockerfile").read_text().rpartition("FROM ")[2]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in last_stage


def test_an_unreadable_gpu_hides_no_other(cards, monkeypatch, caplog):
    lost = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    pynvml.nvmlDeviceGetHandleByIndex.side_effect = lambda index: cards[index] if index else unsupported()
    monkeypatch.setattr(nvidia, "_ASK_CUDA", "print('aa20 bb30')")
    assert found() == [21, 22] and not caplog.text
    pynvml.nvmlDeviceGetCudaComputeCapability.side_effect = [(8, 6), lost]
    assert found() == [21] and "GPU is lost" in caplog.text


def test_a_gpu_with_no_memory_query_shares_the_hosts(cards, tmp_path, monkeypatch):
    cards[:] = [card("GPU-1", 0, "NVIDIA GB10", (12, 1))]
    pynvml.nvmlDeviceGetMemoryInfo.side_effect = unsupported
    gpus = detect_hardware(Options(), fake_machine(tmp_path)).gpus
    assert [(gpu.total_bytes, gpu.free_bytes, gpu.unified) for gpu in gpus] == [(16 * GIB, 8 * GIB, True)]
    monkeypatch.setattr(gpu_context, "_measure_here", lambda: GIB)  # the page cache has the rest
    assert gpu_context.with_measured_context(gpus) == gpus


@pytest.mark.parametrize(
    ("flags", "dtype", "ranks"),
    [
        ({}, "bf16", 1),
        ({"max_model_len": 131072}, "bf16", 2),
        ({"tensor_parallel_size": 2}, "bf16", 2),
        ({"max_model_len": 262144, "dtype": "bfloat16"}, "bf16", 2),
        ({"max_model_len": 262144}, "fp16", 3),
        ({"pipeline_parallel_size": 3}, "fp16", 3),
    ],
)
def test_a_t4_changes_the_type_only_if_it_is_used(cards, tmp_path, monkeypatch, flags, dtype, ranks):
    cards[2].capability = (7, 5)
    args = EngineArgs(save_config(tmp_path, max_position_embeddings=262144), **{"max_model_len": 4096} | flags)
    spec, plan, _ = preflight(*open_model(args))
    assert (spec.dtype, plan.model.dtype, plan.parallel.ranks) == (dtype, dtype, ranks)
    forecast = tonnage.plan(args.model, **{"max_model_len": 4096} | flags)
    assert (forecast["model"]["dtype"], forecast["idle_gpus"]) == (dtype, 3 - ranks)


def test_an_fp32_model_stays_so_on_a_gpu_and_the_plan_says_it(tmp_path):
    folder = save_config(tmp_path, torch_dtype="float32")
    unasked, asked = (tonnage.plan(folder, gpu="H100", **flags) for flags in ({}, {"dtype": "float32"}))
    assert unasked["model"]["dtype"] == "fp32" and "vLLM casts" in unasked["notes"][0] and not asked["notes"]


def test_a_t4_runs_a_bf16_model_in_fp16_and_says_so(cards, tmp_path, caplog):
    cards[:] = [card("GPU-1", 15, "Tesla T4", (7, 5))]
    with caplog.at_level(logging.WARNING, "tonnage"):
        spec, plan, _ = preflight(*open_model(EngineArgs(save_config(tmp_path))))
    assert spec.dtype == plan.model.dtype == plan.cache.dtype == "fp16" and "runs in fp16" in caplog.text
    with pytest.raises(InputError, match="use --kv-cache-dtype float16"):
        preflight(*open_model(EngineArgs(str(tmp_path), kv_cache_dtype="bfloat16")))


@pytest.mark.parametrize(("context_mib", "runtime_mib"), [(100, 560), (900, 1092)])
def test_the_measured_context_can_only_raise_the_allowance(cards, tmp_path, monkeypatch, context_mib, runtime_mib):
    monkeypatch.setattr(gpu_context, "_measure_here", lambda: cards[0].free - context_mib * MIB)
    args = EngineArgs(save_config(tmp_path), skip_tokenizer_init=True, gpu_memory_limit="19GiB", enforce_eager=True)
    (device,) = prepare_model(args).plan.devices
    assert (device.items["runtime"], device.items["graphs"]) == (runtime_mib * MIB, 0)
    assert 18.9 * GIB < sum(device.items.values()) <= 19 * GIB


@pytest.mark.parametrize(("nccl_mib", "runtime_mib"), [(100, 560 + 512), (1600, 560 + 1600)])
def test_the_pool_is_sized_after_nccl_is_measured(cards, tmp_path, monkeypatch, nccl_mib, runtime_mib):
    measured = [RankMemory(cards[0].free, 100 * MIB, nccl_mib * MIB), RankMemory(19 * GIB, 100 * MIB, 0)]
    monkeypatch.setattr("tonnage.parallel.measure.measure_ranks", lambda setup: measured)
    plan = prepare_model(EngineArgs(save_config(tmp_path), skip_tokenizer_init=True, tensor_parallel_size=2)).plan
    assert [device.items["runtime"] for device in plan.devices] == [runtime_mib * MIB] * 2
    assert 18.4 * GIB < sum(plan.devices[1].items.values()) <= 18.5 * GIB


def test_a_context_that_calls_for_more_gpus_ends_the_process_that_measured_it(cards, tmp_path, monkeypatch):
    loop = mock.Mock(call=lambda _: 14 * GIB)
    monkeypatch.setattr("tonnage.engine.startup.load.LoopProcess", lambda: loop)
    monkeypatch.setattr("tonnage.parallel.measure.measure_ranks", lambda _: [RankMemory(20 * GIB, 0, GIB)] * 3)
    plan = prepare_model(EngineArgs(save_config(tmp_path), skip_tokenizer_init=True), for_server=True).plan
    assert plan.parallel.ranks == 3 and plan.devices[0].items["runtime"] > 7 * GIB and loop.kill.called


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_install_without_cuda_says_what_to_install(cards, tmp_path, monkeypatch, ranks):
    args = EngineArgs(save_config(tmp_path), skip_tokenizer_init=True, tensor_parallel_size=ranks)
    if ranks == 1:
        monkeypatch.setitem(sys.modules, "torch", None)
    elif pytest.importorskip("torch").version.cuda:
        pytest.skip("this torch has CUDA")
    with pytest.raises(TonnageError, match=r"pip install torch.* --device cpu"):
        prepare_model(args)
