"""Decoders that rerank by the logits of their LM head, as Qwen3-Reranker does, against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.pooling_models import SENTENCE, TOLERANCE, build, serving, spec_in, write
from tests.support.tiny_tokenizer import BOS, EOS, START, byte_level, save_tokenizer, tokens_of
from tonnage import InputError

NO, YES = "one", "Hello"  # tokens of the tiny vocabulary
CLASSIFIER = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": [NO, YES]}
OVERRIDES = CLASSIFIER | {"is_original_qwen3_reranker": True}
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role[0] }}:{{ message.content }}{% endfor %}</s><|start|>Is it?"
)
ENDING = [EOS, START, *tokens_of("Is it?")]
PAIR = [START, *tokens_of("q:the fox"), START, *tokens_of("d:the dog"), *ENDING]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It has the files of sentence-transformers' CrossEncoder, as the published models have."""
    folder = tmp_path_factory.mktemp("reranker")
    model = build(folder, "qwen3", "ForCausalLM")
    save_tokenizer(folder, chat_template=TEMPLATE)
    modules = (("", "base.modules.Transformer"), ("1_LogitScore", "cross_encoder.modules.LogitScore"))
    write(folder, "modules.json", [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in modules])
    ids = {"true_token_id": byte_level().token_id(YES), "false_token_id": byte_level().token_id(NO)}
    write(folder, "1_LogitScore/config.json", ids)
    output = {"method": "forward", "method_output_name": "logits"}
    module = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
    write(folder, "sentence_bert_config.json", module | {"modality_config": {"text": output, "message": output}})
    prompts = {"prompts": {"query": "six"}, "default_prompt_name": "query"}
    write(folder, SENTENCE, prompts | {"activation_fn": "torch.nn.modules.linear.Identity"})
    return folder, model


def logits(model, tokens):
    """Of NO and YES."""
    return model(torch.tensor([tokens])).logits[0, -1, [*map(byte_level().token_id, (NO, YES))]]


def assert_scores(output, model, tokens):
    assert output.prompt_token_ids == tokens
    assert output.outputs.score == pytest.approx(logits(model, tokens).softmax(0)[1].item(), abs=TOLERANCE)


def test_vllms_launch_line_scores_by_its_template_which_keeps_its_ending(saved):
    folder, model = saved
    with serving(folder, hf_overrides=OVERRIDES, chat_template=TEMPLATE) as llm:
        assert_scores(llm.score("the fox", "the dog")[0], model, [BOS, *PAIR])
        (cut,) = llm.score("the fox", "the dog" + " two" * 200, truncate_prompt_tokens=1 + len(PAIR))
        assert_scores(cut, model, [BOS, *PAIR])
        assert llm.score("a", "</s>")[0].prompt_token_ids.count(EOS) == 1


def test_with_no_template_the_texts_are_joined_and_a_call_may_bring_one(tmp_path):
    model = build(tmp_path, "qwen3", "ForCausalLM", tie_word_embeddings=True)
    with serving(tmp_path, hf_overrides=OVERRIDES, runner="pooling") as llm:
        assert_scores(llm.score("<|start|>Hel", "lo</s>")[0], model, [BOS, START, *tokens_of("Hello"), EOS])
        assert_scores(llm.score("the fox", "the dog", chat_template=TEMPLATE)[0], model, [BOS, *PAIR])


def test_without_post_processing_each_token_is_a_label(saved):
    folder, model = saved
    with serving(folder, hf_overrides=CLASSIFIER | {"method": "no_post_processing"}) as llm:
        probs = llm.classify({"prompt_token_ids": PAIR})[0].outputs.probs
    assert probs == pytest.approx(logits(model, PAIR).softmax(0).tolist(), abs=TOLERANCE)


def test_the_converted_form_gives_the_same_score(saved, tmp_path):
    folder, model = saved
    tensors = load_file(folder / "model.safetensors")
    no, yes = tensors.pop("lm_head.weight")[[*map(byte_level().token_id, (NO, YES))]]
    save_file(tensors | {"score.weight": (yes - no)[None]}, tmp_path / "model.safetensors")
    converted = {"architectures": CLASSIFIER["architectures"], "id2label": {"0": "LABEL_0"}, "use_sep_token": False}
    write(tmp_path, "config.json", model.config.to_dict() | converted)
    save_tokenizer(tmp_path)
    with serving(tmp_path) as llm:
        assert_scores(llm.score("the fox", "the dog", chat_template=TEMPLATE)[0], model, [BOS, *PAIR])
        assert_scores(llm.score("Hel", "lo")[0], model, [BOS, *tokens_of("Hello")])


def test_the_models_own_modules_give_its_template_its_prompt_and_its_activation(saved):
    folder, model = saved
    assert spec_in(folder).pooler is None
    with serving(folder, runner="pooling") as llm:
        (output,) = llm.score("the fox", "the dog")
    assert output.prompt_token_ids == [START, *tokens_of("s:six"), *PAIR]
    no, yes = logits(model, output.prompt_token_ids).tolist()
    assert output.outputs.score == pytest.approx(yes - no, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (CLASSIFIER, "needs a method"),
        (CLASSIFIER | {"method": "mean"}, "supports from_2_way_softmax"),
        (OVERRIDES | {"classifier_from_token": [YES]}, "should be two tokens"),
        (OVERRIDES | {"classifier_from_token": [1, 2]}, "should be a list of tokens"),
        (OVERRIDES | {"classifier_from_token": [NO, "absent"]}, "'absent', which is not in its vocabulary"),
        (OVERRIDES | {"architectures": ["Gemma2ForSequenceClassification"]}, "logits have no cap"),
    ],
)
def test_tokens_that_cannot_give_a_score_are_refused(saved, overrides, message):
    with pytest.raises(InputError, match=message), serving(saved[0], hf_overrides=overrides):
        pass


def test_a_token_id_outside_the_vocabulary_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "model")
    write(folder, "1_LogitScore/config.json", {"true_token_id": 384})
    with pytest.raises(InputError, match="384, which is not in"), serving(folder, runner="pooling"):
        pass
