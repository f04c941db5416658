"""The files of one model, in a folder or on the Hugging Face Hub."""

import contextlib
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from tonnage.core.errors import InputError
from tonnage.core.files.folder import Folder, LoneConfig, NoFiles
from tonnage.core.files.gguf_model import GgufModel, is_gguf, model_filenames
from tonnage.core.files.hub import HubRepo, Span, UnreachableError
from tonnage.core.files.text_files import read_json_object, read_text
from tonnage.core.terminal import shell_word

_REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
# org/name:Q4_K_M, or org/name/file.gguf, which may be spelt as in the Hub's links
_GGUF_IN_REPO = re.compile(
    r"(?P<repo>[^:]+):(?P<tag>[^:]+)"
    r"|(?P<parent>[^/]+/[^/]+)/((blob|resolve)/main/)?(?P<file>.+\.gguf)(\?download=true)?",
    re.IGNORECASE,
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
# A file with one of these names stands for its folder.
_USUAL_NAMES = re.compile(
    r"(params|modules|tokenizer|tekken|((adapter|generation|tokenizer)_)?config)\.json"
    r"|(model|consolidated|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
# Second forms of a file, which transformers leaves no record of lacking. Each is taken as absent if that cannot be
# found out, provided that the cache holds one of the files which transformers uses in its place, or fetches with it.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt")
_SECOND_FORMS = {
    r"tekken\.json|tokenizer\.model\.v\w+": _TOKENIZER_FILES,
    r"params\.json": ("config.json",),
    r"chat_template\.json|additional_chat_templates/.*": ("tokenizer_config.json",),
}

# How the weight files' names begin, in the Hugging Face format and in Mistral's. A model may come in both.
WeightStem = Literal["model", "consolidated"]


class ModelFiles:
    """Access to one model's files by name, whether they are in a local folder or on the Hub."""

    def __init__(self, name: str, source: Folder | HubRepo, named_gguf: GgufModel | None = None) -> None:
        self.name = name
        self.config_files: ModelFiles | None = None  # those of --hf-config-path
        self._source, self._named_gguf = source, named_gguf

    @classmethod
    def open(
        cls,
        model: str,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
    ) -> Self:
        """`model` is a folder, a file in that folder, or a Hub id. Nothing is downloaded until it is asked for.

        A GGUF model is its file, or a folder or a Hub id with a tag such as `:Q4_K_M`.
        """
        if not model.strip():
            raise InputError("the model's name is empty: give a Hugging Face id or a folder", "model")
        local = os.path.expanduser(model)
        if os.path.isdir(local):
            return cls(model, Folder(Path(local)))
        if os.path.isfile(local):
            path = Path(local)
            if is_gguf(path):
                return cls(model, NoFiles(), GgufModel(model, Folder(path.parent), path.name))
            return cls(model, _source_of_file(path))
        folder, _, tag = local.rpartition(":")
        if tag and os.path.isdir(folder):
            return cls(model, NoFiles(), GgufModel.choose(model, Folder(Path(folder)), tag))
        repo_id, tag = _repo_and_tag(model)
        if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true"):
            raise InputError(
                f"VLLM_USE_MODELSCOPE is set, but Tonnage downloads only from the Hugging Face Hub, where {repo_id} "
                f"may be another model: unset it, or run `modelscope download --model {shell_word(repo_id)} "
                "--local_dir FOLDER` and give that folder",
                "model",
            )
        repo = HubRepo(repo_id, revision, download_dir, token)
        return cls(model, NoFiles(), GgufModel.choose(model, repo, tag)) if tag else cls(model, repo)

    @cached_property
    def gguf(self) -> GgufModel | None:
        """The GGUF model that the user named, or the only one in a place that has no other weights."""
        if self._named_gguf:
            return self._named_gguf
        names = self._source.filenames()
        if not model_filenames(names) or any(map(_stem_of, names)):
            return None
        return GgufModel.choose(self.name, self._source, None)

    def path(self, filename: str) -> Path | None:
        """Where the file is, downloaded if need be; None if the model has no such file.

        Raises UnreachableError if the file cannot be had, and is not known to be absent.
        """
        try:
            return self._source.fetch([filename])[0]
        except UnreachableError:
            if self._source.has(filename) is None and self._has_first_form(filename):
                return None
            raise

    def text(self, filename: str) -> str | None:
        path = self.path(filename)
        return None if path is None else read_text(path)

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.path(filename)
        return None if path is None else read_json_object(path)

    def lists(self, filename: str) -> bool:
        """Whether the model is known to have the file. Downloads nothing."""
        return bool(self._source.has(filename))

    def local_path(self, filename: str) -> Path | None:
        """Where the file is, if it is on this machine already."""
        return self._source.cached(filename)

    def read_remote(self, spans: Sequence[Span]) -> list[bytes]:
        """Parts of files that are not on this machine. One that cannot be had is empty."""
        return self._source.read(spans) if spans and isinstance(self._source, HubRepo) else [b""] * len(spans)

    def has_weights(self, stem: WeightStem) -> bool:
        """Downloads none of them."""
        if any(_stem_of(name) == stem for name in self._source.filenames()):
            return True
        with contextlib.suppress(UnreachableError):  # reading them will say so
            return self.path(f"{stem}.safetensors.index.json") is not None
        return False

    def weight_filenames(self, stem: WeightStem) -> list[str]:
        """Downloads no weights. As in transformers, the whole file wins over an index that an earlier save left."""
        whole, index_name = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        if self.lists(whole):
            return [whole]
        if (index := self.json(index_name)) is not None:
            shards = index.get("weight_map")
            if not isinstance(shards, dict) or not shards or not all(map(_is_inside, shards.values())):
                raise InputError(f"{self.path(index_name)}: weight_map should map each tensor to a file of this model")
            return sorted(set(shards.values()))
        if self._source.has(whole) is None:  # a mirror may not list its files
            return [whole]
        return [name for name in self._source.filenames() if _stem_of(name) == stem]

    def weight_paths(self, stem: WeightStem = "model") -> list[Path]:
        try:
            names = self.weight_filenames(stem)
        except UnreachableError:
            self.path(f"{stem}.safetensors")  # if that is out of reach too, it is the better one to name
            raise
        paths = self._source.fetch(names)
        if not any(paths) and names in ([], [f"{stem}.safetensors"]):
            raise self._no_weights(stem)
        if None in paths:
            missing = names[paths.index(None)]
            raise InputError(f"{self.name} lacks {missing}, a part of its weights: download the model again")
        return [path for path in paths if path]

    def _has_first_form(self, filename: str) -> bool:
        return any(
            re.fullmatch(pattern, filename) and any(map(self._source.cached, first_forms))
            for pattern, first_forms in _SECOND_FORMS.items()
        )

    def _no_weights(self, stem: WeightStem) -> InputError:
        if isinstance(self._source, LoneConfig):
            return InputError(f"{self.name} is only a config: give the model's folder, with this as its config.json")
        if stem == "consolidated" and self.has_weights("model"):
            return InputError(f"{self.name} has no {stem}.safetensors: leave out --load-format mistral", "load_format")
        if self.has_weights("consolidated"):
            return InputError(f"{self.name} has only consolidated*.safetensors, which Tonnage reads for Mistral models")
        if self.gguf:
            return InputError(f"{self.name} is in GGUF, from which Tonnage reads no classifier: use its safetensors")
        for suffix in _PICKLE_SUFFIXES:
            if any(name.endswith(suffix) and "/" not in name for name in self._source.filenames()):
                return InputError(
                    f"{self.name} has its weights only as PyTorch pickle ({suffix}) files: "
                    "use a safetensors copy of the model"
                )
        return InputError(f"{self.name} has no .safetensors files; `--load-format dummy` runs it with random weights")


def _repo_and_tag(model: str) -> tuple[str, str]:
    """The Hub id, and what chooses a GGUF file in it, if anything does."""
    repo_id, tag = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", model.strip()).rstrip("/"), ""
    if chosen := _GGUF_IN_REPO.fullmatch(repo_id):
        repo_id, tag = chosen["repo"] or chosen["parent"], chosen["tag"] or chosen["file"]
    if repo_id.lower().endswith(".gguf") and not tag and ("/" not in repo_id or os.path.isdir(os.path.dirname(model))):
        raise InputError(f"there is no file {model}", "model")
    if not _REPO_ID.fullmatch(repo_id) or "--" in repo_id or ".." in repo_id or not _is_inside(tag):
        kind = "file" if model.lower().endswith(".gguf") else "folder"
        raise InputError(f"there is no {kind} {model}, and it is not a Hugging Face id like org/name", "model")
    return repo_id, tag


def _source_of_file(path: Path) -> Folder:
    """Never one that would read another file in place of the one that the user named."""
    folder = Folder(path.parent)
    if _USUAL_NAMES.fullmatch(path.name):
        return folder
    if path.suffix == ".json":
        return LoneConfig(path)
    if path.suffix == ".safetensors" and [name for name in folder.filenames() if _stem_of(name)] == [path.name]:
        return folder
    raise InputError(
        f"{path} is a file, and not in GGUF: give a folder with config.json and one model's .safetensors files", "model"
    )


def _stem_of(filename: str) -> WeightStem | None:
    if "/" in filename or not filename.endswith(".safetensors") or filename == "adapter_model.safetensors":
        return None
    return "consolidated" if filename.startswith("consolidated") else "model"


def _is_inside(filename: object) -> bool:
    return isinstance(filename, str) and not filename.startswith("/") and ".." not in PurePosixPath(filename).parts
