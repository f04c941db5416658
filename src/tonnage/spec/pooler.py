"""How a pooling model turns a prompt's final states into its result."""

from dataclasses import dataclass
from typing import Literal

from tonnage.core.sequences import Pooling
from tonnage.spec.weights.tensors import Norm

HeadActivation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid", "softmax", "normalize"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
# How a cross-encoder's two texts become one prompt: between the tokenizer's separators, as one text, or by the model's
# own chat template. A template that the user gives overrules it.
PairFormat = Literal["separated", "joined", "template"]
Token = str | int  # its name in the vocabulary, or its id


@dataclass(frozen=True)
class Dense:
    """A linear layer of a pooling head: norm(activation(W x + b))"""

    module: str
    inputs: int
    outputs: int
    bias: bool
    activation: HeadActivation
    filename: str | None = None  # where it has a file of its own, apart from the model's weights
    norm: Norm | None = None  # a LayerNorm
    # With `tokens`, the module is the LM head, and the outputs are their logits, less that of the `baseline`.
    tokens: tuple[Token, ...] = ()
    baseline: Token | None = None

    @property
    def parameters(self) -> int:
        vectors = self.norm.vectors if self.norm else ()
        return self.outputs * (self.inputs + self.bias) + sum(vector.parameters for vector in vectors)

    @property
    def summary(self) -> str:
        if not self.tokens:
            return f"a layer of {self.outputs:,}"
        less = "" if self.baseline is None else f" less that of {self.baseline!r:.40}"
        return f"the logit of {', '.join(map(repr, self.tokens)):.200}{less}"


@dataclass(frozen=True)
class Pooler:
    """A pooling head: pool, apply `layers`, keep the first `dimensions` values, and apply `activation`."""

    pooling: Pooling
    layers: tuple[Dense, ...] = ()
    activation: HeadActivation = "normalize"
    labels: tuple[str, ...] = ()  # a classifier's; an embedding model has none
    # What a request gets unless it says otherwise.
    activates: bool = True
    dimensions: int | None = None
    trained_dimensions: tuple[int, ...] = ()  # the only lengths that an embedding may be cut to, if the model lists any
    lowercase: bool = False  # texts are lowered before they are tokenized
    prompt: str = ""  # goes before every text, or before a pair's first
    named_prompts: tuple[tuple[str, str], ...] = ()  # (name, prompt); a request may choose one in place of `prompt`
    pools_prompt: bool = True  # whether its tokens count in pooling
    similarity: Similarity = "cosine"  # an embedding model's score for two texts
    pair_format: PairFormat = "separated"
    pad_token: int | None = None  # a decoder that classifies pools the last token that is not this one

    @property
    def parameters(self) -> int:
        """Of the layers after pooling, which the host keeps in fp32."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def tasks(self) -> tuple[str, ...]:
        """By vLLM's names. The first is what a request gets if it names none."""
        whole = "classify" if self.labels else "embed"
        if self.pooling == "all":
            return (f"token_{whole}",)
        return (whole, f"token_{whole}", *(("score",) if len(self.labels) <= 1 else ()))

    def outputs(self, hidden_size: int) -> int:
        return self.layers[-1].outputs if self.layers else hidden_size

    def summary(self, hidden_size: int) -> str:
        tokens = {"first": "the first token", "last": "the last token", "mean": "the mean", "all": "every token"}
        steps = [tokens[self.pooling], *(layer.summary for layer in self.layers)]
        steps += [self.activation] if self.activates and self.activation != "identity" else []
        size = self.dimensions or self.outputs(hidden_size)
        prompt = f"; texts begin with {self.prompt!r:.200}" if self.prompt else ""
        if self.pair_format == "template":
            prompt = "; a chat template lays out each pair"
        unit = ("label" if self.labels else "value") + ("s" if size > 1 else "")
        return f"{', then '.join(steps)}; {size:,} {unit}{prompt}"

    def why_not_cut_to(self, dimensions: int, hidden_size: int) -> str | None:
        most = self.outputs(hidden_size)
        if self.labels:
            return "only an embedding can be shortened, and this model is a classifier"
        if dimensions > most:
            return f"this model's embeddings have only {most:,} values"
        if self.trained_dimensions and dimensions not in (*self.trained_dimensions, most):
            return f"this model's matryoshka_dimensions are {', '.join(map(str, self.trained_dimensions))}"
        return None
