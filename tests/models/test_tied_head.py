import pytest

from tests.support.model_runs import TOLERANCE, generate, largest_error, prepare
from tests.support.tiny_models import build


@pytest.mark.parametrize("name", ["llama", "gemma3_vision"])
def test_a_head_that_differs_is_used_though_the_config_ties_it(tmp_path, name):
    model = build(name, tmp_path, tie_word_embeddings=False)
    config = model.config | {"tie_word_embeddings": True}
    config.get("text_config", {})["tie_word_embeddings"] = True
    model.rewrite(config)
    assert largest_error(model, generate(tmp_path, (9,)).sequences) < TOLERANCE


def test_a_stored_copy_of_the_embedding_takes_no_memory_unless_one_value_differs(tmp_path):
    model = build("qwen3", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in model.tensors.items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    model.rewrite(tensors=tensors)
    assert prepare(tmp_path)[1].tied
    assert largest_error(model, generate(tmp_path, (9,)).sequences) < TOLERANCE
    tensors["lm_head.weight"][200, 5] += 1
    model.rewrite(tensors=tensors)
    assert not prepare(tmp_path)[1].tied
