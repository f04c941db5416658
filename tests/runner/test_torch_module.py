from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tonnage.core.errors import InputError
from tonnage.runner.loader import torch_module
from tonnage.runner.loader.checkpoint import PlainCheckpoint, RandomWeights
from tonnage.runner.loader.torch_module import load_module

PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def clip(inner=48):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    return transformers.CLIPVisionModel(transformers.CLIPVisionConfig(intermediate_size=inner, **sizes))


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    model = clip().eval().bfloat16()
    save_file({f"tower.{name}": tensor for name, tensor in model.state_dict().items()}, tmp_path / "model.safetensors")
    source = PlainCheckpoint("tiny", [tmp_path / "model.safetensors"])
    yield model.float(), source
    source.close()


@pytest.mark.parametrize(("dtype", "kept"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_a_module_keeps_its_matrices_narrow_and_computes_in_fp32(saved, monkeypatch, dtype, kept):
    monkeypatch.setattr(torch_module, "PIECE_BYTES", 1000)
    monkeypatch.setattr(torch_module, "_WIDENED_BYTES", 1000)
    (reference, source), counts = saved, []
    module = load_module(clip, source, dtype, stored_name="tower.{}".format, advance=counts.append)
    assert {layer.weight.dtype for layer in module.modules() if isinstance(layer, torch.nn.Linear)} == {kept}
    assert sum(counts) == sum(parameter.nbytes for parameter in module.parameters())
    torch.testing.assert_close(module(PIXELS).last_hidden_state, reference(PIXELS).last_hidden_state)


def test_tied_parameters_are_held_once():
    def tied():
        module = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8, bias=False))
        module[1].weight = module[0].weight
        return module

    module = load_module(tied, RandomWeights(), "fp16")
    table = module[0].weight
    assert module[1].weight is table
    torch.testing.assert_close(module(torch.arange(8)), table.float() @ table.float().T)


def test_weights_that_do_not_match_are_refused(saved):
    with pytest.raises(InputError, match="tiny lacks the tensor"):
        load_module(clip, saved[1], "bf16")
    with pytest.raises(InputError, match=r"has shape \[48, 32\], not \[64, 32\]"):
        load_module(lambda: clip(inner=64), saved[1], "bf16", stored_name="tower.{}".format)


def test_a_stored_shape_must_match_in_its_axes_of_length_one_too(tmp_path):
    save_file({"weight": torch.zeros(8, 1)}, path := tmp_path / "model.safetensors")
    with (
        closing(PlainCheckpoint("model", [path])) as source,
        pytest.raises(InputError, match=r"\[8, 1\], not \[1, 8\]"),
    ):
        load_module(lambda: torch.nn.Linear(8, 1, bias=False), source, "fp32")
