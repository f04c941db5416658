"""Where a conversation's images land in its prompt."""

import shutil
from importlib.resources import files

import numpy as np
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as library_images
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.planning import config
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, SPECIAL_TOKENS
from tests.support.tiny_vision import PARTS_TEMPLATE, file_of, image_part, picture
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.models.common import mistral_format
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config
from tonnage.models.common.image_processor import ImageProcessorConfig
from tonnage.models.families import mistral3
from tonnage.text.chat.messages import IMAGE_MARK, ChatInput, ImageMarking, image_sources
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.loading import load_text
from tonnage.vision.pictures import checked
from tonnage.vision.placing import Placer

PARTS = [{"type": "text", "text": "a <image>"}, image_part("one"), {"type": "text", "text": "b"}, {"image_url": "two"}]


def rendered(template, parts, **options):
    text = ChatTemplate({"default": template}, SPECIAL_TOKENS).render(
        ChatInput([{"role": "user", "content": parts}], **options)
    )
    return text.replace(IMAGE_MARK, "#")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PARTS_TEMPLATE.replace("PLACEHOLDER", "<image>"), "user: a <image>#b#</s>"),
        (PARTS_TEMPLATE.replace("'PLACEHOLDER'", "''"), "user: #\n#\na <image>b</s>"),
        (CHAT_TEMPLATE, "user\n#\n#\na <image>\nb</s>"),
    ],
)
def test_images_are_marked_where_the_template_puts_them_or_else_first(template, expected):
    assert expected in rendered(template, PARTS, images=ImageMarking("<image>", IMAGE_MARK))
    assert list(image_sources([{"content": PARTS}])) == ["one", "two"]


def test_a_tools_image_that_the_template_would_drop_goes_first_in_its_frame():
    template = PARTS_TEMPLATE.replace("'PLACEHOLDER'", "('<image>' if message.role == 'user' else '')")
    messages = [{"role": "user", "content": PARTS[1:3]}, {"role": "tool", "content": PARTS[2:]}]
    chat = ChatInput(messages, images=ImageMarking("<image>", IMAGE_MARK, ("(", ")")))
    text = ChatTemplate({"default": template}, SPECIAL_TOKENS).render(chat).replace(IMAGE_MARK, "#")
    assert "user: #b</s>tool: (#)\nb</s>" in text


def test_without_a_tower_only_a_part_that_holds_no_image_is_rendered():
    template = PARTS_TEMPLATE.replace("PLACEHOLDER", "<image>")
    assert "user: <image></s>" in rendered(template, [{"type": "image"}])
    with pytest.raises(InputError, match="'image_url'"):
        rendered(template, PARTS)


def test_mistrals_format_has_the_tokens_of_its_library(tmp_path, monkeypatch):
    path = shutil.copy(
        files("mistral_common") / "data/mistral_instruct_tokenizer_241114.model.v7m1", tmp_path / "tokenizer.model.v7m1"
    )
    tokenizer, chat = load_text(ModelFiles.open(str(tmp_path)))
    values = {"text_config": config(), "vision_config": {"patch_size": 16, "image_size": 1024}, "spatial_merge_size": 0}
    builder = SpecBuilder(Config(values, ""), "", "bf16", mistral_format.LAYOUT)
    tower = mistral3.describe_tower(
        builder, mistral3.describe(builder), ImageProcessorConfig(Config({}, ""), {}, 10**6)
    )
    placer, library = Placer(tower, tokenizer), MistralTokenizer.from_file(path)
    monkeypatch.setattr(library_images, "transform_image", lambda *_: np.empty(0))  # it needs OpenCV

    data = [file_of(picture(2000, 33)), file_of(picture(40, 70))]  # the first has a line less if it is rounded down
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Is [IMG] this?"}, image_part(data[0])]},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": [image_part(data[1]), {"type": "text", "text": "And this?"}]},
    ]
    pieces = placer.in_tokens(
        chat.render(ChatInput(messages, images=ImageMarking("[IMG]", IMAGE_MARK))), [checked(d, 10**6) for d in data]
    )
    tokens, placed = placer.joined(pieces, 1000)
    assert tokens.tolist() == library.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    assert [tokens[each.start : each.stop].count(tower.token) for each in placed] == [64 * 2, 3 * 5]
