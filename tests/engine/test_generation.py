import json

import pytest

from tonnage import EngineArgs, InputError
from tonnage.core.model_files import ModelFiles
from tonnage.engine.generation import load_generation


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
