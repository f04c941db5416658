"""The files that sentence-transformers saves beside a model: how it pools, and what follows."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.jobs import Pooling
from tonnage.core.model_files import ModelFiles
from tonnage.core.text_files import read_json
from tonnage.models.config import Config
from tonnage.models.pooler import Dense, HeadActivation, Pooler

_LIST = "modules.json"
_MODES: dict[str, Pooling] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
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
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._origin = f"{_LIST} of {files.name}"
        self._modules = self._read_modules()

    @property
    def pools(self) -> bool:
        return any(module.kind == "Pooling" for module in self._modules)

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
        pooler = Pooler(pooling or self._pooling(self._modules[1]), activates=normalizes)
        for module in dense:
            pooler = replace(pooler, layers=(*pooler.layers, self._dense(module, pooler.outputs(hidden_size))))
        return pooler

    def classifier_activation(self, config: Config) -> HeadActivation | None:
        """A cross-encoder's, from wherever its version of the library put it."""
        own = self._config("config_sentence_transformers.json") if self._modules else Config({}, "")
        places = (
            (own, "activation_fn"),
            (config.section("sentence_transformers"), "activation_fn"),
            (config, "sbert_ce_default_activation_function"),
        )
        known: dict[str, HeadActivation] = {**_TORCH_CLASSES, "Softmax": "softmax"}
        return next((_activation(place, key, known) for place, key in places if place.has(key)), None)

    def lowercase(self) -> bool:
        return bool(self._modules) and self._config("sentence_bert_config.json").flag("do_lower_case", False)

    def trained_context(self) -> int | None:
        """Newer versions leave it to the tokenizer, which may state a huge number for no limit."""
        if not self._modules:
            return None
        if (config := self._config("sentence_bert_config.json")).has("max_seq_length"):
            return config.count("max_seq_length")
        stated = self._config("tokenizer_config.json").values.get("model_max_length")
        return stated if isinstance(stated, int) and stated > 1 else None

    def _read_modules(self) -> list[_Module]:
        if (path := self._files.path(_LIST)) is None:
            return []
        try:
            modules = [
                _Module(entry["type"].rpartition(".")[2], posixpath.normpath(entry["path"]))
                for entry in read_json(path)
            ]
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

    def _pooling(self, module: _Module) -> Pooling:
        config = self._module_config(module)
        modes = config.values.get("pooling_mode")
        if modes is None:
            switches = (key for key in config.values if key.startswith("pooling_mode_") and config.flag(key, False))
            modes = [_OLDER_MODES.get(name := key.removeprefix("pooling_mode_"), name) for key in switches] or "mean"
        mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
        chosen: Pooling = config.overriding(pooling_mode=mode).choice("pooling_mode", _MODES)
        return chosen

    def _dense(self, module: _Module, inputs: int) -> Dense:
        config = self._module_config(module).assuming(activation_function="Tanh")
        config.require_unset("use_residual")
        for key in ("module_input_name", "module_output_name"):
            config.choice(key, {"sentence_embedding": None}, "sentence_embedding")
        if config.count("in_features") != inputs:
            config.refuse("in_features", f"the module before it gives {inputs} values")
        activation = _activation(config, "activation_function", _TORCH_CLASSES)
        filename = _inside(module, "model.safetensors")
        return Dense("linear", inputs, config.count("out_features"), config.flag("bias", True), activation, filename)


def _inside(module: _Module, filename: str) -> str:
    return posixpath.normpath(f"{module.folder}/{filename}")


def _activation(config: Config, key: str, known: Mapping[str, HeadActivation]) -> HeadActivation:
    """It is saved as the full name of a torch class."""
    name = str(config.values[key]).rpartition(".")[2]
    chosen: HeadActivation = config.overriding(**{key: name}).choice(key, known)
    return chosen
