"""The files of routed experts that are on disk: one for each layer, with its experts packed and in order."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from tonnage.core.files.pack_cache import PackCache
from tonnage.core.sizes import format_bytes
from tonnage.kernels.interface import HostBytes
from tonnage.runner.offload.stores import DirectFile, SpillFile, disk_failure

logger = logging.getLogger("tonnage")


class ExpertLayer(NamedTuple):
    """One layer's routed experts, as a store sees them."""

    num_experts: int
    one_bytes: int
    described: str  # all that their bytes depend on, besides the checkpoint and the code that packs them
    pack: Callable[[int, HostBytes], None]  # puts an expert in zeroed memory


def packed_files(
    layers: Mapping[int, ExpertLayer],
    folder: Path,
    stamps: Mapping[Path, object] | None,
    spill_bytes: int,
    buffer: HostBytes,
    advance: Callable[[int], None],
) -> dict[int, DirectFile]:
    """A file for each layer: from the pack cache, where it is written first if it is not there.

    `stamps` are those of the checkpoint's files. Weights that have none are written to temporary files.
    """
    files: dict[int, DirectFile] = {}
    with contextlib.ExitStack() as opened:

        def keep(index: int, file: DirectFile) -> None:
            files[index] = opened.enter_context(contextlib.closing(file))

        if stamps is None:
            for index, layer in layers.items():
                keep(index, SpillFile(folder))
                _write(layer, files[index], buffer)
                advance(layer.num_experts * layer.one_bytes)
        else:
            cache = PackCache(folder, stamps)
            described = f"the packed experts in {cache.folder}"
            try:
                for index, file in _from_cache(layers, cache, described, spill_bytes, buffer):
                    keep(index, DirectFile(file, described))
                    advance(layers[index].num_experts * layers[index].one_bytes)
            except OSError as error:
                raise disk_failure("write", described, error) from None
        opened.pop_all()
    return files


def _from_cache(
    layers: Mapping[int, ExpertLayer], cache: PackCache, described: str, spill_bytes: int, buffer: HostBytes
) -> Iterator[tuple[int, FileIO]]:
    """Those that are there come first, so that making room for the others leaves them alone."""
    missing: dict[int, tuple[str, str]] = {}
    sizes = {index: layer.num_experts * layer.one_bytes for index, layer in layers.items()}
    for index, layer in layers.items():
        # The first expert, freshly packed, stands for the kernels' layout, which differs between builds and releases.
        contents = layer.described, hashlib.sha256(_packed(layer, 0, buffer).data).hexdigest()
        if file := cache.open(contents, sizes[index]):
            yield index, file
        else:
            missing[index] = contents
    missing_bytes = sum(sizes[index] for index in missing)
    if missing:
        logger.info("Packing %s of experts into %s, for later starts too", format_bytes(missing_bytes), cache.folder)
    cache.make_room(missing_bytes + spill_bytes)
    for index, contents in missing.items():

        def write(file: FileIO, index: int = index) -> None:
            with contextlib.closing(DirectFile(FileIO(os.dup(file.fileno()), "r+"), described)) as direct:
                _write(layers[index], direct, buffer)

        yield index, cache.create(contents, sizes[index], write)
        missing_bytes -= sizes[index]
        cache.make_room(missing_bytes + spill_bytes)  # other ranks, which write too, counted on the same free space


def _write(layer: ExpertLayer, file: DirectFile, buffer: HostBytes) -> None:
    for expert in range(layer.num_experts):
        file.write(expert * layer.one_bytes, _packed(layer, expert, buffer))


def _packed(layer: ExpertLayer, expert: int, buffer: HostBytes) -> HostBytes:
    place = buffer[: layer.one_bytes]
    place[:] = 0
    layer.pack(expert, place)
    return place
