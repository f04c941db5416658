"""The files that sentence-transformers saves beside a model: how it pools, and what follows."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, get_args

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.text_files import read_json
from tonnage.core.sequences import Pooling
from tonnage.models.common.config import Config
from tonnage.spec.pooler import Dense, HeadActivation, Pooler, Similarity

_LIST, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_OLDER_FAMILIES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")  # each had its own file name
# The Transformer module's keys. The lengths and the expansion are for encode_query and encode_document alone.
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("unpad_inputs", "backend", "query_length", "document_length", "query_expansion"),
)
# Keywords that the module passes on to transformers, and those among them that change no result.
_PASSED_ON = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_HARMLESS_KEYWORDS = ("trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "padding_side", "use_cache")
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function", "module_input_name", "module_output_name")
_MODES: dict[str, Pooling] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
_SIMILARITIES = {name: name for name in get_args(Similarity)} | {"dot_product": "dot"}
_TORCH_CLASSES: dict[str, HeadActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
}


class _Module(NamedTuple):
    kind: str
    folder: str


class SentenceModel:
    """A model's sentence-transformers pipeline, as its modules.json lists it."""

    def __init__(self, files: ModelFiles, *, ignored: bool = False) -> None:
        """If `ignored`, the model is taken to have no such files."""
        self._files = files
        self._origin = f"{_LIST} of {files.name}"
        self._modules = [] if ignored else self._read_modules()

    @property
    def pools(self) -> bool:
        return any(module.kind == "Pooling" for module in self._modules)

    @property
    def scores_logits(self) -> bool:
        """Whether it is a cross-encoder that scores by its LM head."""
        return [module.kind for module in self._modules] == ["Transformer", "LogitScore"]

    def logit_tokens(self) -> tuple[tuple[int], int | None]:
        """The token whose logit is the score, and the one whose logit is subtracted."""
        config = self._module_config(self._modules[1])
        config.require_only(("true_token_id", "false_token_id", "module_input_name"))
        config.get_choice("module_input_name", {"causal_logits": None}, "causal_logits")
        baseline = config.get_int("false_token_id", minimum=0) if config.has("false_token_id") else None
        return (config.get_int("true_token_id", minimum=0),), baseline

    def embedder(self, hidden_size: int, pooling: Pooling | None) -> Pooler | None:
        """None if there are no modules to follow. `pooling` is the user's choice, in place of the model's."""
        kinds = [module.kind for module in self._modules]
        if kinds in ([], ["Transformer"]):
            return None
        normalizes = kinds[-1] == "Normalize"
        dense = self._modules[2 : len(kinds) - normalizes]
        if kinds[:2] != ["Transformer", "Pooling"] or any(module.kind != "Dense" for module in dense):
            raise InputError(
                f"{self._origin} lists {kinds!r:.200}; Tonnage supports Transformer, then Pooling, then any "
                "number of Dense, then perhaps Normalize"
            )
        config = self._module_config(self._modules[1])
        pooler = Pooler(
            pooling or _pooling(config),
            activates=normalizes,
            pools_prompt=config.get_bool("include_prompt", True),
            similarity=self._settings.get_choice("similarity_fn_name", _SIMILARITIES, "cosine"),
        )
        for module in dense:
            pooler = replace(pooler, layers=(*pooler.layers, self._dense(module, pooler.outputs(hidden_size))))
        if normalizes and self._files.lists(_inside(self._modules[-1], "config.json")):  # only newer versions write it
            _require_whole_text(self._module_config(self._modules[-1]))
        if self._settings.has("truncate_dim"):
            pooler = replace(
                pooler, dimensions=min(self._settings.get_int("truncate_dim"), pooler.outputs(hidden_size))
            )
        return pooler

    def classifier_activation(self, config: Config) -> HeadActivation | None:
        """A cross-encoder's, from wherever its version of the library put it."""
        if len(self._modules) > 1 and not (self.pools or self.scores_logits):
            kinds = [module.kind for module in self._modules]
            raise InputError(
                f"{self._origin} lists {kinds!r:.200}; in a classifier, Tonnage supports Transformer, then perhaps "
                "LogitScore"
            )
        places = (
            (self._settings, "activation_fn"),
            (config.get_section("sentence_transformers"), "activation_fn"),
            (config, "sbert_ce_default_activation_function"),
        )
        known: dict[str, HeadActivation] = {**_TORCH_CLASSES, "Softmax": "softmax"}
        return next((_activation(place, key, known) for place, key in places if place.has(key)), None)

    def with_text_settings(self, pooler: Pooler) -> Pooler:
        """With what is done to a text before it is tokenized."""
        settings, name = self._settings, self._settings.values.get("default_prompt_name")
        prompts = settings.get_section("prompts").with_defaults(query=None, document=None).values
        if name is not None and not isinstance(prompts.get(str(name), 0), str | None):
            settings.refuse("default_prompt_name", "prompts has no text of that name")
        named = {key: text or "" for key, text in prompts.items() if isinstance(text, str | None)}
        modalities = self._transformer.get_section("modality_config")
        if len(pooler.labels) != 1:
            modalities.require_usual({"message": None}, "Tonnage puts only a cross-encoder's texts in a chat template")
        return replace(
            pooler,
            prompt="" if name is None else named[str(name)],
            named_prompts=tuple(named.items()) if self._modules else (),
            lowercase=self._transformer.get_bool("do_lower_case", False),
            pair_format="template" if modalities.values.get("message") else pooler.pair_format,
        )

    def trained_context(self) -> int | None:
        """Newer versions leave it to the tokenizer, which may state a huge number for no limit."""
        if not self._modules:
            return None
        if self._transformer.has("max_seq_length"):
            return self._transformer.get_int("max_seq_length")
        stated = self._config("tokenizer_config.json").values.get("model_max_length")
        return stated if isinstance(stated, int) and stated > 1 else None

    @cached_property
    def _settings(self) -> Config:
        return self._config(_SETTINGS) if self._modules else Config({}, _SETTINGS)

    @cached_property
    def _transformer(self) -> Config:
        """The settings of the first module."""
        if not self._modules:
            return Config({}, _LIST)
        if self._modules[0] != ("Transformer", "."):
            raise InputError(
                f"{self._origin} begins with {self._modules[0].kind!r:.200} in {self._modules[0].folder!r:.200}; "
                "Tonnage supports the library's own Transformer, in the model's top folder"
            )
        older = filter(self._files.lists, (f"sentence_{family}_config.json" for family in _OLDER_FAMILIES))
        config = self._config("sentence_bert_config.json")
        config = config if config.values else next(map(self._config, older), config)
        _require_plain_text(config, self.scores_logits)
        return config

    def _read_modules(self) -> list[_Module]:
        if (path := self._files.path(_LIST)) is None:
            return []
        try:
            modules = [_Module(_kind(entry["type"]), posixpath.normpath(entry["path"])) for entry in read_json(path)]
        except (TypeError, KeyError, AttributeError):
            raise InputError(f"{self._origin} should hold a list of objects, each with a type and a path") from None
        for module in modules:
            if module.folder.startswith(("/", "..")) or not module.folder.isprintable():
                raise InputError(f"{self._origin} has the path {module.folder!r:.200}, which is not inside the model")
        return modules

    def _config(self, filename: str) -> Config:
        return Config(self._files.json(filename) or {}, f"{filename} of {self._files.name}")

    def _module_config(self, module: _Module) -> Config:
        filename = _inside(module, "config.json")
        if self._files.path(filename) is None:
            raise InputError(f"{self._files.name} lacks {filename}, which its {_LIST} lists: download all of the model")
        return self._config(filename)

    def _dense(self, module: _Module, inputs: int) -> Dense:
        config = self._module_config(module).with_defaults(activation_function="Tanh")
        config.require_only(_DENSE_KEYS)
        _require_whole_text(config)
        if config.get_int("in_features") != inputs:
            config.refuse("in_features", f"the module before it gives {inputs} values")
        activation = _activation(config, "activation_function", _TORCH_CLASSES)
        filename = _inside(module, "model.safetensors")
        return Dense(
            "linear", inputs, config.get_int("out_features"), config.get_bool("bias", True), activation, filename
        )


def _kind(class_path: str) -> str:
    """A class of the model's own code keeps its whole path, and so is none that Tonnage supports."""
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def _pooling(config: Config) -> Pooling:
    switches = [key for key in config.values if key.startswith("pooling_mode_")]
    config.require_only(
        [*switches, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"]
    )
    modes = config.values.get("pooling_mode")
    if modes is None:
        names = (key.removeprefix("pooling_mode_") for key in switches if config.get_bool(key, False))
        modes = [_OLDER_MODES.get(name, name) for name in names] or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    chosen: Pooling = config.overriding(pooling_mode=mode).get_choice("pooling_mode", _MODES)
    return chosen


def _require_plain_text(config: Config, scores_logits: bool) -> None:
    """The Transformer module must hand the text to the model as it is, and take its final states or its logits."""
    config.require_only((*_TRANSFORMER_KEYS, *_PASSED_ON))
    for key in _PASSED_ON:
        config.get_section(key).require_only(_HARMLESS_KEYWORDS)
    tasks = ["text-generation"] if scores_logits else ["feature-extraction", "sequence-classification"]
    outputs = ["causal_logits"] if scores_logits else ["token_embeddings", "scores"]
    config.get_choice("transformer_task", dict.fromkeys(tasks), tasks[0])
    config.get_choice("module_output_name", dict.fromkeys(outputs), outputs[0])
    text = config.get_section("modality_config").get_section("text")
    text.get_choice("method", {"forward": None}, "forward")
    text.get_choice("method_output_name", dict.fromkeys(("last_hidden_state", "logits")), "logits")


def _require_whole_text(config: Config) -> None:
    """The module must work on the pooled vector, and not on each token's."""
    for key in ("module_input_name", "module_output_name"):
        config.get_choice(key, {"sentence_embedding": None}, "sentence_embedding")


def _inside(module: _Module, filename: str) -> str:
    return posixpath.normpath(f"{module.folder}/{filename}")


def _activation(config: Config, key: str, known: Mapping[str, HeadActivation]) -> HeadActivation:
    """It is saved as the full name of a torch class."""
    name = str(config.values[key]).rpartition(".")[2]
    chosen: HeadActivation = config.overriding(**{key: name}).get_choice(key, known)
    return chosen
