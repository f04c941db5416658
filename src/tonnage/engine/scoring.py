"""Scores for pairs of texts: a cross-encoder reads each pair, and an embedding model compares two vectors."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tonnage.core.errors import InputError
from tonnage.engine.pooling_encoder import Pair
from tonnage.engine.pooling_head import Floats
from tonnage.engine.served_model import ModelConfig


class Scoring:
    """One query against each document, or each query against the document in its place."""

    def __init__(self, config: ModelConfig, queries: str | Sequence[str], documents: str | Sequence[str]) -> None:
        config.require("score")
        self.queries, self.documents = _texts(queries, "queries"), _texts(documents, "documents")
        if len(self.queries) not in (1, len(self.documents)):
            raise InputError(
                f"there are {len(self.queries)} queries and {len(self.documents)} documents: "
                "give one query, or one for each document",
                "queries",
            )
        self._reads_pairs = bool(config.pooler and config.pooler.labels)
        self.input_count = len(self.documents) + (0 if self._reads_pairs else len(self.queries))

    def inputs(self) -> Iterator[str | Pair]:
        """The documents come first, so that an error's index is the document's."""
        if self._reads_pairs:
            return map(Pair, itertools.cycle(self.queries), self.documents)
        return itertools.chain(self.documents, self.queries)

    def inputs_of(self, document: int) -> tuple[int, ...]:
        return (document,) if self._reads_pairs else (len(self.documents) + document % len(self.queries), document)

    def score(self, document: int, result_of: Callable[[int], Floats]) -> float:
        first, *second = map(result_of, self.inputs_of(document))
        return float(np.clip((first * second[0]).sum(), -1, 1) if second else first[0])


def _texts(given: Any, param: str) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
        raise InputError(f"{param} must be a string, or a list of at least one", param)
    return texts
