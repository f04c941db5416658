"""Decides whether a model pools, and how: by the user's flags, then its sentence-transformers files, then its kind."""

from dataclasses import replace

from tonnage.core.api.pooling_params import ACTIVATION_NAMES, PoolerConfig
from tonnage.core.errors import InputError
from tonnage.core.files.hub import UnreachableError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import Pooling
from tonnage.models.common.config import Config
from tonnage.models.families.table import FAMILIES, Family
from tonnage.models.sentence_transformers import SentenceModel
from tonnage.spec.model import ModelSpec
from tonnage.spec.pooler import Dense, HeadActivation, PairFormat, Pooler, Token

_POOLING_TYPES: dict[str, Pooling] = {"CLS": "first", "LAST": "last", "MEAN": "mean", "ALL": "all"}
_PROBLEMS: dict[str, HeadActivation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
# A decoder that was saved without its head has no "model." before its names.
_TOP_MODULES = ("embed_tokens.", "embeddings.", "layers.", "norm.", "norm_f.", "embedding_norm.")
_HEADLESS = tuple((name, f"model.{name}") for name in _TOP_MODULES)


def with_pooler(spec: ModelSpec, family: Family, config: Config, files: ModelFiles, options: Options) -> ModelSpec:
    """The spec as it is, if the model is to generate."""
    generates = spec.causal and spec.architecture in FAMILIES
    if options.task == "generate" and not generates:
        raise InputError(
            f"{files.name} is a {spec.architecture}, which cannot generate text: leave out --runner and --task",
            "runner",
        )
    sentence = _sentence_model(files, config, options, generates)
    if sentence is None or (generates and options.task == "auto" and not sentence.pools):
        if options.pooler_config:
            raise InputError("--pooler-config is for pooling models: add --runner pooling", "pooler_config")
        return spec

    asked = _asked(options)
    pooling, usual = _asked_pooling(asked), _usual_pooling(spec)
    scores_logits = config.has("classifier_from_token") or sentence.scores_logits
    classifies = scores_logits or spec.architecture.endswith("Classification")
    if options.task == "classify" or (options.task != "embed" and classifies):
        pooler = _classifier(spec, family, config, sentence)
        pooler = replace(pooler, pooling=pooling or pooler.pooling)
    else:
        pooler = sentence.embedder(spec.hidden_size, pooling) or Pooler(pooling or usual)
        trained = config.get_list("matryoshka_dimensions")
        pooler = replace(pooler, trained_dimensions=tuple(map(trained.get_int, trained.values)))
    pooler = _as_asked(sentence.with_text_settings(pooler), asked, spec.hidden_size)

    is_usual_decoder = spec.embedding.parts[0].module in ("model.embed_tokens", "model.embeddings")
    return replace(
        spec,
        pooler=pooler,
        tower=None,
        final_norm=replace(spec.final_norm, factor=1.0),
        head=spec.embedding,
        max_context=_context(spec, sentence.trained_context(), options),
        unused_prefixes=(*spec.unused_prefixes, "score.", f"{spec.head_module}."),
        prefix_aliases=spec.prefix_aliases + (_HEADLESS if is_usual_decoder else ()),
    )


def _sentence_model(files: ModelFiles, config: Config, options: Options, generates: bool) -> SentenceModel | None:
    """A decoder that is not known to have a modules.json generates. The pooling routes then refuse: none guesses."""
    if options.task == "generate":
        return None
    try:
        # vLLM's launch line for a reranker gives vLLM's scores, which owe nothing to the model's modules.
        return SentenceModel(files, ignored=config.has("classifier_from_token"))
    except UnreachableError:
        if generates and options.task == "auto" and not files.lists("modules.json"):
            return None
        raise


def _usual_pooling(spec: ModelSpec) -> Pooling:
    return "last" if spec.causal else "first"


def _classifier(spec: ModelSpec, family: Family, config: Config, sentence: SentenceModel) -> Pooler:
    names = config.get_section("id2label").values
    if config.has("classifier_from_token") or config.get_bool("is_original_qwen3_reranker", False):
        pooler = _from_logits(spec, *_named_tokens(config))
    elif sentence.scores_logits:
        pooler = _from_logits(spec, *sentence.logit_tokens())
    else:
        count = len(names) or config.get_int("num_labels", 2, maximum=2**20)
        pooler = family.classifier(config, spec.hidden_size, count)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(pooler.outputs(spec.hidden_size)))
    last = sentence.classifier_activation(config)
    last = last or config.get_choice("problem_type", _PROBLEMS, "single_label_classification")
    last = "sigmoid" if last == "softmax" and len(labels) == 1 else last
    return replace(pooler, activation=last, labels=labels, pair_format=_pair_format(config))


def _named_tokens(config: Config) -> tuple[tuple[Token, ...], Token | None]:
    """The tokens whose logits are the outputs, and the one whose logit is subtracted, by vLLM's keys."""
    tokens = tuple(config.get_list("classifier_from_token").values.values())
    if not tokens or not all(isinstance(token, str) for token in tokens):
        config.refuse("classifier_from_token", 'should be a list of tokens, such as ["no", "yes"]')
    if not config.get_bool("is_original_qwen3_reranker", False):
        if not config.has("method"):
            config.refuse("classifier_from_token", "it needs a method beside it, or is_original_qwen3_reranker")
        if not config.get_choice("method", {"from_2_way_softmax": True, "no_post_processing": False}):
            return tokens, None
    if len(tokens) != 2:
        config.refuse("classifier_from_token", 'should be two tokens, the false and then the true, as in ["no", "yes"]')
    return tokens[1:], tokens[0]


def _from_logits(spec: ModelSpec, tokens: tuple[Token, ...], baseline: Token | None) -> Pooler:
    """A classifier that is a few rows of the LM head."""
    if not spec.causal or spec.logit_cap:
        raise InputError(
            f"a score from tokens' logits needs a decoder whose logits have no cap, and {spec.architecture} is none: "
            "use a checkpoint with a classifier's head",
            "classifier_from_token",
        )
    module = spec.head.parts[0].module
    layer = Dense(module, spec.hidden_size, len(tokens), False, "identity", tokens=tokens, baseline=baseline)
    return Pooler("last", (layer,))


def _pair_format(config: Config) -> PairFormat:
    """vLLM's key, which had another name before."""
    key = config.first_key("use_pad_token", "use_sep_token")
    return "separated" if config.get_bool(key, not config.has("classifier_from_token")) else "joined"


def _asked(options: Options) -> Config:
    asked = Config(options.pooler_config, "--pooler-config")
    for key, value in asked.values.items():
        if key not in PoolerConfig.__annotations__ and value is not None and value is not False:
            asked.refuse(key, f"Tonnage supports the keys {', '.join(PoolerConfig.__annotations__)}")
    return asked


def _asked_pooling(asked: Config) -> Pooling | None:
    asked.get_choice("tok_pooling_type", {"ALL": None}, "ALL")
    if str(asked.values.get("task")).startswith("token_"):
        return "all"
    key = asked.first_key("seq_pooling_type", "pooling_type")
    if not asked.has(key):
        return None
    chosen: Pooling = asked.overriding(**{key: str(asked.values[key]).upper()}).get_choice(key, _POOLING_TYPES)
    return chosen


def _as_asked(pooler: Pooler, asked: Config, hidden_size: int) -> Pooler:
    asked.get_choice("task", dict.fromkeys(pooler.tasks), pooler.tasks[0])
    dimensions = asked.get_int("dimensions") if asked.has("dimensions") else None
    if dimensions and (reason := pooler.why_not_cut_to(dimensions, hidden_size)):
        asked.refuse("dimensions", reason)
    # Of the older names, a classifier's `normalize` and an embedding model's `softmax` switch nothing.
    others = ("normalize",) if pooler.labels else ("activation", "softmax")
    switch = asked.first_key(*(name for name in ACTIVATION_NAMES if name not in others))
    return replace(
        pooler, dimensions=dimensions or pooler.dimensions, activates=asked.get_bool(switch, pooler.activates)
    )


def _context(spec: ModelSpec, trained: int | None, options: Options) -> int:
    """The length that the model was trained on, unless the user asks for more of what it can hold."""
    wanted = options.max_model_len if isinstance(options.max_model_len, int) else 0
    return min(spec.max_context, max(trained or spec.max_context, wanted))
