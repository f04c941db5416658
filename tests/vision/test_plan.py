import json
import subprocess
import sys

import pytest

from tests.support.planning import config, machine, options, save_config, spec_of
from tests.support.tiny_vision import NAMES
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import stored_tensors
from tonnage.core.options import Options
from tonnage.models.registry import load_spec
from tonnage.planner.ladder import make_plan
from tonnage.planner.report import render_plan

PHI3 = {"architecture": "Phi3VForCausalLM", "vocab_size": 32064}


def planned(hardware, *flags):
    return make_plan(spec_of(config(**PHI3), options(*flags)), hardware, options(*flags))


def image_items(device):
    return {name: size for name, size in device.items.items() if name.startswith("image")}


@pytest.mark.parametrize("name", NAMES)
def test_the_plan_counts_every_stored_weight(tiny_vision, name):
    files = ModelFiles.open(str(tiny_vision(name).folder))
    assert 4 * load_spec(files, Options()).parameters == sum(t.size_bytes for t in stored_tensors(files).values())


@pytest.mark.parametrize("hardware", [machine(), machine(gpus_gib=[80])])
def test_images_cost_the_same_for_any_number_of_requests_and_nothing_when_off(hardware):
    def peak(*flags):
        return planned(hardware, "--kv-cache-memory-bytes", "5GiB", *flags).host.peak_bytes

    few, many = (planned(hardware, "--max-num-seqs", count).devices[0] for count in (1, 256))
    assert image_items(few) == image_items(many) != {}
    assert peak() > max(peak("--mm-processor-kwargs.num_crops", 4), peak("--max-image-pixels", "4M"))
    text = make_plan(spec_of(config("Phi3ForCausalLM", vocab_size=32064), options()), hardware, options())
    for flags in (["--language-model-only"], ["--limit-mm-per-prompt", "image=0"], ["--limit-mm-per-prompt.image", 0]):
        off = planned(hardware, *flags)
        assert (off.devices, off.host) == (text.devices, text.host)


def test_only_the_first_stage_holds_the_tower():
    plan = planned(machine(gpus_gib=[24] * 4), "-tp", 2, "-pp", 2)
    assert [bool(image_items(device)) for device in plan.devices] == [True, True, False, False]


def test_a_lower_limit_on_pixels_is_offered_where_it_is_enough():
    host = planned(machine(), "--max-model-len", 256, "--max-num-seqs", 1).host
    flags = ["--max-model-len", 256, "--memory-limit", host.peak_bytes - host.reserve_bytes - 300 * 2**20]
    option = next(option for option in planned(machine(), *flags).options if "--max-image-pixels" in option.flags)
    assert planned(machine(), *flags, *option.flags).merit > planned(machine(), *flags).merit


def test_turning_images_off_is_offered_when_memory_is_short():
    hardware = machine(gpus_gib=[19])
    plan = planned(hardware)
    option = next(option for option in plan.options if option.flags == ["--language-model-only"])
    assert option.lossy and planned(hardware, *option.flags).resident_tokens == option.resident_tokens
    assert option.resident_tokens > plan.resident_tokens and "no images" in render_plan(plan, "model")


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (("--mm-processor-kwargs", '{"size": 3}'), "this model takes num_crops"),
        (("--mm-processor-kwargs", '{"num_crops": 0}'), "num_crops is 0"),
        (("--limit-mm-per-prompt", "images=2"), "the kinds are image"),
    ],
)
def test_a_bad_setting_is_named(flags, why):
    with pytest.raises(InputError, match=why):
        planned(machine(), *flags)


def test_the_command_shows_the_tower_from_a_config_and_imports_no_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tonnage", "plan", save_config(tmp_path, **PHI3)]
    done = subprocess.run([*command, "--gpu", "H100-80GB"], capture_output=True, text=True, check=True)
    assert "image tower" in done.stdout and "image work" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tonnage.planner.memory.tower" in imported and not imported & {"torch", "transformers", "PIL"}


def qwen(folder, *flags, **processor):
    """With a config alone, unless the processor has settings."""
    values = {"text_config": config(), "vision_config": {"out_hidden_size": 4096}}
    save_config(folder, "Qwen3VLForConditionalGeneration", **values)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return load_spec(ModelFiles.open(str(folder)), options(*flags))


@pytest.mark.parametrize(
    ("processor", "flags", "rows"),
    [
        ({}, (), 16384),
        ({"patch_size": 16}, (), 980),
        ({"size": {"longest_edge": 2**22}}, (), 4096),
        ({"size": {"longest_edge": 2**22}, "max_pixels": 2**21}, (), 2048),
        ({"max_pixels": 2**21}, ("--mm-processor-kwargs.size.longest_edge", 2**22), 4096),
        ({}, ("--mm-processor-kwargs", '{"images_kwargs": {"max_pixels": 1048576}, "fps": 2}'), 1024),
        ({}, ("--max-model-len", 3000), 3000),
    ],
)
def test_qwens_largest_image_follows_its_files_and_the_flags(tmp_path, processor, flags, rows):
    assert qwen(tmp_path, *flags, **processor).tower.tile_rows == rows


def test_scaling_images_down_is_offered_when_memory_is_short(tmp_path):
    hardware = machine(gpus_gib=[19])
    plan = make_plan(qwen(tmp_path), hardware, options())
    option = next(option for option in plan.options if "--mm-processor-kwargs.max_pixels" in option.flags)
    other = make_plan(qwen(tmp_path, *option.flags), hardware, options(*option.flags))
    assert option.lossy and other.resident_tokens == option.resident_tokens > plan.resident_tokens


def test_a_step_holds_a_bidirectional_image_beside_every_decode():
    values = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "vision_config": {"image_size": 896, "patch_size": 14},
    }
    flags = ("--max-num-batched-tokens", 64, "--max-num-seqs", 10, "--dtype", "bfloat16")
    for more, chunk_tokens in [((), 256 + 9), (("--language-model-only",), 64)]:
        given = options(*flags, *more)
        assert make_plan(spec_of(values, given), machine(), given).step.rows == chunk_tokens


def tower_with(folder, **contents):
    save_config(folder, **PHI3)
    for name, values in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return load_spec(ModelFiles.open(str(folder)), Options()).tower


@pytest.mark.parametrize(("newer", "crops"), [({"image_processor": {"num_crops": 4}}, 4), ({"other": 1}, 9)])
def test_the_newer_of_the_processors_files_wins(tmp_path, newer, crops):
    assert tower_with(tmp_path, processor_config=newer, preprocessor_config={"num_crops": 9}).crops == crops


@pytest.mark.parametrize(
    ("values", "why"),
    [({"rescale_factor": 1}, "rescale_factor is 1;"), ({"image_mean": [None, 0, 0]}, r"mean\[0\]; add it there$")],
)
def test_a_fault_in_the_processors_file_is_named(tmp_path, values, why):
    with pytest.raises(InputError, match=why):
        tower_with(tmp_path, preprocessor_config=values)
