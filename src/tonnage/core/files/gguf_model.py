"""A model in GGUF: one file or a split set, in a folder or on the Hub."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tonnage.core.errors import InputError
from tonnage.core.files.folder import Folder
from tonnage.core.files.gguf_header import (
    FIRST_READ_BYTES,
    MAGIC,
    MAX_HEADER_BYTES,
    GgufHeader,
    GgufTensor,
    parse_header,
    truncated,
)
from tonnage.core.files.hub import HubRepo, Span
from tonnage.core.terminal import shell_word

_SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_PROJECTOR_OR_DRAFT_HEAD = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*))(?=$|[-./])", re.IGNORECASE)


class GgufModel:
    """The GGUF files of one model. Their headers are read where the files are, and nothing is downloaded for that."""

    def __init__(self, name: str, source: Folder | HubRepo, filename: str) -> None:
        """`filename` may be any part of a split set."""
        self.name, self._source = name, source
        self._filenames = [filename]
        self._small_tensors: dict[GgufTensor, bytes] = {}
        if (split := _SPLIT.fullmatch(filename)) and int(split["count"]):
            numbers = range(1, int(split["count"]) + 1)
            self._filenames = [f"{split['stem']}-{n:05}-of-{split['count']}{split['suffix']}" for n in numbers]

    @classmethod
    def choose(cls, name: str, source: Folder | HubRepo, tag: str | None) -> Self:
        """The model whose file has this name, or this quantization in its name. Without a tag, there must be one."""
        if tag and _has_suffix(tag) and source.has(tag) is not False:
            return cls(name, source, tag)
        models = model_filenames(source.filenames())
        chosen = _with_tag(models, tag) if tag else models
        if len(chosen) == 1:
            return cls(name, source, chosen[0])
        place = name.removesuffix(f":{tag}")
        if not models:
            raise InputError(f"{place} lists no .gguf file: leave out :{tag}, or put a whole filename there", "model")
        choices = [_shortest_tag(models, filename) for filename in chosen or models]
        trouble = "several GGUF models" if chosen else "no GGUF file"
        raise InputError(
            f"{place} has {trouble}{f' for {tag!r:.80}' if tag else ''}: choose one of {', '.join(choices):.1000}, "
            f"as in {shell_word(f'{place}:{choices[0]}')}",
            "model",
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """Without the vocabulary."""
        return self._header.metadata

    @property
    def tensors(self) -> dict[str, GgufTensor]:
        """Of all the parts."""
        return self._header.tensors

    def metadata_with_vocabulary(self) -> dict[str, Any]:
        """Read again at each call: it takes tens of MiB, which only the tokenizer needs, and only once."""
        first = self._filenames[0]
        return self._read_header(first, vocabulary=True, start=self._read(first, 0, self._header.size_bytes)).metadata

    def read_small(self, tensor: GgufTensor) -> bytes:
        """The bytes of a tensor that the config depends on."""
        if tensor not in self._small_tensors:
            filename = next(name for name in self._filenames if Path(name).name == tensor.path.name)
            self._small_tensors[tensor] = self._read(filename, tensor.offset, tensor.size_bytes)
        data = self._small_tensors[tensor]
        if len(data) < tensor.size_bytes:
            raise truncated(tensor.path, tensor.offset + len(data), tensor.offset + tensor.size_bytes)
        return data

    def downloaded(self) -> Self:
        """The same model, with its files on this machine, and their headers read afresh."""
        paths = self._source.fetch(self._filenames)
        if None in paths:
            raise self._lacks(self._filenames[paths.index(None)])
        return type(self)(self.name, self._source, self._filenames[0])

    @cached_property
    def _header(self) -> GgufHeader:
        if missing := [name for name in self._filenames if self._source.has(name) is False]:
            raise self._lacks(missing[0])
        starts = {}
        if isinstance(self._source, HubRepo):  # one trip for all the parts
            remote = [name for name in self._filenames if not self._source.cached(name)]
            pieces = self._source.read([Span(name, 0, FIRST_READ_BYTES) for name in remote]) if remote else []
            starts = dict(zip(remote, pieces, strict=True))
        headers = [self._read_header(name, start=starts.get(name, b"")) for name in self._filenames]
        self._check_parts(headers)
        return headers[0]._replace(tensors={name: t for header in headers for name, t in header.tensors.items()})

    def _check_parts(self, headers: list[GgufHeader]) -> None:
        for index, (filename, (metadata, *_)) in enumerate(zip(self._filenames, headers, strict=True)):
            number, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if (number, count) != (index, len(headers)):
                raise InputError(
                    f"{filename} has split.no {number!r:.20} and split.count {count!r:.20}, which its name does not "
                    "show: give the parts of a split model their own names, like model-00001-of-00003.gguf"
                )
        names = [name for header in headers for name in header.tensors]
        if not len(names) == len(set(names)) == headers[0].metadata.get("split.tensors.count", len(names)):
            raise InputError(f"the parts of {self.name} do not belong together: download them all again")

    def _read_header(self, filename: str, *, vocabulary: bool = False, start: bytes = b"") -> GgufHeader:
        def read(offset: int, count: int) -> bytes:
            return start if start and not offset else self._read(filename, offset, count)

        path = self._source.cached(filename)
        header = parse_header(path or Path(filename), read, vocabulary=vocabulary)
        needed_bytes = max((tensor.offset + tensor.size_bytes for tensor in header.tensors.values()), default=0)
        if path and path.stat().st_size < needed_bytes:
            raise truncated(path, path.stat().st_size, needed_bytes)
        return header

    def _read(self, filename: str, offset: int, count: int) -> bytes:
        if path := self._source.cached(filename):
            return _read_local(path, offset, count)
        if not isinstance(self._source, HubRepo):
            raise self._lacks(filename)
        data = self._source.read([Span(filename, offset, count)])[0]
        if not data and 0 < offset <= MAX_HEADER_BYTES:  # a mirror that ignores ranges still gives a file's start
            data = self._source.read([Span(filename, 0, offset + count)])[0]
            if data:
                return data[offset:]
        if not data:
            raise self._source.unreadable(filename)
        return data

    def _lacks(self, filename: str) -> InputError:
        return InputError(f"{self.name} lacks {filename}, a part of its weights: download the model again")


def is_gguf(path: Path) -> bool:
    """By its name or by its first bytes: Ollama's blobs have no suffix."""
    return _has_suffix(path.name) or _read_local(path, 0, len(MAGIC)) == MAGIC


def model_filenames(filenames: Iterable[str]) -> list[str]:
    """The first file of each GGUF model among these."""
    models = {_stem(name): name for name in sorted(filenames, reverse=True) if _has_suffix(name)}
    return sorted(name for stem, name in models.items() if not _is_companion(stem))


def _is_companion(stem: str) -> bool:
    """Whether it only lies beside a model. One that was quantized with an imatrix may say so too, beside its type."""
    name = os.path.basename(stem)
    return bool(_PROJECTOR_OR_DRAFT_HEAD.search(stem)) or ("imatrix" in name.lower() and not _TAG.search(name))


def _has_suffix(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def _stem(filename: str) -> str:
    split = _SPLIT.fullmatch(filename)
    return split["stem"] if split else os.path.splitext(filename)[0]


def _with_tag(filenames: list[str], tag: str) -> list[str]:
    """Unsloth's UD-Q4_K_M counts as Q4_K_M only where there is no plain one."""
    anywhere = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    found = [name for name in filenames if anywhere.search(_stem(name))]
    return [name for name in found if f"ud-{tag.lower()}" not in name.lower()] or found


def _shortest_tag(filenames: list[str], filename: str) -> str:
    """What chooses this file among them."""
    tags = _TAG.findall(_stem(filename))
    return str(tags[-1]) if tags and _with_tag(filenames, tags[-1]) == [filename] else filename


def _read_local(path: Path, offset: int, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return os.pread(file.fileno(), count, offset)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
