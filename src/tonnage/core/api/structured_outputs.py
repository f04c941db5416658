"""vLLM's ways, new and old, of asking for output that follows a grammar."""

import reprlib
from dataclasses import dataclass
from typing import Any

from tonnage.core.errors import InputError

KINDS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass
class StructuredOutputsParams:
    """The grammar that an output must follow. Exactly one of the first five is given."""

    json: Any = None  # a schema: a dict, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    whitespace_pattern: str | None = None  # a regular expression for the white space inside JSON
    disable_any_whitespace: bool = False  # no effect: without a pattern, JSON is always on one line
    disable_fallback: bool = False  # no effect: there is one back end
    disable_additional_properties: bool = False  # no effect: an object that lists properties gets only those
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise _bad("structural_tag is not supported: write it as a grammar")
        given = self._given()
        if len(given) != 1:
            raise _bad(f"give exactly one of {', '.join(KINDS)}" + (f", not {' and '.join(given)}" if given else ""))
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        is_choice = isinstance(self.choice, list | tuple) and all(isinstance(each, str) for each in self.choice)
        for name, is_valid, wanted in (
            ("json", isinstance(self.json, dict | str), "a JSON schema"),
            ("regex", isinstance(self.regex, str), "a string"),
            ("choice", is_choice and self.choice, "a list of at least one string"),
            ("grammar", isinstance(self.grammar, str), "a string"),
            ("whitespace_pattern", isinstance(self.whitespace_pattern, str), "a string"),
        ):
            if (value := getattr(self, name)) is not None and not is_valid:
                raise _bad(f"{name} must be {wanted}, got {reprlib.repr(value)}")

    def _given(self) -> list[str]:
        return [name for name in KINDS if _is_given(getattr(self, name))]


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name for StructuredOutputsParams, with its older fields."""

    backend: str | None = None  # no effect

    @classmethod
    def from_optional(cls, **fields: Any) -> "GuidedDecodingParams | None":
        return cls(**fields) if any(_is_given(fields.get(name)) for name in (*KINDS, "structural_tag")) else None


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _bad(message: str) -> InputError:
    return InputError(f"structured output: {message}", "structured_outputs")
