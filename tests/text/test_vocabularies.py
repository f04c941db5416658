"""Models with no tokenizer.json, each against the library that its files were made for."""

import base64
import io
import json
import random
import shutil
from importlib.resources import files

import pytest
import sentencepiece
import tiktoken
import transformers

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.chat.messages import ChatInput
from tonnage.text.loading import load_text

MISTRAL_DATA = files("mistral_common") / "data"
PARTS = [
    *["The", " quick", " international", "ization", "it's", "WE'LL", "12345", " 3.14", "def f(x):", "...", "?!"],
    *[" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "日本語", "。", "你好", " привет", "🙂", "𒀀", "é", "e\u0301", "ﬁ"],
]
TEXTS = ["A" + "".join(random.Random(seed).choices(PARTS, k=30)) for seed in range(100)]
GLM_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
KIMI_WORDS = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_text(ModelFiles.open(str(folder)))


def added(names, start):
    return {str(id_): {"content": name, "special": True} for id_, name in enumerate(names, start)}


def assert_alike(tokenizer, encode, decode, texts=TEXTS):
    for text in texts:
        tokens = tokenizer.encode(text).tolist()
        assert tokens == encode(text)
        assert tokenizer.decode(tokens, skip_special_tokens=True) == decode(tokens)


def save_ranks(path, *more):
    """20,000 real tiktoken ranks, and then these tokens."""
    vocab = json.loads((MISTRAL_DATA / "tekken_240718.json").read_bytes())["vocab"][:20000]
    tokens = dict.fromkeys([*(base64.b64decode(entry["token_bytes"]) for entry in vocab), *map(str.encode, more)])
    path.write_bytes(b"".join(b"%b %d\r\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return {token: rank for rank, token in enumerate(tokens)}


def test_kimi_equals_tiktoken_and_has_every_reserved_token(tmp_path):
    # Each is one token only if the pattern leaves it in one piece.
    ranks = save_ranks(tmp_path / "tiktoken.model", "123", "it's", "WE'LL", "你好The", "The你好", " 你好", "TheThe")
    start = len(ranks)
    config = {"added_tokens_decoder": added(["[BOS]", "[EOS]"], start), "bos_token": "[BOS]", "eos_token": "[EOS]"}
    tokenizer, _ = load(tmp_path, tokenizer_class="TikTokenTokenizer", **config)
    library = tiktoken.Encoding("kimi", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens={})
    assert_alike(tokenizer, library.encode, library.decode, [*TEXTS, "你好The\n", "The你好\n", "TheThe 你好"])
    assert tokenizer.encode(f"[EOS]<|reserved_token_{start + 255}|>").tolist() == [start + 1, start + 255]
    assert tokenizer.vocab_size == start + 256


def test_glm_4_equals_tiktoken_and_takes_its_special_tokens_from_the_config(tmp_path):
    ranks = save_ranks(tmp_path / "tokenizer.model", "12", "123", "34")
    template = "[gMASK]<sop>{% for m in messages %}<|user|>\n{{ m.content }}{% endfor %}"
    tokenizer, chat = load(
        tmp_path,
        tokenizer_class="ChatGLM4Tokenizer",
        added_tokens_decoder=added(["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>"], 20010),
        eos_token="<|endoftext|>",
        chat_template=[{"name": "default", "template": template}],
    )
    library = tiktoken.Encoding("glm", pat_str=GLM_WORDS, mergeable_ranks=ranks, special_tokens={})
    assert_alike(tokenizer, lambda text: [20011, 20012, *library.encode(text)], lambda ids: library.decode(ids[2:]))
    prompt = tokenizer.encode(chat.render(ChatInput([{"role": "user", "content": "Hi"}])), add_special_tokens=False)
    assert prompt.tolist() == [20011, 20012, 20013, *library.encode("\nHi")]
    assert tokenizer.special_id("eos_token") == 20010


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_a_vocabulary_with_merges_equals_transformers(tmp_path, kind):
    source = ModelFiles.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(source.path(name), tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 49152}')
    tokenizer, _ = load(tmp_path, tokenizer_class=kind, eos_token="<|im_end|>", additional_special_tokens=["<tool>"])
    library = getattr(transformers, kind).from_pretrained(tmp_path)
    texts = [*TEXTS, "a<tool> b<|im_end|>\n"]
    assert_alike(tokenizer, library.encode, lambda ids: library.decode(ids, skip_special_tokens=True), texts)


@pytest.mark.parametrize("legacy", [True, False])
def test_a_llama_model_equals_sentencepiece(tmp_path, legacy):
    path = shutil.copy(MISTRAL_DATA / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    tokenizer, _ = load(tmp_path, tokenizer_class="LlamaTokenizer", legacy=legacy)
    library = sentencepiece.SentencePieceProcessor(model_file=str(path))
    assert_alike(tokenizer, lambda text: [1, *library.encode(text)], library.decode)
    assert tokenizer.special_id("eos_token") == 2
    names = [tokenizer.token_name(token) for token in tokenizer.encode("a</s>b")]
    assert names == ["<s>", "▁a", "</s>", "▁b" if legacy else "b"]


@pytest.mark.parametrize(
    "training",
    [
        {},  # which folds Unicode and runs of spaces
        {
            "normalization_rule_name": "identity",
            "add_dummy_prefix": False,
            "remove_extra_whitespaces": False,
            "user_defined_symbols": ["▁▁", "▁▁▁", "\n", "\n\n"],
        },
    ],
    ids=["defaults", "like Gemma"],
)
def test_a_models_own_settings_are_followed(tmp_path, training):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "minloglevel": 2, **training}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **settings)
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert_alike(load(tmp_path, add_bos_token=False)[0], library.encode, library.decode)


def test_a_fine_tune_may_rename_an_unused_piece(tmp_path):
    shutil.copy(MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3", tmp_path / "tokenizer.model")
    tokenizer, _ = load(tmp_path, added_tokens_decoder=added(["<|im_end|>"], 20), eos_token="<|im_end|>")
    assert tokenizer.encode("[INST]<|im_end|>").tolist() == [1, 3, 20] and tokenizer.token_name(20) == "<|im_end|>"


@pytest.mark.parametrize(
    ("kind", "contents", "message"),
    [
        ("ChatGLM4Tokenizer", {"tokenizer.model": "YQ== 0\nYg==\n"}, "line 2: not a token in base64"),
        ("ChatGLM4Tokenizer", {"tokenizer.model": "YQ== 0\n"}, r"has the token '\[gMASK\]'"),
        ("ChatGLMTokenizer", {"tokenizer.model": ""}, "'ChatGLMTokenizer'; Tonnage runs no code"),
        ("LlamaTokenizer", {"tokenizer.model": "YQ== 0\n"}, "not a whole SentencePiece"),
        ("LlamaTokenizer", {"tokenizer.model": "version https://git-lfs"}, "git lfs pull"),
        ("OwnTokenizer", {"vocab.json": "{}", "merges.txt": ""}, "knows Qwen2Tokenizer, GPT2Tokenizer"),
        ("GPT2Tokenizer", {"vocab.json": '{"a": 0}', "merges.txt": "a a\nb"}, r"merges\.txt, line 2"),
        ("GPT2Tokenizer", {"vocab.json": '{"a": 0}', "merges.txt": "a b"}, "not a whole vocabulary"),
        ("GPT2Tokenizer", {"vocab.json": '{"a": "b"}', "merges.txt": ""}, "not a whole vocabulary"),
    ],
)
def test_unusable_files_are_explained(tmp_path, kind, contents, message):
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path, tokenizer_class=kind)
