"""Whisper's special tokens: languages, tasks and timestamps."""

import re
from array import array
from collections.abc import Sequence

from tonnage.core.errors import InputError
from tonnage.models.common.config import Config
from tonnage.models.whisper import WINDOW_POSITIONS
from tonnage.text.tokenizer.base import Tokenizer

_MULTILINGUAL_VOCAB_SIZE = 51865  # the English models have one token fewer
_INSIDE_MARK = re.compile(r"(?<=<)(?=\|)")
_OTHER_CODES = {"jv": "jw", "nb": "no", "iw": "he"}


class Vocabulary:
    """The ids of Whisper's special tokens, and the prompts that are made of them.

    Ids run: text, the end, the start, the languages, the tasks and other marks, and last the timestamps.
    """

    def __init__(self, tokenizer: Tokenizer, generation: Config, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.end, self.start = self._mark("endoftext"), self._mark("startoftranscript")
        self._translate, self._transcribe = self._mark("translate"), self._mark("transcribe")
        self._previous = self._mark("startofprev")
        self.first_timestamp = self._mark("notimestamps") + 1
        self.no_speech = self.first_timestamp - 2
        if self.first_timestamp + WINDOW_POSITIONS + 1 != vocab_size:
            raise InputError(f"the tokenizer does not belong to this model of {vocab_size:,} tokens: see --tokenizer")
        self.is_multilingual = generation.get_bool("is_multilingual", vocab_size >= _MULTILINGUAL_VOCAB_SIZE)
        ids = range(self.start + 1, self._translate if self.is_multilingual else self.start + 2)
        self.languages = {tokenizer.token_name(token)[2:-2]: token for token in ids}
        marks = range(self.end + 1, self.first_timestamp)
        self.never = [*_token_ids(generation, "suppress_tokens", vocab_size), *marks]
        # 50 is one second
        self.latest_first_timestamp = generation.get_int("max_initial_timestamp_index", 50, minimum=0)
        self._default_language = self._stated_language(generation) if self.is_multilingual else "en"

    def language(self, asked: str | None) -> str | None:
        """Whisper's code for a tag such as `pt-BR`. None is for a language that must be detected."""
        if asked is None:
            return self._default_language
        if asked.lower() == "auto":
            return None if self.is_multilingual else "en"
        code = re.split("[-_]", asked.lower())[0]
        if (code := _OTHER_CODES.get(code, code)) not in self.languages:
            known = ", ".join(sorted(self.languages))
            raise InputError(f"language is {asked!r:.40}; leave it out, or give one of {known}", "language")
        return code

    def context(self, prompt: str, most_tokens: int) -> "array[int]":
        """What every window of a clip starts with. Text that spells a mark, such as <|en|>, stays text."""
        if not prompt.strip():
            return array("i", [self.start])
        tokens = array("i", [self._previous])
        for piece in _INSIDE_MARK.split(" " + prompt.strip()):
            tokens += self.tokenizer.encode(piece, add_special_tokens=False)
        if len(tokens) - 1 > most_tokens:
            raise InputError(
                f"prompt has {len(tokens) - 1:,} tokens, and the model takes {most_tokens}: send only its end", "prompt"
            )
        return tokens + array("i", [self.start])

    def task(self, language: str, translate: bool) -> list[int]:
        """What follows the context."""
        task = self._translate if translate else self._transcribe
        return [self.languages[language], task] if self.is_multilingual else []

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token < self.end])

    def _stated_language(self, generation: Config) -> str | None:
        """A model that was tuned for one language names it: by its code, its token or its English name."""
        if not generation.has("language"):
            forced = generation.get_list("forced_decoder_ids").values.values()
            return next((code for code, token in self.languages.items() if [1, token] in forced), None)
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = str(generation.values["language"]).lower().strip("<|>")
        if (code := TO_LANGUAGE_CODE.get(name, name)) not in self.languages:
            generation.refuse("language", "the model has no such language")
        return code

    def _mark(self, name: str) -> int:
        if (token := self.tokenizer.token_id(f"<|{name}|>")) is None:
            raise InputError(f"the tokenizer lacks <|{name}|>, so it is not Whisper's: see --tokenizer")
        return token


def _token_ids(config: Config, key: str, vocab_size: int) -> list[int]:
    entries = config.get_list(key)
    return [entries.get_int(entry, minimum=0, maximum=vocab_size - 1) for entry in entries.values]
