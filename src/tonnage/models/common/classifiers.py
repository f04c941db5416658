"""The heads of classifiers: which tokens they pool, and the layers that follow."""

from collections.abc import Callable

from tonnage.models.common.config import Config
from tonnage.spec.pooler import Dense, HeadActivation, Pooler

# Describes a family's ForSequenceClassification head, from its config, its hidden size and its number of labels.
Classifier = Callable[[Config, int, int], Pooler]


def on_last_token(config: Config, hidden: int, labels: int) -> Pooler:
    """The decoders' head: one layer, on the last token that is not padding."""
    pad_token = config.get_int("pad_token_id", minimum=-1) if config.has("pad_token_id") else None
    return Pooler("last", (Dense("score", hidden, labels, False, "identity"),), pad_token=pad_token)


def on_first_token(dense: str, activation: HeadActivation, out: str) -> Classifier:
    """The head of BERT and its kin: two layers, with these modules' names."""

    def classifier(_: Config, hidden: int, labels: int) -> Pooler:
        layers = Dense(dense, hidden, hidden, True, activation), Dense(out, hidden, labels, True, "identity")
        return Pooler("first", layers)

    return classifier
