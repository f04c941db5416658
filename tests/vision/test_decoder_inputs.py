"""The families whose images bring M-RoPE, deepstack or bidirectional attention, against transformers."""

import contextlib
import math
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.thread_ranks import ThreadRanks
from tests.support.tiny_image_models import NAMES, QWEN_IMAGE, tokenizer
from tests.support.tiny_tokenizer import CHAT_TEMPLATE
from tests.support.tiny_vision import picture
from tonnage import LLM, InputError, SamplingParams
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import stored_tensors
from tonnage.core.options import Options
from tonnage.engine.loop import core
from tonnage.engine.startup import preflight
from tonnage.models.families.qwen3_vl import QwenTower
from tonnage.models.registry import load_spec
from tonnage.runner.loader.checkpoint import RandomWeights
from tonnage.runner.loader.torch_module import load_module
from tonnage.spec.image_tower import Size
from tonnage.vision import qwen3_vl

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3
IMAGES = [picture(120, 50), picture(37, 70, seed=1)]
TEXT = "one two three\n{} four {}\nfive six seven eight nine ten " + "Hello world, " * 9


@contextlib.contextmanager
def serving(model, **flags):
    llm = LLM(str(model.folder), **{"max_num_batched_tokens": 23, "max_num_seqs": 3} | flags)
    try:
        yield llm
    finally:
        llm.shutdown()


def run(model, llm, cases, *, scores=False, tokens=6, **settings):
    """The outputs of these prompts, which run at once, and the largest error of any logprob."""
    params = SamplingParams(
        temperature=0,
        max_tokens=tokens,
        ignore_eos=True,
        logprobs=2,
        prompt_logprobs=2 if scores else None,
        allowed_token_ids=list(range(3, 200)),
    )
    prompts = [{"prompt": model.prompt(text), "multi_modal_data": {"image": images}} for text, images in cases]
    outputs, errors = llm.generate(prompts, params), []
    for prompt, (_, images), output in zip(prompts, cases, outputs, strict=True):
        answer = output.outputs[0]
        ids, expected = model.reference(prompt["prompt"], images, answer.token_ids, **settings)
        assert [*output.prompt_token_ids, *answer.token_ids] == ids
        rows = [*(list(output.prompt_logprobs)[1:] if scores else ()), *answer.logprobs]
        for row, want in zip(rows, expected[-1 - len(rows) : -1].tolist(), strict=True):
            errors += [abs(want[token] - score.logprob) for token, score in row.items()]
    return outputs, max(errors)


@pytest.mark.parametrize("name", NAMES)
def test_two_images_match_in_chunks_in_decoding_and_from_the_prefix_cache(tiny_images, monkeypatch, name):
    monkeypatch.setattr(qwen3_vl, "PIECE_PATCHES", 50)
    model = tiny_images(name)
    with serving(model) as llm:
        (first, _), error = run(model, llm, [(TEXT, IMAGES), ("{} two", [picture(9, 14, seed=2)])], scores=True)
        assert error < TOLERANCE
        (again,), error = run(model, llm, [(TEXT + "and", IMAGES)])
        assert error < TOLERANCE and again.num_cached_tokens > len(first.prompt_token_ids) - 96
        (other,), error = run(model, llm, [(TEXT, [picture(120, 50, seed=3), IMAGES[1]])])
        assert error < TOLERANCE and not other.num_cached_tokens


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_prefix_may_end_inside_an_image(tiny_images, name):
    model = tiny_images(name)
    with serving(model) as llm:
        run(model, llm, [("one {} two", IMAGES[:1])], tokens=1)
        (output,), error = run(model, llm, [("one {}", IMAGES[:1])])
    tokens, cached = output.prompt_token_ids, output.num_cached_tokens
    assert error < TOLERANCE and cached and tokens[cached - 1] == tokens[cached] == tokens[cached + 1]


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("qwen3_vl", {"mrope_axes": ()}),
        ("qwen3_vl", {"deepstack_layers": 0, "deepstack_blocks": ()}),
        ("gemma3", {"bidirectional_layers": frozenset()}),
        ("gemma4", {"bidirectional_layers": frozenset(range(4))}),
        ("gemma4_small", {"embedded_token": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_the_comparison_notices_a_part_that_is_left_out(tiny_images, monkeypatch, name, without):
    def changed(*arguments, load_spec=preflight.load_spec):
        spec = load_spec(*arguments)
        return replace(spec, tower=replace(spec.tower, **without))

    monkeypatch.setattr(preflight, "load_spec", changed)
    with serving(tiny_images(name)) as llm:
        assert run(tiny_images(name), llm, [(TEXT, IMAGES)])[1] > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline"), [("qwen3_vl", 2, 3), ("qwen3_5", 1, 2), ("gemma3", 2, 2), ("gemma4_small", 2, 1)]
)
def test_ranks_match(tiny_images, monkeypatch, name, tensor, pipeline):
    monkeypatch.setattr(core, "start_ranks", ThreadRanks)
    with serving(tiny_images(name), tensor_parallel_size=tensor, pipeline_parallel_size=pipeline) as llm:
        assert run(tiny_images(name), llm, [(TEXT, IMAGES)], scores=True)[1] < TOLERANCE


@pytest.mark.parametrize(
    "flags",
    [
        {"async_scheduling": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}},
    ],
    ids=["async", "drafts"],
)
def test_positions_keep_their_offset_through_preemption(tiny_images, flags):
    model, cases = tiny_images("qwen3_vl"), [("{} one", [picture(64, 64, seed)]) for seed in range(3)]
    with serving(model, kv_cache_memory_bytes=10 * 3 * 32 * 512, max_model_len=256, **flags) as llm:
        assert run(model, llm, cases, tokens=70)[1] < TOLERANCE
        stats = llm.llm_engine.stats()
    assert stats.preemptions_total and ("async_scheduling" in flags or stats.drafted.accepted_tokens)


def test_a_spilled_sequence_keeps_its_images_whole(tiny_images):
    model, images = tiny_images("gemma3"), [picture(40, 40, seed) for seed in range(2)]
    cases = [("Hello world, " * 150 + "{}" + " one" * 70 + "{}", images), ("{}", images[:1])]
    with serving(model, kv_cache_memory_bytes=20 * 2 * 32 * 512) as llm:
        assert run(model, llm, cases, scores=True, tokens=12)[1] < TOLERANCE
        assert llm.llm_engine.stats().spill_written_bytes_total


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", {"min_pixels": 3000, "max_pixels": 3500}),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 1000}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 33}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_the_processors_settings_are_followed(tiny_images, name, settings):
    with serving(tiny_images(name), mm_processor_kwargs=settings) as llm:
        assert run(tiny_images(name), llm, [(TEXT, IMAGES)], tokens=1, **settings)[1] < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4"])
def test_tokens_and_chats_place_an_image_as_text_does(tiny_images, name):
    model, once = tiny_images(name), SamplingParams(max_tokens=1)
    spelled, given = model.placeholders[0], {"multi_modal_data": {"image": IMAGES[0]}}
    tokens = model.reference(f"one\n{spelled} two", IMAGES[:1])[0]
    row = max(tokens, key=tokens.count)
    parts = [{"type": "text", "text": spelled}, {"type": "image_pil", "image_pil": IMAGES[0]}]
    with serving(model) as llm:
        for prompt in (tokens, tokenizer().encode(f"one\n{spelled} two").tolist()):
            assert list(llm.generate({"prompt_token_ids": prompt} | given, once)[0].prompt_token_ids) == tokens
        for template in (None, CHAT_TEMPLATE):  # the second writes no image itself
            (output,) = llm.chat([{"role": "user", "content": parts}], once, chat_template=template)
            assert output.prompt.count(spelled) == 2 and list(output.prompt_token_ids).count(row) == tokens.count(row)
        for kind in ("video_url", "input_audio"):
            with pytest.raises(InputError, match=f"'{kind}'"):
                llm.chat([{"role": "user", "content": [{"type": kind, kind: {"url": "data:,"}}]}])


@pytest.mark.parametrize("name", NAMES)
def test_the_plan_counts_the_towers_weights_and_its_largest_image(tiny_images, name):
    files, draw = ModelFiles.open(str(tiny_images(name).folder)), random.Random(0)
    tower = load_spec(files, Options()).tower
    weights = {key: tensor for key, tensor in stored_tensors(files).items() if not re.search("std_|_min$|_max$", key)}
    assert 4 * tower.parameters == sum(t.size_bytes for key, t in weights.items() if re.search("vis|modal", key))
    for _ in range(300):
        short = round(2 ** draw.uniform(0, 7))
        size = Size(short, round(short * 2 ** draw.uniform(0, 6)))
        limited = replace(tower, max_pixels=size.width * size.height)
        if isinstance(tower, QwenTower):
            least, most = (round(2 ** draw.uniform(2, 20)) for _ in range(2))
            limited = replace(limited, min_scaled_pixels=least, max_scaled_pixels=most)
        assert 0 < math.prod(limited.row_grid(size)) <= limited.tile_rows


def test_qwens_tower_holds_nothing_of_patches_by_patches(tiny_images):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(t.numel() for t in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(t))
            return result

    tower, patches = load_spec(ModelFiles.open(str(tiny_images("qwen3_vl").folder)), Options()).tower, 2500
    network = load_module(lambda: qwen3_vl.QwenNetwork(tower), RandomWeights(), "bf16")
    with Watching():
        assert network.encode([np.zeros((3, 200, 200), np.uint8)], 0).shape == (patches // 4, 3 * 64)
    assert max(sizes) <= 2 * patches * tower.vit.width  # a layer's keys and values


def test_small_images_do_not_evict_one_that_a_prompt_is_in_the_middle_of(tiny_images, monkeypatch):
    encode, shapes = qwen3_vl.QwenNetwork.encode, []
    monkeypatch.setattr(
        qwen3_vl.QwenNetwork, "encode", lambda *given: shapes.append(given[1][0].shape) or encode(*given)
    )
    cases = [("{}", [picture(120, 50)]), *(("{}", [picture(24, 32, seed)]) for seed in range(5))]
    with serving(tiny_images("qwen3_vl"), long_prefill_token_threshold=5, max_num_seqs=4) as llm:
        assert run(tiny_images("qwen3_vl"), llm, cases, tokens=1)[1] < TOLERANCE
    assert len(shapes) == len(cases)


def test_a_tower_in_a_format_that_the_config_does_not_state_is_refused_by_name(tiny_images, tmp_path):
    shutil.copytree(tiny_images("qwen3_vl").folder, tmp_path, dirs_exist_ok=True)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.visual.blocks.0.attn.qkv.weight"
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, tmp_path / "narrower")
    (tmp_path / "narrower").rename(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"{name} is 'F8_E4M3'.*--language-model-only"):
        LLM(str(tmp_path))


def test_an_image_that_is_too_thin_is_refused(tiny_images):
    with serving(tiny_images("qwen3_vl")) as llm, pytest.raises(InputError, match="200 times as long"):
        llm.generate({"prompt": QWEN_IMAGE, "multi_modal_data": {"image": picture(402, 2)}})
