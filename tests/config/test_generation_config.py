import json
import re

import pytest
from transformers import GenerationConfig

from tonnage import EngineArgs, InputError
from tonnage.config.generation_config import UNIMPLEMENTED, load_generation
from tonnage.core.files.model_files import ModelFiles


@pytest.fixture
def load(tmp_path):
    own = {"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 99, "eos_token_id": [3, 4.0], "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(own))
    files = ModelFiles.open(str(tmp_path))
    config = {"eos_token_id": 5, "text_config": {"eos_token_id": [7]}}
    return lambda **flags: load_generation(EngineArgs("m", **flags), files, config, 6)


def test_the_models_values_are_defaults_and_every_eos_counts(load):
    generation = load()
    assert generation.defaults == {"temperature": 0.6, "top_p": 0.9, "max_tokens": 99}
    assert (generation.eos_token_ids, generation.max_tokens_cap) == ({3, 4, 5, 6, 7}, None)


def test_neutral_defaults_keep_the_eos_and_an_override_caps_the_length(load):
    generation = load(generation_config="vllm", override_generation_config={"max_new_tokens": 7})
    assert generation.defaults == {"max_tokens": 7}
    assert (generation.eos_token_ids, generation.max_tokens_cap) == ({3, 4, 5, 6, 7}, 7)


def test_numbers_may_be_quoted_or_have_a_point(load):
    generation = load(override_generation_config={"temperature": "0.2", "top_k": 20.0, "max_new_tokens": "7"})
    assert generation.defaults == {"temperature": 0.2, "top_p": 0.9, "top_k": 20, "max_tokens": 7}
    assert generation.max_tokens_cap == 7


def test_mistakes_are_found_at_the_start(load):
    with pytest.raises(InputError, match="generation config, top_p"):
        load(override_generation_config={"top_p": 2})
    with pytest.raises(InputError, match="--generation-config nowhere"):
        load(generation_config="nowhere")


def generation_of(folder, own, config=None, **flags):
    if own is not None:
        (folder / "generation_config.json").write_text(json.dumps(own))
    return load_generation(EngineArgs("m", **flags), ModelFiles.open(str(folder)), config or {}, None)


def test_greedy_decoding_penalties_and_stop_strings_are_defaults_too(tmp_path):
    own = {"do_sample": False, "temperature": 0.7, "presence_penalty": 1.5, "stop_strings": "7", "num_beams": 1}
    assert generation_of(tmp_path, own).defaults == {"temperature": 0, "presence_penalty": 1.5, "stop": "7"}
    assert generation_of(tmp_path, own, override_generation_config={"temperature": 0.5}).defaults["temperature"] == 0.5


def test_without_a_generation_config_the_models_config_counts_but_not_the_librarys_defaults(tmp_path):
    config = {"repetition_penalty": 1.2, "do_sample": False, "top_k": 50, "min_length": 0}
    assert generation_of(tmp_path, None, config).defaults == {"repetition_penalty": 1.2}


@pytest.mark.parametrize("own", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"begin_suppress_tokens": [5]}])
def test_a_setting_that_is_not_implemented_is_refused_until_the_operator_waives_it(tmp_path, own):
    with pytest.raises(InputError, match=f"{min(own)} is .*--override-generation-config"):
        generation_of(tmp_path, own)
    assert generation_of(tmp_path, own, override_generation_config=dict.fromkeys(own)).defaults == {}
    assert generation_of(tmp_path, own, generation_config="vllm").defaults == {}


def test_suppressed_tokens_are_read_until_the_operator_clears_them(tmp_path):
    own = {"suppress_tokens": [5, 6]}
    assert generation_of(tmp_path, own).suppress_tokens == {5, 6}
    assert not generation_of(tmp_path, own, override_generation_config={"suppress_tokens": None}).suppress_tokens
    with pytest.raises(InputError, match="suppress_tokens should hold token ids"):
        generation_of(tmp_path, {"suppress_tokens": ["<eoi>"]})


def test_every_setting_of_transformers_is_honoured_refused_or_harmless():
    honoured = "do_sample temperature top_[kp] min_p repetition_penalty max_new_tokens stop_strings eos_token_id"
    honoured += " suppress_tokens"
    the_requests_to_set = "max_length max_time num_return_sequences"
    only_with_beams = "early_stopping length_penalty diversity_penalty low_memory renormalize_logits"
    speed_and_records = (
        ".*cache.* .*compile.* .*assistant.* .*lookbehind prompt_lookup.* max_matching.* speculation_type"
    )
    speed_and_records += " use_mtp continuous_batching_config prefill_chunk_size output_.* return_dict.* _.* .*_version"
    others = "remove_invalid_values (pad|bos|decoder_start)_token_id"
    known = "|".join(f"{honoured} {the_requests_to_set} {only_with_beams} {speed_and_records} {others}".split())
    assert {key for key in vars(GenerationConfig()) if not re.fullmatch(known, key)} == UNIMPLEMENTED.keys()
