from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from tests.support.audio_files import RATE, encoded, sweep
from tests.support.planning import machine
from tests.support.tiny_whisper import CONFIG, IDS, save_whisper
from tonnage.core.errors import InputError, NumericalError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import Sampling
from tonnage.models.common.config import Config
from tonnage.models.whisper import load_whisper
from tonnage.planner.speech import plan_speech
from tonnage.speech import core as speech_core
from tonnage.speech.clips import Clip, ClipInput
from tonnage.speech.core import SpeechCore
from tonnage.speech.runner import Span, WhisperRunner
from tonnage.speech.vocabulary import Vocabulary
from tonnage.text.tokenizer.hf import HfTokenizer


class Rig:
    def __init__(self, folder, **options):
        files, options = ModelFiles.open(str(folder)), Options(**options)
        self.spec = load_whisper(files, options)
        self.plan = plan_speech(self.spec, replace(machine(), threads=1), options)
        self.runner = WhisperRunner(files, self.spec, self.plan, dummy_weights=False)
        settings = Config(files.json("generation_config.json"), "")
        self.vocabulary = Vocabulary(HfTokenizer.load(files), settings, self.spec.vocab_size)

    def seq_input(self, samples, language=None, translate=False, prompt="", **sampling):
        file = samples if isinstance(samples, bytes) else encoded(samples)
        clip = Clip(file, len(file), language, translate)
        return ClipInput(self.vocabulary.context(prompt, 19), 10**6, Sampling(**sampling), clip=clip)

    def run(self, *seq_inputs):
        """Each sequence's tokens, and its last output, in the order of their ends."""
        core, tokens, ends = SpeechCore(self.runner, self.vocabulary, self.plan), defaultdict(list), {}
        try:
            for seq_input in seq_inputs:
                core.add(seq_input)
            while core.has_work():
                for output in core.step():
                    seq_input = next(each for each in seq_inputs if each.seq_id == output.seq_id)
                    seq_input.clip.record(output)
                    tokens[seq_input] += [] if output.token is None else [output.token]
                    ends |= {seq_input: output} if output.finish_reason or output.error else {}
        finally:
            core.close()
        return tokens, ends


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, save_whisper(folder)


def features(samples):
    return WhisperFeatureExtractor()(samples / 2**15, sampling_rate=RATE, return_tensors="pt").input_features


def test_greedy_tokens_match_transformers_in_one_batch(saved, monkeypatch):
    folder, model = saved
    rig, drawn = Rig(folder), {}

    def keep_and_end(samples, tokens, *_):
        drawn[len(samples)] = list(tokens)
        return [], len(samples)

    monkeypatch.setattr(speech_core.segmentation, "settle", keep_and_end)
    monkeypatch.setattr(speech_core, "_LOOP_COMPRESSION", np.inf)
    cases = [(sweep(30), None, False, ""), (sweep(3, lowest=900), "fr", True, ""), (sweep(9), "de", False, "a <|en|>")]
    seq_inputs = [rig.seq_input(*case) for case in cases]
    rig.run(*seq_inputs)
    for (samples, language, translate, prompt), seq_input in zip(cases, seq_inputs, strict=True):
        expected = model.generate(
            features(samples),
            language=language,
            task="translate" if translate else "transcribe",
            prompt_ids=torch.tensor(seq_input.prompt[:-1]) if prompt else None,
            return_timestamps=True,
            force_unique_generate_call=True,
        )[0].tolist()
        language_token, _, *expected = expected[expected.index(IDS["startoftranscript"]) + 1 :]
        assert IDS[seq_input.clip.language] == language_token
        assert drawn[len(samples)] == [token for token in expected if token != IDS["endoftext"]]
        assert len(drawn[len(samples)]) > 10 and IDS["en"] not in seq_input.prompt
    assert len({tuple(tokens[:10]) for tokens in drawn.values()}) == 3


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("fp16", 0.1)])
def test_logits_match_transformers_and_the_plan_counts_what_is_allocated(saved, dtype, tolerance):
    folder, model = saved
    rig, samples, tokens = Rig(folder, dtype=dtype), sweep(5), [IDS["startoftranscript"], 5, 90, 17, 200]
    with torch.no_grad():
        expected = model(features(samples), decoder_input_ids=torch.tensor([tokens])).logits[0, 3:]
    rig.runner.encode(3, samples)
    logits = [rig.runner.logits([span]) for span in (Span(3, 0, tokens[:4]), Span(3, 4, tokens[4:]))]
    torch.testing.assert_close(torch.cat(logits), expected, atol=tolerance, rtol=0)
    items = rig.plan.devices[0].items
    assert items["kv_cache"] == rig.runner.cache.nbytes
    assert items["weights"] == sum(values.nbytes for values in rig.runner._model.parameters())
    assert rig.spec.parameters == model.num_parameters()


@pytest.mark.slow
def test_a_long_clip_takes_turns_and_a_broken_one_fails_alone(saved):
    rig = Rig(saved[0], max_num_seqs=1)
    long, broken, short = rig.seq_input(sweep(65)), rig.seq_input(b"RIFF" * 99), rig.seq_input(sweep(0.9))
    _, ends = rig.run(long, broken, short)
    assert list(ends) == [broken, short, long] and isinstance(ends[broken].error, InputError)
    assert ends[long].finish_reason == "stop" and long.clip.seconds == 65 and not long.clip.data
    times = [time for segment in long.clip.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and 35 < times[-1] <= 65


def test_a_seed_decides_the_draws_and_silence_has_no_text(saved):
    rig = Rig(saved[0])
    seq_inputs = [rig.seq_input(sweep(0.9), temperature=1.0, seed=seed) for seed in (1, 2, 1)]
    silent = rig.seq_input(np.zeros(40 * RATE, np.int16))
    tokens, ends = rig.run(*seq_inputs, silent)
    assert tokens[seq_inputs[0]] == tokens[seq_inputs[2]] != tokens[seq_inputs[1]]
    assert ends[silent].finish_reason == "stop" and not tokens[silent] and silent.clip.seconds == 40


def test_a_window_that_loops_is_drawn_again_warmer(saved, monkeypatch):
    rig, ratios = Rig(saved[0], max_model_len=CONFIG["max_target_positions"] // 2), iter([3, 3, 1])
    monkeypatch.setattr(speech_core, "compression_ratio", lambda text: next(ratios))
    rig.run(seq_input := rig.seq_input(sweep(0.9)))
    assert {segment.temperature for segment in seq_input.clip.segments} == {0.4}


@pytest.mark.slow
def test_a_transcript_never_outgrows_its_lease(saved, monkeypatch):
    rig = Rig(saved[0])
    monkeypatch.setattr(Clip, "transcript_limit_bytes", 1500)
    _, ends = rig.run(seq_input := rig.seq_input(sweep(200)))
    assert "send it in parts" in str(ends[seq_input].error)
    assert 0 < sum(segment.held_bytes for segment in seq_input.clip.segments) <= 1500


def test_the_language_is_that_of_the_surest_window_with_speech_until_one_is_sure(saved, monkeypatch):
    rig, heard = Rig(saved[0]), []
    expectations = iter([("fr", 0.8), ("de", 0.3), ("en", 0.6), ("de", 0.8)])
    logits, task = rig.runner.logits, rig.vocabulary.task

    def expecting(spans):
        if spans[0].tokens != [IDS["startoftranscript"]]:
            return logits(spans)
        (language, prob), probs = next(expectations), torch.zeros(1, CONFIG["vocab_size"])
        probs[0, [IDS[language], IDS["nocaptions"], 0]] = torch.tensor([prob, 0.15, 0.85 - prob])
        return probs.log()

    monkeypatch.setattr(rig.runner, "logits", expecting)
    monkeypatch.setattr(rig.vocabulary, "task", lambda language, _: heard.append(language) or task(language, False))
    monkeypatch.setattr(speech_core.segmentation, "settle", lambda samples, *_: ([], min(len(samples), 30 * RATE)))
    monkeypatch.setattr(speech_core, "_NO_SPEECH_LOGPROB", -np.inf)
    monkeypatch.setattr(speech_core, "_LOOP_COMPRESSION", np.inf)
    noise = np.random.default_rng(0).normal(0, 100, 110 * RATE)
    noise[31 * RATE :] *= np.arange(79 * RATE) % RATE < RATE // 2  # steady for one window, and then in bursts
    rig.run(seq_input := rig.seq_input(noise.astype(np.int16)))
    assert (heard, seq_input.clip.language) == (["de", "en", "en"], "en")


@pytest.mark.parametrize(
    ("settings", "language"),
    [
        ({"language": "German"}, "de"),
        ({"language": "<|fr|>"}, "fr"),
        ({"forced_decoder_ids": [[1, IDS["de"]], [2, IDS["transcribe"]]]}, "de"),
        ({"forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]]}, None),
    ],
)
def test_a_model_that_names_its_language_has_it_as_the_default(saved, settings, language):
    tokenizer = HfTokenizer.load(ModelFiles.open(str(saved[0])))
    vocabulary = Vocabulary(tokenizer, Config({"is_multilingual": True, **settings}, ""), CONFIG["vocab_size"])
    assert [vocabulary.language(asked) for asked in (None, "auto", "en")] == [language, None, "en"]


def test_nan_logits_fail_the_clip(saved, monkeypatch):
    rig = Rig(saved[0])
    logits = rig.runner.logits
    monkeypatch.setattr(rig.runner, "logits", lambda spans: logits(spans) * torch.nan)
    tokens, ends = rig.run(seq_input := rig.seq_input(sweep(1)))
    assert isinstance(ends[seq_input].error, NumericalError) and not tokens[seq_input]
