"""An FP8 cache takes the checkpoint's scales.

Keys and values are made thousands of times smaller, and are given scales as small. The cache then holds exactly what
the unchanged model's does; without the scales it would hold little but zeros.
"""

import math
import re
import shutil

import pytest
import torch

from tests.support.model_runs import assert_same_scores, generate, spilling
from tests.support.tiny_models import TinyModel
from tonnage.core.errors import InputError

KEYS, VALUES = 2.0**-12, 2.0**-9
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
SHORT = (1, 40)
LLAMA = {"q_proj": 1 / KEYS, "k_proj": KEYS, "v_proj": VALUES, "o_proj": 1 / VALUES}


def changed(model, folder, factors, scales):
    """With the weights of these modules of each attention multiplied, and these tensors added to it."""
    copy = TinyModel(shutil.copytree(model.folder, folder), None)
    tensors = {name: tensor.clone() for name, tensor in model.tensors.items()}
    for name in list(tensors):
        if found := re.fullmatch(r"(.*self_attn)\.(\w+)\.(weight|bias)", name):
            tensors[name] *= factors.get(found[2], 1)
            tensors |= {f"{found[1]}.{key}": torch.tensor(scale) for key, scale in scales.items()}
    copy.rewrite(tensors=tensors)
    return copy.folder


@pytest.mark.parametrize(
    "scales",
    [
        {"k_scale": [KEYS], "v_scale": [VALUES]},
        {"k_proj.k_scale": KEYS, "v_proj.v_scale": VALUES},
        {"k_proj.output_scale": KEYS, "v_proj.output_scale": VALUES},
        {"kv_scale": KEYS, "attn.v_scale": VALUES},
        {"k_scale": [[[KEYS / 8]], [[KEYS]]], "v_scale": [[[VALUES]], [[VALUES / 2]]]},
    ],
    ids=["compressed-tensors", "ModelOpt", "Quark", "one for both", "by head"],
)
def test_each_makers_scales_are_used(plain, tmp_path, scales):
    folder = changed(plain("llama"), tmp_path / "m", LLAMA, scales)
    assert_same_scores(generate(folder, SHORT, **FP8), generate(plain("llama").folder, SHORT, **FP8))


def test_without_them_small_keys_are_lost(plain, tmp_path):
    folder = changed(plain("llama"), tmp_path / "m", LLAMA, {})
    with pytest.raises(AssertionError):
        assert_same_scores(generate(folder, SHORT, **FP8), generate(plain("llama").folder, SHORT, **FP8), 0.1)


@pytest.mark.slow
def test_spilled_pages_are_scaled_too(plain, tmp_path):
    folder = changed(plain("llama"), tmp_path / "m", LLAMA, {"k_scale": KEYS, "v_scale": VALUES})
    options = spilling(folder, backend="reference", **FP8)
    assert_same_scores(generate(folder, [600], **options), generate(plain("llama").folder, [600], **options))


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "gpt_oss", "qwen3_5"])
def test_latents_shared_caches_sinks_and_gates_undo_the_scales(plain, tmp_path, family):
    """A power of two changes only the rounding of the smallest values."""
    folder = changed(plain(family), tmp_path / "m", {}, {"k_scale": 2.0**-3, "v_scale": 2.0**-2})
    runs = (generate(each, [12], kv_cache_dtype="fp8_e5m2").sequences[0] for each in (folder, plain(family).folder))
    assert max(abs(a.logprob - b.logprob) for a, b in zip(*(run.scores[:11] for run in runs), strict=True)) < 0.01


@pytest.mark.parametrize("scale", [0.0, -1.0, math.nan, math.inf, 1])
def test_a_bad_scale_is_refused_only_if_it_is_used(plain, tmp_path, scale):
    folder = changed(plain("llama"), tmp_path / "m", {}, {"v_scale": scale})
    assert_same_scores(generate(folder, [3]), generate(plain("llama").folder, [3]))
    with pytest.raises(InputError, match=r"layers\.0\.self_attn\.v_scale (is .*no scale|should be a float)"):
        generate(folder, [3], **FP8)
