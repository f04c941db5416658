"""Towers as published copies hold them: quantized, renamed, left out, or with values that outgrow fp16."""

import re
import shutil
from contextlib import closing

import pytest
import torch

from tests.support.quantized_models import FORMATS, quantize
from tests.support.tiny_models import TinyModel, renamed
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.estimate import describe_for_planning
from tonnage.models.registry import load_spec
from tonnage.runner.loader.checkpoint import Checkpoint
from tonnage.runner.loader.torch_module import load_module
from tonnage.vision.gemma4 import Gemma4EmbedderNetwork, Gemma4Network

pytestmark = pytest.mark.slow


@pytest.fixture
def own(tiny_images, tmp_path):
    """A copy that the test may change."""
    return lambda name: TinyModel(shutil.copytree(tiny_images(name).folder, tmp_path / name), None)


def loaded_tower(folder, network):
    files = ModelFiles.open(str(folder))
    spec = load_spec(files, Options())
    with torch.device("meta"):
        empty = network(spec.tower)
    with closing(Checkpoint(files.name, files.weight_paths(), spec)) as source:
        return load_module(lambda: empty, source, "fp32", stored_name=empty.stored_name)


def with_quantized_tower(model, folder, kind):
    """The formats' groups do not divide the tiny MLPs, which stay floats."""
    tensors = model.tensors
    kept = {name: t for name, t in tensors.items() if re.search(r"vision_tower.*(mlp|patch_embedder)", name)}
    model.rewrite(tensors={name: tensor for name, tensor in tensors.items() if name not in kept})
    copy = quantize(model, folder, FORMATS[kind])
    copy.stored.rewrite(tensors=copy.stored.tensors | kept)
    return copy


@pytest.mark.parametrize("kind", ["awq", "fp8, per block", "w4a16", "mixed floats", "auto-round"])
def test_a_quantized_tower_loads_as_the_weights_that_its_codes_stand_for(own, tmp_path, kind):
    model = with_quantized_tower(own("gemma4"), tmp_path / "q", kind)
    tower = loaded_tower(model.folder, Gemma4Network)
    names = [name for name, _ in tower.named_parameters() if re.search(r"attn.*linear|projection", name)]
    assert len(names) == 9
    for name in names:
        assert torch.equal(tower.get_parameter(name), model.floats[f"model.{tower.stored_name(name)}"]), name


def test_a_quantized_tower_without_its_scales_is_refused_by_name(own, tmp_path):
    model = with_quantized_tower(own("gemma4"), tmp_path / "q", "awq").stored
    name = "embed_vision.embedding_projection.scales"
    model.rewrite(tensors={key: tensor for key, tensor in model.tensors.items() if not key.endswith(name)})
    with pytest.raises(InputError, match=f"lacks the tensor '{name}'"):
        loaded_tower(model.folder, Gemma4Network)


def test_a_tower_that_is_only_in_the_config_is_not_planned(own):
    model = own("qwen3_5")
    model.rewrite(tensors={name: tensor for name, tensor in model.tensors.items() if "visual" not in name})
    files = ModelFiles.open(str(model.folder))
    with pytest.raises(InputError, match=r"its weights hold none.*--language-model-only"):
        describe_for_planning(files, Options())
    assert describe_for_planning(files, Options(language_model_only=True)).spec.tower is None


def test_qwen_is_found_under_the_nested_names_of_its_fine_tunes(own):
    model = own("qwen3_5")
    nested = {
        r"^model\.language_model\.": f"model.{'language_model.' * 3}",
        r"^model\.(?=visual)": "model.language_model.",
    }
    names = model.tensors.keys()
    model.rewrite(tensors=renamed(model.tensors, nested))
    files = ModelFiles.open(str(model.folder))
    spec = load_spec(files, Options())
    with closing(Checkpoint(files.name, files.weight_paths(), spec)) as source:
        assert source.tensors.keys() == set(map(spec.tensor_name, names))


def test_the_unified_embedder_runs_in_fp16_though_its_gemm_overflows_it(tiny_images):
    network = loaded_tower(tiny_images("gemma4_unified").folder, Gemma4EmbedderNetwork)
    network.patch_dense.weight *= 1e5
    pixels = torch.rand(1, 3, 24, 36, generator=torch.Generator().manual_seed(0))
    expected = network(pixels)
    assert torch.allclose(network.half()(pixels.half()).float(), expected, atol=0.05)
