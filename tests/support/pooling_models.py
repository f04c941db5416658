"""Tiny embedding models and classifiers with random weights, and their sentence-transformers files."""

import contextlib
import json
import random

import numpy as np
import torch
import transformers

from tests.support.tiny_tokenizer import save_tokenizer
from tonnage import LLM
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.registry import load_spec

HIDDEN, POSITIONS, TOLERANCE = 64, 80, 1e-3
SENTENCE = "config_sentence_transformers.json"
LETTERS = "abcdefghijklmnopqrstuvwxyz"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "the", *LETTERS, *(f"##{each}" for each in LETTERS)]
SIZES = {"vocab_size": 384, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 1}
SETTINGS = {
    "bert": {"intermediate_size": 96, "layer_norm_eps": 0.01},
    "roberta": {"intermediate_size": 96, "type_vocab_size": 1},
    "xlm-roberta": {"intermediate_size": 96, "type_vocab_size": 1, "hidden_act": "gelu_new"},
    "distilbert": {"hidden_dim": 96},
    "mpnet": {"intermediate_size": 96, "layer_norm_eps": 0.01},
    "modernbert": {"intermediate_size": 96, "norm_eps": 0.01, "local_attention": 24, "global_attn_every_n_layers": 2}
    | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1),
    "gemma3_text": DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 24, "sliding_window_pattern": 2}
    | {"query_pre_attn_scalar": 300},
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), DECODER),
}


def build(folder, model_type, form="", **settings):
    settings = SIZES | SETTINGS[model_type] | {"max_position_embeddings": POSITIONS} | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModel{form}").from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():  # no norm or bias is neutral
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(1.5 * noise / tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else 0.2 * noise + ("bias" not in name))
    model.save_pretrained(folder)
    if model_type in ("bert", "distilbert"):
        (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    else:
        save_tokenizer(folder)
    return model


def write(folder, filename, value):
    (folder / filename).parent.mkdir(exist_ok=True)
    (folder / filename).write_text(json.dumps(value))


def add_modules(folder, pooling, *others):
    kinds = ("Transformer", "Pooling", *others)
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write(folder, "modules.json", modules)
    write(folder, "1_Pooling/config.json", pooling)


@contextlib.contextmanager
def serving(folder, **flags):
    llm = LLM(str(folder), kv_cache_memory_bytes="2MiB", kv_disk_bytes=0, **flags)
    try:
        yield llm
    finally:
        llm.shutdown()


def prompts_for(llm):
    """The last fills the context. None has the padding token, which transformers treats apart."""
    draw = random.Random(0)
    return [draw.choices(range(2, 384), k=length) for length in (1, 33, 7, llm.model_config.max_model_len)]


def states(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def assert_pools(llm, expected, params=None):
    prompts = prompts_for(llm)
    for prompt, output in zip(prompts, llm.encode(prompts, params), strict=True):
        np.testing.assert_allclose(output.outputs.data, expected(prompt), atol=TOLERANCE)


def spec_in(folder, **options):
    return load_spec(ModelFiles.open(str(folder)), Options(**options))
