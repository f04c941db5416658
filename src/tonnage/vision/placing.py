"""Placeholder expansion: each image placeholder in a prompt becomes the tokens of an image of that size."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tonnage.core.errors import InputError, PromptTooLongError
from tonnage.core.sequences import PlacedImage
from tonnage.spec.image_tower import ImageTower, Size
from tonnage.text.chat.messages import IMAGE_MARK
from tonnage.text.tokenizer.base import Tokenizer


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image that is known to decode."""

    data: bytes = field(repr=False)
    digest: bytes
    size: Size  # upright


class Placer:
    """Expands a prompt's image placeholders, and notes where each image's tokens lie."""

    def __init__(self, tower: ImageTower, tokenizer: Tokenizer) -> None:
        self._tower, self._tokenizer = tower, tokenizer

    def shown(self, text: str) -> str:
        """A rendered conversation, with the model's own placeholders."""
        first, *others = text.split(IMAGE_MARK)
        return first + "".join(self._tower.placeholder(index) + other for index, other in enumerate(others))

    def in_text(
        self, text: str, images: Sequence[ImageFile], encode: Callable[[str], Sequence[int]], add_special_tokens: bool
    ) -> Iterator[Sequence[int] | ImageFile]:
        """Runs of tokens, and the images between them."""
        before, after = self._tokenizer.framing if add_special_tokens else ([], [])
        texts = self._split(text, len(images))
        for index, image in enumerate(images):
            opening, closing = self._tower.surrounding_text(image.size)
            texts[index : index + 2] = texts[index] + opening, closing + texts[index + 1]
        first, *others = texts
        tokens = encode(first)
        if list(tokens[: len(before)]) != before:  # such prompts are often written out with their BOS
            yield before
        yield tokens
        for image, other in zip(images, others, strict=True):
            yield from (image, encode(other))
        yield after

    def in_tokens(self, tokens: "array[int]", images: Sequence[ImageFile]) -> Iterator[Sequence[int] | ImageFile]:
        """Each image stands there as one token, or as all its tokens, where a processor has expanded it already."""
        token, done = self._tower.token, 0
        found = tokens.count(token)
        for image in images:
            if token not in tokens[done:]:
                raise _mismatch(len(images), found, f"token {token}")
            run, first = self.tokens(image), tokens.index(token, done)
            start = first - run.index(token)
            is_expanded = start >= done and tokens[start : start + len(run)] == run
            if found == len(images) and not (is_expanded and run.count(token) == 1):  # a tiny image has one row
                run, start = array("i", [token]), first
            elif not is_expanded:
                raise _mismatch(len(images), found, f"token {token}")
            yield from (tokens[done:start], image)
            done = start + len(run)
        if token in tokens[done:]:
            raise _mismatch(len(images), found, f"token {token}")
        yield tokens[done:]

    def joined(
        self, pieces: Iterator[Sequence[int] | ImageFile], max_tokens: int
    ) -> tuple["array[int]", list[PlacedImage]]:
        tokens, placed = array("i"), []
        for piece in pieces:
            start = len(tokens)
            tokens.extend(self.tokens(piece) if isinstance(piece, ImageFile) else piece)
            if isinstance(piece, ImageFile):
                placed.append(self._placed(piece, tokens, start))
            if len(tokens) > max_tokens:  # gateways match on the first sentence
                raise PromptTooLongError(
                    f"This model's maximum context length is {max_tokens} tokens. However, your prompt has at least "
                    f"{len(tokens)} tokens with its images, and such a prompt is never truncated. Send less, or have "
                    "images take fewer tokens with --mm-processor-kwargs.",
                    len(tokens),
                    max_tokens,
                )
        return tokens, placed

    def tokens(self, image: ImageFile) -> "array[int]":
        tokens, tokenizer = array("i"), self._tokenizer
        for piece in self._tower.prompt_replacement(image.size):
            if isinstance(piece, int):
                tokens.extend([self._tower.token] * piece)
            elif (single := tokenizer.token_id(piece)) is not None:  # Mistral's tokenizers encode no control token
                tokens.append(single)
            else:
                tokens.extend(tokenizer.encode(piece, add_special_tokens=False))
        return tokens

    def _placed(self, image: ImageFile, tokens: "array[int]", start: int) -> PlacedImage:
        """The image's tokens are the last so far."""
        tower, ranges = self._tower, []
        if tower.bidirectional_layers:
            for is_row, run in itertools.groupby(range(start, len(tokens)), lambda at: tokens[at] == tower.token):
                if is_row:
                    positions = list(run)
                    ranges.append((positions[0], positions[-1] + 1))
        columns = tower.row_grid(image.size).width if tower.mrope_axes else 0
        return PlacedImage(image.data, image.digest, start, len(tokens), columns, tuple(ranges))

    def _split(self, text: str, count: int) -> list[str]:
        """In a rendered conversation only the marks count, and the model's placeholder is a user's text."""
        if IMAGE_MARK in text:
            if (found := text.count(IMAGE_MARK)) != count:
                raise InputError(f"the chat template wrote {found} of the conversation's {count} images", "messages")
            return text.split(IMAGE_MARK)
        placeholders = [self._tower.placeholder(index) for index in range(count)]
        found = sum(map(text.count, {*placeholders, self._tower.placeholder(count)}))
        pieces, done = [], 0
        for placeholder in placeholders:
            if found != count or (start := text.find(placeholder, done)) < 0:
                raise _mismatch(count, found, placeholders[0])
            pieces.append(text[done:start])
            done = start + len(placeholder)
        return [*pieces, text[done:]]


def _mismatch(images: int, found: int, placeholder: str) -> InputError:
    return InputError(
        f"the prompt needs one placeholder for each image, in their order, like {placeholder}; "
        f"it has {found} for {images}",
        "prompt",
    )
