"""SmolVLM-256M against transformers in fp32. It sees one tile, as each takes seconds."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.tiny_vision import image_part
from tonnage import LLM, SamplingParams

pytestmark = pytest.mark.slow

MODEL, ONE_TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}


def test_the_greedy_answer_about_a_picture_is_the_librarys():
    image, question = Image.new("RGB", (640, 480), "white"), {"type": "text", "text": "Describe the shape briefly."}
    ImageDraw.Draw(image).ellipse((170, 90, 470, 390), "red")
    llm = LLM(MODEL, mm_processor_kwargs=ONE_TILE, max_model_len=256)
    asked = [{"role": "user", "content": [image_part(image), question]}]
    (output,) = llm.chat(asked, SamplingParams(temperature=0, max_tokens=8))
    llm.shutdown()

    processor = transformers.AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, question]}], add_generation_prompt=True
    )
    inputs, answer = processor(text=prompt, images=[image], return_tensors="pt"), list(output.outputs[0].token_ids)
    assert inputs["input_ids"][0].tolist() == list(output.prompt_token_ids)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*output.prompt_token_ids, *answer]]), pixel_values=inputs["pixel_values"]).logits
    assert logits[0, -len(answer) - 1 : -1].argmax(-1).tolist() == answer and "circle" in output.outputs[0].text.lower()
