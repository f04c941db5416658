"""Mistral's real tokenizers, which come with mistral-common, against that library."""

import json
import shutil
import sys
from importlib.resources import files

import pytest
import tokenizers
from mistral_common.protocol.instruct.messages import AssistantMessage, SystemMessage, UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest

from tests.support.tiny_tokenizer import save_tokenizer
from tonnage import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.chat.messages import ChatInput
from tonnage.text.hf_style import HfStyleTokenizer
from tonnage.text.loading import load_text
from tonnage.text.mistral import MistralTokenizer
from tonnage.text.tokenizer.detokenizer import Detokenizer

DATA = files("mistral_common") / "data"
FILES = {
    "tekken.json": "tekken_240911.json",
    "tokenizer.model.v7": "mistral_instruct_tokenizer_241114.model.v7",
    "tokenizer.model.v3": "mistral_instruct_tokenizer_240323.model.v3",
}
TEXT = "Hello,  world\n日本語 🙂𒀀 [INST] 12"
HELLO = {"role": "user", "content": TEXT}


@pytest.fixture(scope="module", params=FILES)
def loaded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(DATA / FILES[request.param], folder / request.param)
    return load_text(ModelFiles.open(str(folder)))


@pytest.mark.slow
def test_text_is_encoded_as_the_library_does_and_streams_back_whole(loaded):
    tokenizer, _ = loaded
    tokens = tokenizer.encode(TEXT).tolist()
    assert tokens == tokenizer.library.instruct_tokenizer.tokenizer.encode(TEXT, bos=True, eos=False)
    assert tokenizer.special_ids.intersection(tokens) == {tokenizer.special_id("bos_token")}
    detokenizer = Detokenizer(tokenizer)
    pieces = [detokenizer.push(token) for token in [*tokens, tokenizer.vocab_size, tokenizer.special_id("eos_token")]]
    assert "".join(pieces) == tokenizer.library.decode(tokens) == TEXT
    assert tokenizer.decode([tokenizer.token_id("[INST]"), 2]) == "[INST]</s>"


@pytest.mark.parametrize("continues", [False, True])
def test_a_conversation_has_the_librarys_tokens(loaded, continues):
    tokenizer, chat = loaded
    typed = [SystemMessage(content="Be brief."), UserMessage(content=TEXT)]
    messages = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, HELLO]
    if continues:
        typed.append(AssistantMessage(content="Well", prefix=True))
        messages.append({"role": "assistant", "content": "Well"})
    expected = tokenizer.library.encode_chat_completion(ChatCompletionRequest(messages=typed)).tokens
    wrapped = HfStyleTokenizer(tokenizer, chat, "mistral", 1024)
    assert wrapped.apply_chat_template(messages, continue_final_message=continues) == expected
    assert "[INST]" in wrapped.apply_chat_template(messages, continue_final_message=continues, tokenize=False)


def test_tool_calls_with_openais_ids_are_written(loaded):
    tokenizer, chat = loaded
    call = {"id": "call_abc123DEF456", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    answer = {"role": "tool", "tool_call_id": call["id"], "content": "2"}
    tool = {"type": "function", "function": {"name": "f"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        HELLO,
        {"role": "assistant", "tool_calls": [call], "reasoning": "Hm."},
        answer,
    ]
    text = tokenizer.decode(chat.render(ChatInput(messages, [tool])))
    assert "Be brief." in text
    assert "[AVAILABLE_TOOLS]" in text and '{"x": 1}' in text and text.count("123DEF456") == 2


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([{"role": "wizard", "content": "a"}], {}, "messages"),
        ([HELLO, {"role": "assistant", "content": "a"}], {}, "messages"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}], {}, "messages"),
        ([HELLO], {"template": "{{ a }}"}, "chat_template"),
        ([HELLO], {"variables": {"enable_thinking": False}}, "enable_thinking"),
    ],
)
def test_what_the_format_cannot_say_is_refused(loaded, messages, options, param):
    with pytest.raises(InputError) as caught:
        loaded[1].render(ChatInput(messages, **options))
    assert caught.value.param == param


def test_tokenizer_json_wins_unless_the_mode_says_otherwise(tmp_path):
    save_tokenizer(tmp_path)
    model = ModelFiles.open(str(tmp_path))
    with pytest.raises(InputError, match="leave out --tokenizer-mode mistral"):
        load_text(model, "mistral")
    shutil.copy(DATA / FILES["tokenizer.model.v3"], tmp_path / "tokenizer.model.v3")
    assert [isinstance(load_text(model, mode)[0], MistralTokenizer) for mode in ("auto", "mistral")] == [False, True]
    with pytest.raises(InputError, match="--chat-template cannot be used"):
        load_text(model, "mistral", "{{ a }}")


def test_beside_tekken_json_a_tokenizer_json_splits_words_as_mistral_does(tmp_path):
    save_tokenizer(tmp_path)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>", "[INST]"], show_progress=False)
    backend.train_from_iterator(["the 12 camelCase"], trainer)
    backend.save(str(tmp_path / "tokenizer.json"))
    model = ModelFiles.open(str(tmp_path))

    def words():
        tokenizer, chat = load_text(model, chat_template="{{ messages[0].content }}")
        prompt = chat.render(ChatInput([{"role": "user", "content": "[INST] 12 camelCase"}]))
        return [tokenizer.token_name(token) for token in tokenizer.encode(prompt)]

    assert words() == ["[INST]", "Ġ12", "ĠcamelCase"]
    config = json.loads((DATA / FILES["tekken.json"]).read_bytes())["config"]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config}))
    model = ModelFiles.open(str(tmp_path))
    assert words()[:4] == ["[INST]", "Ġ", "1", "2"] and "ĠcamelCase" not in words()


def test_a_broken_file_or_a_missing_library_is_explained(tmp_path, monkeypatch):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(InputError, match="not one of Mistral's tokenizers"):
        load_text(ModelFiles.open(str(tmp_path)))
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    with pytest.raises(InputError, match=r"pip install mistral-common"):
        load_text(ModelFiles.open(str(tmp_path)))
