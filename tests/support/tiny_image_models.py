"""Tiny checkpoints of the families whose images change the decoder too, with transformers as their reference."""

import copy
import functools
import json

import torch
import transformers

from tests.support.tiny_models import randomize
from tests.support.tiny_tokenizer import save_tokenizer, with_special
from tests.support.tiny_vision import PARTS_TEMPLATE, TinyVision

NAMES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "gemma4_small", "gemma4_unified")
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

_TEXT = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 32}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3], "mrope_interleaved": True}
_QWEN_TEXT = {
    "qwen3_vl": {"rope_parameters": _MROPE},
    "qwen3_vl_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5": {"layer_types": ["linear_attention", "full_attention", "full_attention"], "linear_key_head_dim": 16}
    | {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}},
}
_GEMMA_TEXT = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_GEMMA4_TEXT = _GEMMA_TEXT | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 256}
_GEMMA4 = {
    "gemma4": ({"use_bidirectional_attention": "vision"}, _GEMMA4_VIT | {"standardize": True}),
    "gemma4_small": (
        {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 384, "num_kv_shared_layers": 2},
        _GEMMA4_VIT | {"use_clipped_linears": True},
    ),
    "gemma4_unified": ({}, {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 280}),
}


@functools.cache
def tokenizer():
    """Like Gemma's, it has a token for each run of newlines."""
    markers = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|image>", "<|image|>", "<image|>")
    made = with_special(*markers, "<start_of_image>", "<image_soft_token>", "<end_of_image>")
    made.backend.add_tokens(["\n" * count for count in range(2, 5)])
    return made


def build(name, folder):
    """Its `reference` takes the tokens that were generated after the prompt, too."""
    save_tokenizer(folder)
    tokenizer().backend.save(str(folder / "tokenizer.json"))
    model = (_qwen if name.startswith("qwen") else _gemma3 if name == "gemma3" else _gemma4)(name, folder)
    template = PARTS_TEMPLATE.replace("PLACEHOLDER", model.placeholders[0])
    (folder / "chat_template.jinja").write_text(template)
    return model


def _saved(folder, model_type, processor, **settings):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomize(model.eval().requires_grad_(False))
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):  # low enough to bind
            tensor.fill_(0.8 if name.endswith("max") else -0.6)
        elif model_type.startswith("gemma4") and name.endswith(
            ("norm.weight", "ln1.weight", "ln2.weight", "layer_scalar")
        ):
            tensor.abs_().add_(0.5)
    model.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    return model


def _tokens(prompt, placeholder, replacements, generated):
    first, *others = prompt.split(placeholder)
    text = first + "".join(new + other for new, other in zip(replacements, others, strict=True))
    return torch.tensor([[*tokenizer().encode(text), *generated]])


def _qwen(name, folder):
    token = tokenizer().token_id("<|image_pad|>")
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 25}
    vision |= {} if name == "qwen3_5" else {"deepstack_visual_indexes": [0, 1, 2] if "moe" in name else [0, 2]}
    stated = {"size": {"shortest_edge": 600, "longest_edge": 4700}, "patch_size": 4}
    text = _TEXT | _QWEN_TEXT[name]
    model = _saved(folder, name, stated, text_config=text, vision_config=vision, image_token_id=token)

    def reference(prompt, images, generated=(), **settings):
        """The library's processor needs torchvision for video, but not its part for images."""
        inputs = transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(stated) | settings)(images, return_tensors="pt")
        pads = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
        ids = _tokens(prompt, "<|image_pad|>", pads, generated)
        logits = model(ids, mm_token_type_ids=(ids == token).int(), use_cache=False, **inputs).logits
        return ids[0].tolist(), logits[0].log_softmax(-1)

    return TinyVision(folder, (QWEN_IMAGE,) * 2, reference)


def _gemma3(name, folder):
    token, stated = tokenizer().token_id("<image_soft_token>"), {"size": {"height": 56, "width": 56}}
    vision = _VIT | {"image_size": 56, "patch_size": 4, "vision_use_head": False}
    shape = {"text_config": _TEXT | _GEMMA_TEXT, "vision_config": vision, "mm_tokens_per_image": 49}
    model = _saved(folder, name, stated, image_token_index=token, **shape)
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}

    def reference(prompt, images, generated=(), **settings):
        own = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=named
        )
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(**stated), own, image_seq_length=49
        )
        inputs = processor([images], [prompt], return_tensors="pt", **settings)
        ids = torch.tensor([[*inputs["input_ids"][0], *generated]])
        logits = model(ids, inputs["pixel_values"], token_type_ids=(ids == token).int(), use_cache=False).logits
        return ids[0].tolist(), logits[0].log_softmax(-1)

    return TinyVision(folder, ("<start_of_image>",) * 2, reference)


def _gemma4(name, folder):
    token, stated = tokenizer().token_id("<|image|>"), {"max_soft_tokens": 70, "patch_size": 4, "do_normalize": False}
    (text, vision), unified = _GEMMA4[name], name == "gemma4_unified"
    shape = {"text_config": _TEXT | _GEMMA4_TEXT | text, "vision_config": vision}
    model = _saved(folder, name if unified else "gemma4", stated, image_token_id=token, **shape)

    def reference(prompt, images, generated=(), **settings):
        """The unified model's processor needs torchvision. It gives the other's patches, if those are not pooled."""
        settings |= {"patch_size": 12, "pooling_kernel_size": 1} if unified else {}
        inputs = transformers.Gemma4ImageProcessorPil(**stated | settings)(images, return_tensors="pt")
        rows = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]
        ids = _tokens(prompt, "<|image|>", rows, generated)
        # The masks that `generate` uses. The unified model's `forward` would make full layers bidirectional too.
        embedded, types = torch.empty(1, ids.shape[1], 64), (ids == token).int()
        masks = model.create_masks_for_generate(model.config, embedded, None, None, None, mm_token_type_ids=types)
        return ids[0].tolist(), model(ids, attention_mask=masks, use_cache=False, **inputs).logits[0].log_softmax(-1)

    return TinyVision(folder, ("<|image|>",) * 2, reference)
