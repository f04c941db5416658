"""Mistral's real tokenizers, which come with mistral-common, against that library."""

import shutil
import sys
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.messages import AssistantMessage, SystemMessage, UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest

from tests.support.tiny_tokenizer import save_tokenizer
from tonnage import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.text.detokenizer import Detokenizer
from tonnage.text.hf_style import HfStyleTokenizer
from tonnage.text.loading import load_text
from tonnage.text.mistral import MistralTokenizer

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
    tool = {"type": "function", "function": {"name": "f", "parameters": {}}}
    text = tokenizer.decode(chat.render([HELLO, {"role": "assistant", "tool_calls": [call]}, answer], tools=[tool]))
    assert "[AVAILABLE_TOOLS]" in text and '{"x": 1}' in text and text.count("123DEF456") == 2


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([{"role": "wizard", "content": "a"}], {}, "messages"),
        ([HELLO, {"role": "assistant", "content": "a"}], {}, "messages"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}], {}, "messages"),
        ([HELLO], {"chat_template": "{{ a }}"}, "chat_template"),
        ([HELLO], {"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
    ],
)
def test_what_the_format_cannot_say_is_refused(loaded, messages, options, param):
    with pytest.raises(InputError) as caught:
        loaded[1].render(messages, **options)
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


def test_a_broken_file_or_a_missing_library_is_explained(tmp_path, monkeypatch):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(InputError, match="not one of Mistral's tokenizers"):
        load_text(ModelFiles.open(str(tmp_path)))
    monkeypatch.setitem(sys.modules, "mistral_common.tokens.tokenizers.mistral", None)
    with pytest.raises(InputError, match=r"pip install mistral-common"):
        load_text(ModelFiles.open(str(tmp_path)))
