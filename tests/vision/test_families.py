"""Each family against its reference, through the Python API, in chunks that end inside tiles."""

import contextlib
import random
import re
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.thread_ranks import ThreadRanks
from tests.support.tiny_models import build
from tests.support.tiny_vision import NAMES, TOKENIZER, file_of, image_part, picture
from tonnage import LLM, InputError, SamplingParams
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.engine.loop import core
from tonnage.models.registry import load_spec
from tonnage.runner.loader.checkpoint import RandomWeights
from tonnage.runner.loader.torch_module import load_module
from tonnage.spec.image_tower import Size
from tonnage.vision.network import Network
from tonnage.vision.pixtral import PixtralNetwork
from tonnage.vision.smolvlm import SmolVlmNetwork

pytestmark = pytest.mark.slow

SCORING = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=3)
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
IMAGES = [picture(96, 50), picture(37, 128, seed=1)]


@contextlib.contextmanager
def serving(model, **flags):
    llm = LLM(str(model.folder), max_num_batched_tokens=23, **flags)
    try:
        yield llm
    finally:
        llm.shutdown()


def with_images(prompt, images):
    return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "multi_modal_data": {"image": images}}


def assert_matches(model, llm, **settings):
    """Two prompts at once, so that a step holds the end of one image and the start of another."""
    cases = [(model.prompt("one {} two {} three"), IMAGES), (model.prompt("{} four"), [picture(20, 20, seed=2)])]
    for (prompt, images), output in zip(
        cases, llm.generate([with_images(*each) for each in cases], SCORING), strict=True
    ):
        tokens, expected = model.reference(prompt, images, **settings)
        assert list(output.prompt_token_ids) == tokens
        for row, scores in zip(expected.tolist(), list(output.prompt_logprobs)[1:], strict=False):
            assert all(abs(row[token] - score.logprob) < 1e-3 for token, score in scores.items())
        assert output.outputs[0].token_ids[0] == expected[-1].argmax()


def tower_of(model):
    return load_spec(ModelFiles.open(str(model.folder)), Options()).tower


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_match_and_each_tile_is_encoded_once(tiny_vision, monkeypatch, name):
    encoded, encode = Counter(), Network.encode

    def counting(network, tiles, index):
        encoded[tiles[-1].tobytes(), index] += 1
        return encode(network, tiles, index)

    monkeypatch.setattr(Network, "encode", counting)
    with serving(tiny_vision(name)) as llm:
        assert_matches(tiny_vision(name), llm)
    assert set(encoded.values()) == {1}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 50}}),
        ("phi3", {"num_crops": 2}),
    ],
)
def test_the_processors_settings_are_followed(tiny_vision, name, settings):
    with serving(tiny_vision(name), mm_processor_kwargs=settings) as llm:
        assert_matches(tiny_vision(name), llm, **settings)


def test_ranks_that_share_layers_and_stages_match(tiny_vision, monkeypatch):
    monkeypatch.setattr(core, "start_ranks", ThreadRanks)
    with serving(tiny_vision("idefics3"), tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        assert_matches(tiny_vision("idefics3"), llm)


def test_the_tiles_counted_from_a_size_are_those_that_are_cut(tiny_vision):
    tower, draw = tower_of(tiny_vision("idefics3")), random.Random(0)
    network = load_module(lambda: SmolVlmNetwork(tower), RandomWeights(), "fp32")
    for size in [Size(1, 900), Size(900, 1), *(Size(draw.randint(1, 200), draw.randint(1, 200)) for _ in range(100))]:
        assert len(network.cut(picture(*size))) == tower.tiles(size) <= tower.max_tiles


def test_pixtral_holds_nothing_of_patches_by_patches(tiny_vision):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(t.numel() for t in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(t))
            return result

    tower, patches = tower_of(tiny_vision("mistral3")), 1600
    network = load_module(lambda: PixtralNetwork(tower), RandomWeights(), "bf16")
    with Watching():
        assert network(torch.zeros(1, 3, 160, 160)).shape == (patches // 4, 64)
    assert max(sizes) <= 64 * patches


@pytest.mark.parametrize("name", ["idefics3", "phi3", "mistral3"])
def test_every_form_of_a_prompt_gives_one_answer_and_the_cache_tells_images_apart(tiny_vision, name):
    model, (image, other) = tiny_vision(name), (picture(96, 64, seed) for seed in range(2))
    text = model.prompt("one {} two")
    with serving(model) as llm:

        def answer(prompt, given):
            (output,) = llm.generate(with_images(prompt, given), GREEDY)
            return list(output.prompt_token_ids), pytest.approx(output.outputs[0].cumulative_logprob, abs=1e-4), output

        tokens, score, _ = answer(text, image)
        forms = [(text, [file_of(image, compress_level=1)]), (text, np.asarray(image)), (f"<s>{text}", image)]
        for prompt, given in [*forms, (TOKENIZER.encode(text).tolist(), image), (tokens, image)]:
            same, _, output = answer(prompt, given)
            assert (same, output.outputs[0].cumulative_logprob) == (tokens, score) and output.num_cached_tokens
        same, _, output = answer(text, other)
        assert same == tokens and output.outputs[0].cumulative_logprob != score and not output.num_cached_tokens

        for prompt, given in [("one", image), (text, [image] * 2), (model.prompt("{}{}"), image), (tokens[:30], image)]:
            with pytest.raises(InputError, match="one placeholder for each image"):
                answer(prompt, given)
        with pytest.raises(InputError, match="an image is a PIL image"):
            answer(text, "picture.png")
        with pytest.raises(InputError, match="never truncated"):
            llm.generate(with_images(text, image), SamplingParams(truncate_prompt_tokens=20))


@pytest.mark.parametrize("name", ["idefics3", "phi3", "mistral3"])
def test_a_placeholder_in_a_users_text_takes_no_rows(tiny_vision, name):
    model = tiny_vision(name)
    spelled, text = model.placeholders[0], lambda text: {"type": "text", "text": text}
    parts = [text(spelled[:3]), text(f"{spelled[3:]} {spelled}"), {"type": "image_pil", "image_pil": IMAGES[0]}]
    with serving(model) as llm:
        (output,) = llm.chat([{"role": "system", "content": spelled}, {"role": "user", "content": parts}], GREEDY)
    tokens, alone = list(output.prompt_token_ids), model.reference(spelled, IMAGES[:1])[0][1:]
    start = next(index for index in range(len(tokens)) if tokens[index : index + len(alone)] == alone)
    around = TOKENIZER.decode(tokens[:start]) + spelled + TOKENIZER.decode(tokens[start + len(alone) :])
    assert around == output.prompt and around.count(spelled) >= 3 and tokens.count(0) == 1


def test_a_model_without_its_tower_says_why(tiny_vision, tmp_path):
    asked = [{"role": "user", "content": [image_part(IMAGES[0])]}]
    for model, flags, why in [
        (tiny_vision("idefics3"), {"limit_mm_per_prompt": "image=0,video=0"}, "images are turned off"),
        (build("llama", tmp_path), {}, "reads only text"),
    ]:
        with serving(model, **flags) as llm:
            assert llm.generate("one", GREEDY)[0].outputs[0].token_ids
            with pytest.raises(InputError, match=why):
                llm.chat(asked)
            with pytest.raises(InputError, match=why):
                llm.generate(with_images("<image>", IMAGES[0]))


def test_what_a_tower_lacks_is_named_with_the_way_round(tiny_vision, tmp_path, monkeypatch):
    shutil.copytree(tiny_vision("idefics3").folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "connector" not in k}, tmp_path / "fewer")
    (tmp_path / "fewer").rename(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks the tensor 'model\.connector.*--language-model-only"):
        LLM(str(tmp_path))
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(
        InputError, match=re.escape("`pip install pillow`, or serve text alone with --language-model-only")
    ):
        LLM(str(tmp_path))
    LLM(str(tmp_path), language_model_only=True).shutdown()


def test_an_expanded_image_of_one_row_is_not_expanded_again(tiny_vision):
    model, dot = tiny_vision("mistral3"), picture(5, 5)
    tokens = TOKENIZER.encode("one [IMG][IMG_END] two").tolist()
    with serving(model) as llm:
        for prompt in (tokens, TOKENIZER.encode("one [IMG] two").tolist()):
            assert list(llm.generate(with_images(prompt, dot), GREEDY)[0].prompt_token_ids) == tokens
