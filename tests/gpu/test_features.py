"""What the engine does besides plain text, on a GPU. `--device auto` picks it for the tests that are borrowed."""

# ruff: noqa: F401, F811 (pytest collects what is imported, and finds fixtures so)

from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from tests.engine import test_core as core
from tests.engine.test_core import engine
from tests.models import test_state_cache as state_cache
from tests.models.test_pooling import (
    test_a_classifier_matches,
    test_a_cross_encoder_tells_its_texts_apart_and_cuts_the_longer,
    test_an_embedding_model_matches,
)
from tests.support import tiny_image_models
from tests.support.adapters import save_adapter, save_merged
from tests.support.model_runs import (
    NEW_TOKENS,
    SCORING,
    TOLERANCE,
    assert_same_scores,
    generate,
    largest_error,
    prepare,
    run_sequences,
)
from tests.support.tiny_models import build
from tests.support.tiny_vision import NAMES
from tests.support.tiny_whisper import IDS, save_whisper
from tests.support.triton_rig import ON_GPU
from tests.vision import test_decoder_inputs as decoder_inputs
from tests.vision import test_families as vision
from tests.vision.conftest import tiny_images, tiny_vision
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import Adapter, Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.models.peft import read_adapter
from tonnage.models.whisper import load_whisper
from tonnage.planner.hardware.detect import detect_gpus, detect_hardware
from tonnage.planner.speech import plan_speech
from tonnage.speech.runner import Span, WhisperRunner

pytestmark = pytest.mark.slow

__test__ = ON_GPU


@pytest.fixture(autouse=True)
def whole_fp32(monkeypatch):
    """cuDNN would round the inputs of a tower's convolution to 10 bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert detect_gpus(Options())


@pytest.fixture
def exact(engine):
    """In 16 bits a GPU rounds activations too, so the order of a sum shows. Pools double, to hold as many tokens."""

    def start(**settings):
        pool = {name: 2 * size for name, size in settings.items() if name == "kv_cache_memory_bytes"}
        return engine(dtype="fp32", **settings | pool)

    return start


def test_a_crowd_on_a_small_pool_gets_what_each_would_alone(exact):
    core.test_a_crowd_on_a_small_pool_gets_what_each_would_alone(exact, Options().backend)


def test_an_evicted_conversation_goes_on_from_the_disk(exact):
    core.test_an_evicted_conversation_goes_on_from_the_disk(exact)


def test_weights_off_the_device_give_the_resident_results(exact):
    settings = {"offload_weight_bytes": 100 << 20, "embedding_resident": False, **core.SMALL_POOL}
    core.test_weights_off_the_device_give_the_resident_results(exact, Options().backend, settings)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_drafts_save_steps_and_change_no_token(exact, temperature):
    sampling = Sampling(**core.FEW, temperature=temperature, seed=1)
    core.test_drafts_save_steps_and_change_no_token(exact, {}, 90, sampling)


def test_a_constraint_knows_each_token_before_the_next_is_drawn(exact):
    core.test_a_constraint_knows_each_token_before_the_next_is_drawn(exact, {})


@pytest.mark.parametrize(
    "kind",
    [
        "gptq, act-order",
        "awq",
        "w8a8",
        "fp8, per block",
        "nvfp4",
        "mxfp4",
        "mixed floats",
        "modelopt mixed",
        "auto-round",
    ],
)
def test_a_quantized_checkpoint_matches_its_dequantized_model(tmp_path, kind):
    formats = pytest.importorskip("tests.support.quantized_models", reason="compressed-tensors is not installed")
    model = formats.quantize(build("llama", tmp_path / "plain"), tmp_path / "q", formats.FORMATS[kind])
    assert largest_error(model.dequantized, generate(model.folder, (1, 20, 55)).sequences) < 10 * TOLERANCE


def test_adapters_share_a_batch_and_match_their_merged_models(tmp_path):
    folder, prompt = build("llama", tmp_path / "plain").folder, list(range(100))
    files, spec, plan, options = prepare(folder, max_loras=2, max_lora_rank=8)
    seq_inputs, merged = [SequenceInput(prompt, NEW_TOKENS, SCORING)], [folder]
    for seed in range(3):
        path = tmp_path / f"adapter-{seed}"
        merged.append(save_merged(folder, tmp_path / f"merged-{seed}", save_adapter(folder, path, seed=seed)))
        adapter = Adapter(str(path), read_adapter(ModelFiles.open(str(path)), spec).digest())
        seq_inputs.append(SequenceInput(prompt, NEW_TOKENS, SCORING, adapter=adapter))
    with closing(EngineCore(files, spec, plan, options)) as adapted:
        sequences = run_sequences(adapted, seq_inputs).sequences
    for sequence, each in zip(sequences, merged, strict=True):
        with closing(EngineCore(*prepare(each, backend="reference"))) as reference:
            expected = run_sequences(reference, [SequenceInput(prompt, NEW_TOKENS, SCORING)])
        assert_same_scores(expected._replace(sequences=[sequence]), expected)


def test_whispers_logits_match_transformers(tmp_path):
    model, files, options = save_whisper(tmp_path), ModelFiles.open(str(tmp_path)), Options(dtype="fp32")
    spec = load_whisper(files, options)
    runner = WhisperRunner(files, spec, plan_speech(spec, detect_hardware(options), options), dummy_weights=False)
    samples = np.random.default_rng(0).integers(-8000, 8000, 80_000, np.int16)
    tokens = [IDS["startoftranscript"], 5, 90, 17, 200]
    features = runner._extractor(samples / 2**15, sampling_rate=16_000, return_tensors="pt").input_features
    with torch.no_grad():
        expected = model(features, decoder_input_ids=torch.tensor([tokens])).logits[0, 3:]
    runner.encode(0, samples)
    logits = [runner.logits([span]) for span in (Span(0, 0, tokens[:4]), Span(0, 4, tokens[4:]))]
    assert runner.cache.is_cuda
    torch.testing.assert_close(torch.cat(logits), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_images_match_transformers(tiny_vision, monkeypatch, name):
    pytest.importorskip("transformers", "5.27")
    vision.test_logprobs_match_and_each_tile_is_encoded_once(tiny_vision, monkeypatch, name)


@pytest.mark.parametrize("name", decoder_inputs.NAMES)
def test_images_that_change_the_decoder_match_transformers(tiny_images, monkeypatch, name):
    pytest.importorskip("transformers", "5.27")
    decoder_inputs.test_two_images_match_in_chunks_in_decoding_and_from_the_prefix_cache(tiny_images, monkeypatch, name)


@pytest.mark.parametrize("name", tiny_image_models.NAMES)
def test_images_that_change_positions_and_masks_match_transformers(tiny_images, monkeypatch, name):
    pytest.importorskip("transformers", "5.27")
    decoder_inputs.test_two_images_match_in_chunks_in_decoding_and_from_the_prefix_cache(tiny_images, monkeypatch, name)


@pytest.mark.parametrize("name", ["minimax", "qwen3_5"])
def test_recurrent_states_start_from_snapshots(tmp_path, name):
    model = build(name, tmp_path)
    with ExitStack() as cores:

        def start(**options):
            running = cores.enter_context(closing(EngineCore(*prepare(model.folder, **options))))
            return state_cache.Engine(model, running)

        state_cache.test_next_turns_and_copies_start_from_snapshots(start)
        state_cache.test_rejected_drafts_are_taken_back(start)
