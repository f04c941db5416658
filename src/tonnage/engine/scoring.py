"""Scores for pairs of texts: a cross-encoder reads each pair, and an embedding model compares two vectors."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tonnage.core.errors import InputError
from tonnage.engine.frontend.pooling_head import Floats
from tonnage.engine.inputs.pooling_encoder import Excerpt, Pair
from tonnage.engine.inputs.served_model import ModelConfig
from tonnage.spec.pooler import Similarity

_SIMILARITIES: dict[Similarity, Callable[[Floats, Floats], Any]] = {
    "cosine": lambda one, other: np.clip((one * other).sum(), -1, 1),  # of unit vectors
    "dot": lambda one, other: (one * other).sum(),
    "euclidean": lambda one, other: -np.sqrt(np.square(one - other).sum()),
    "manhattan": lambda one, other: -np.abs(one - other).sum(),
}


class Scoring:
    """The pairs of a scoring request: one query against each document, or each query against its own."""

    def __init__(
        self,
        config: ModelConfig,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        max_query_tokens: int = 0,
        max_document_tokens: int = 0,
        template: str | None = None,
    ) -> None:
        """A limit of 0 is none. `template` lays out a cross-encoder's pairs."""
        config.require("score")
        self.queries, self.documents = _texts(queries, "queries"), _texts(documents, "documents")
        if len(self.queries) not in (1, len(self.documents)):
            raise InputError(
                f"there are {len(self.queries)} queries and {len(self.documents)} documents: "
                "give one query, or one for each document",
                "queries",
            )
        # One token more than the context is refused or cut as any longer text is, and bounds the work.
        self._limits = [min(limit, config.max_model_len + 1) for limit in (max_query_tokens, max_document_tokens)]
        self._similarity = _SIMILARITIES[config.pooler.similarity if config.pooler else "cosine"]
        self._reads_pairs = bool(config.pooler and config.pooler.labels)
        if template is not None and not (self._reads_pairs and isinstance(template, str)):
            raise InputError("chat_template must be a template's text, and needs a cross-encoder", "chat_template")
        self._template = template
        self.input_count = len(self.documents) + (0 if self._reads_pairs else len(self.queries))

    def inputs(self) -> Iterator[str | Excerpt | Pair]:
        """The documents come first, so that an error's index is the document's."""
        queries, documents = map(_excerpts, (self.queries, self.documents), self._limits)
        if self._reads_pairs:
            return map(Pair, itertools.cycle(queries), documents, itertools.repeat(self._template))
        return itertools.chain(documents, queries)

    def inputs_of(self, document: int) -> tuple[int, ...]:
        return (document,) if self._reads_pairs else (len(self.documents) + document % len(self.queries), document)

    def score(self, document: int, result_of: Callable[[int], Floats]) -> float:
        first, *second = map(result_of, self.inputs_of(document))
        return float(self._similarity(first, second[0]) if second else first[0])


def _excerpts(texts: Sequence[str], max_tokens: int) -> Iterator[str | Excerpt]:
    return (Excerpt(text, max_tokens) if max_tokens else text for text in texts)


def _texts(given: Any, param: str) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
        raise InputError(f"{param} must be a string, or a list of at least one", param)
    return texts
