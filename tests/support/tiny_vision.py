"""A tiny checkpoint of each family that reads images, and a slow, whole-image way to the logprobs that it must give."""

import base64
import copy
import io
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import TinyModel, randomize, renamed, to_mistral_format
from tests.support.tiny_tokenizer import save_tokenizer, with_special

NAMES = ("idefics3", "smolvlm", "phi3", "mistral3", "mistral3_consolidated")
TOKENIZER = with_special(
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|image|>"),
)
PARTS_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}assistant:"
)
_TEXT = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1024, "pad_token_id": None}
_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"image_size": 32, "patch_size": 4}


@dataclass
class TinyVision:
    folder: Path
    placeholders: tuple[str, str]  # of a prompt's first two images
    reference: Callable  # from a prompt and its images to its tokens, and the logprobs after each

    def prompt(self, text):
        return text.format(*self.placeholders)


def picture(width, height, seed=0):
    """Blotches: no two tiles are alike, and every way of scaling gives other pixels."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 3 + 1, width // 3 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def file_of(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def image_part(image):
    """Of a URL, a file's bytes or a PIL image."""
    if not isinstance(image, str):
        data = image if isinstance(image, bytes) else file_of(image)
        image = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}


def build(name, folder):
    save_tokenizer(folder)
    TOKENIZER.backend.save(str(folder / "tokenizer.json"))
    if name == "phi3":
        return _phi3(folder)
    model = _mistral3(folder) if name.startswith("mistral3") else _smolvlm(name, folder)
    template = PARTS_TEMPLATE.replace("PLACEHOLDER", model.placeholders[0])
    _write(folder / "chat_template.json", {"chat_template": template})
    if name == "mistral3_consolidated":
        to_mistral_format(TinyModel(folder, None))
    return model


def _write(path, values):
    path.write_text(json.dumps(values))


def _saved(folder, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=False, **copy.deepcopy(settings))
    auto = transformers.AutoModelForCausalLM if model_type == "phi3" else transformers.AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    randomize(model)
    model.save_pretrained(folder)
    return model


def _smolvlm(model_type, folder):
    token = TOKENIZER.token_id("<image>")
    text = _TEXT | {"model_type": "llama"}
    model = _saved(folder, model_type, text_config=text, vision_config=_VIT, image_token_id=token)
    sizes = {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 32}}
    _write(folder / "preprocessor_config.json", sizes)

    def reference(prompt, images, **settings):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        cutter = transformers.Idefics3ImageProcessorPil(**sizes | settings)
        inputs = transformers.Idefics3Processor(cutter, tokenizer, 16)([images], [prompt], return_tensors="pt")
        return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].log_softmax(-1)

    return TinyVision(folder, ("<image>",) * 2, reference)


def _mistral3(folder):
    token = TOKENIZER.token_id("[IMG]")
    text = _TEXT | {"model_type": "mistral", "sliding_window": None, "head_dim": 32}
    vision = _VIT | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"}
    model = _saved(folder, "mistral3", text_config=text, vision_config=vision, image_token_index=token)

    def reference(prompt, images):
        """The library's processor needs torchvision, but for the part that scales."""
        scaler = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8)
        inputs, (first, *others) = scaler(images, return_tensors="pt"), prompt.split("[IMG]")
        for (height, width), other in zip(inputs["image_sizes"].tolist(), others, strict=True):
            first += "[IMG_BREAK]".join(["[IMG]" * (width // 8)] * (height // 8)) + "[IMG_END]" + other
        tokens = TOKENIZER.encode(first).tolist()
        return tokens, model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)

    return TinyVision(folder, ("[IMG]",) * 2, reference)


def _phi3(folder):
    token, model = TOKENIZER.token_id("<|image|>"), _saved(folder, "phi3", eos_token_id=1, **_TEXT)
    vit = _VIT | {"num_hidden_layers": 3}
    tower = torch.nn.Module()
    tower.img_processor = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**vit))
    tower.img_projection = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
    tower.sub_GN, tower.glb_GN = (torch.nn.Parameter(torch.empty(*ones, 128)) for ones in ((1, 1, 1), (1, 1)))
    tower.config = model.config
    randomize(tower.eval().requires_grad_(False))
    names = {r"^img_processor\.": "img_processor.vision_model.", "^": "model.vision_embed_tokens."}
    save_file(load_file(folder / "model.safetensors") | renamed(tower.state_dict(), names), folder / "both")
    (folder / "both").rename(folder / "model.safetensors")
    own = {"architectures": ["Phi3VForCausalLM"], "model_type": "phi3_v", "vision_config": vit, "image_token_id": token}
    _write(folder / "config.json", json.loads((folder / "config.json").read_text()) | own)
    _write(folder / "preprocessor_config.json", {"num_crops": 6})

    def reference(prompt, images, num_crops=6):
        first, *others = re.split(r"<\|image_\d\|>", prompt)
        tokens, rows = TOKENIZER.encode(first).tolist(), [_phi3_rows(tower, image, num_crops) for image in images]
        for some, other in zip(rows, others, strict=True):
            tokens += [token] * len(some) + TOKENIZER.encode(other, add_special_tokens=False).tolist()
        embedded = model.model.embed_tokens(ids := torch.tensor(tokens))
        embedded[ids == token] = torch.cat(rows)
        return tokens, model(inputs_embeds=embedded[None]).logits[0].log_softmax(-1)

    return TinyVision(folder, ("<|image_1|>", "<|image_2|>"), reference)


def _phi3_rows(tower, image, most_crops, side=32, patches=8):
    """The HD transform: lay the image on its long side, scale it to whole crops, pad it with white, and stand it up."""
    is_tall = image.height > image.width
    wide = image.transpose(Image.Transpose.TRANSPOSE) if is_tall else image
    ratio, across = wide.width / wide.height, most_crops
    while across * math.ceil(across / ratio) > most_crops:
        across -= 1
    wide = wide.resize((across * side, int(across * side / ratio)), Image.Resampling.BILINEAR)
    gap = -wide.height % side
    wide = ImageOps.expand(wide, (0, gap // 2, 0, gap - gap // 2), "white")
    pixels = torch.tensor(np.array(wide.transpose(Image.Transpose.TRANSPOSE) if is_tall else wide)) / 255
    mean, std = transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD
    pixels = ((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)[None]

    def lines(view):
        """One map of features for the whole view, read two lines and two columns at a time."""
        bands = [[features(crop) for crop in band.split(side, 3)] for band in view.split(side, 2)]
        whole = torch.cat([torch.cat(band, 1) for band in bands])
        for y in range(0, whole.shape[0], 2):
            yield from (whole[y : y + 2, x : x + 2].flatten() for x in range(0, whole.shape[1], 2))
            yield tower.sub_GN.flatten()

    def features(crop):
        return tower.img_processor(crop, output_hidden_states=True).hidden_states[-2][0, 1:].view(patches, patches, -1)

    small = torch.nn.functional.interpolate(pixels, (side, side), mode="bicubic")
    return tower.img_projection(torch.stack([*lines(pixels), tower.glb_GN.flatten(), *lines(small)]))
