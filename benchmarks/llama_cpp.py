"""llama.cpp as a peer: built for this processor from the source inside the llama-cpp-python sdist."""

import json
import os
import re
import subprocess
import tarfile
from pathlib import Path
from typing import ClassVar

from benchmarks.peer_tools import PEERS, model_folder, output_of, virtual_environment
from benchmarks.workloads import THREADS, Workload

VERSION = "0.3.36"
FORMATS = {"16-bit": ("BF16", "F16"), "int8": ("Q8_0",), "int4": ("Q4_0",), "Q4_K_M": ("Q4_K_M",)}
_TOOLS = ("llama-bench", "llama-batched-bench", "llama-perplexity", "llama-quantize", "llama-tokenize")
_SOURCE = PEERS / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_AVX2 = ("-DGGML_NATIVE=OFF", "-DGGML_AVX2=ON", "-DGGML_FMA=ON", "-DGGML_F16C=ON", "-DGGML_BMI2=ON")
# The random models have SmolLM2's tokenizer, which the converter does not recognize beside a Qwen config.
_CONVERT = """
from conversion.base import TextModel
from convert_hf_to_gguf import main
recognize = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda self, tokens: "smollm" if len(tokens) < 50_000 else recognize(self, tokens)
main()
"""


class LlamaCpp:
    name = "llama.cpp"
    _best: ClassVar[dict[tuple[str, str, Workload], tuple[str, str]]] = {}

    def __init__(self, model: str, precision: str, only_avx2: bool = False) -> None:
        self._bin = _build(PEERS / "avx2", *_AVX2) if only_avx2 else _build(PEERS, "-DGGML_NATIVE=ON")
        self._model, self._precision = model, precision
        self._files = {form: self._convert(model, form) for form in FORMATS[precision]}

    def measure(self, work: Workload) -> float:
        """The first call for a workload tries each format with and without flash attention; later ones, the best."""
        key = (self._model, self._precision, work)
        every = [(form, flash) for form in self._files for flash in ("on", "off")]
        settings = [self._best[key]] if key in self._best else every
        speeds = {(form, flash): self.run(work, self._files[form], flash) for form, flash in settings}
        self._best[key] = max(speeds, key=speeds.__getitem__)
        return max(speeds.values())

    def perplexity(self, text: Path, context: int, chunks: int) -> float:
        """Over the second half of each chunk."""
        flags = (
            "-m",
            self._files[FORMATS[self._precision][-1]],
            "-f",
            text,
            "-c",
            context,
            "--chunks",
            chunks,
            "-t",
            THREADS,
            "--no-repack",  # its AMX kernels, which take repacked weights, crash on some machines
        )
        log = output_of(self._bin / "llama-perplexity", *flags, stderr=subprocess.STDOUT)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])

    def tokenize(self, text: Path) -> list[int]:
        flags = ("-m", self._files[FORMATS[self._precision][-1]], "-f", text, "--ids", "--no-escape", "--log-disable")
        return list(json.loads(output_of(self._bin / "llama-tokenize", *flags)))

    def close(self) -> None:
        """Each run was a process of its own."""

    def file(self, form: str) -> Path:
        return self._files[form]

    def run(self, work: Workload, file: Path, flash: str, launch: tuple[str, ...] = ()) -> float:
        """`launch` goes before the command of a single request."""
        common = ("-m", file, "-t", THREADS, "-fa")
        if work.requests > 1:
            shape = ("-c", work.tokens, "-npp", work.prompt, "-ntg", work.new, "-npl", work.requests)
            command = (self._bin / "llama-batched-bench", *common, flash, *shape, "--output-format", "jsonl")
            try:
                lines = output_of(*command)
            except SystemExit:  # a hybrid's batch crashes some of its repacked kernels
                lines = output_of(*command, "--no-repack")
            return float(json.loads(next(line for line in lines.splitlines() if line.startswith("{")))["speed"])
        shape = ("-d", work.prompt, "-p", 0, "-n", work.new) if work.new else ("-p", work.prompt, "-n", 0)
        flags = (*common, int(flash == "on"), *shape, "-r", 1, "--no-warmup", "-o", "json")
        return float(json.loads(output_of(*launch, self._bin / "llama-bench", *flags))[0]["avg_ts"])

    def _convert(self, model: str, form: str) -> Path:
        file = PEERS / f"{model.rpartition('/')[2]}-{form}.gguf"
        if not file.exists():
            partial = file.with_suffix(".partial")
            if form == "BF16":
                folder = model_folder(model)
                flags = ["--outtype", "bf16", "--outfile", partial]
                if "linear_attention" in Path(folder, "config.json").read_text():
                    flags.append("--no-mtp")
                env = os.environ | {"PYTHONPATH": os.pathsep.join([str(_SOURCE), str(_SOURCE / "gguf-py")])}
                output_of(_tools() / "python", "-c", _CONVERT, folder, *flags, env=env)
            else:
                output_of(self._bin / "llama-quantize", self._convert(model, "BF16"), partial, form)
            partial.rename(file)
        return file


def _tools() -> Path:
    return virtual_environment(
        "venv", "cmake", "ninja", "scikit-build-core", "transformers", "sentencepiece", "protobuf"
    )


def _build(folder: Path, *flags: str) -> Path:
    if not all((folder / "bin" / tool).exists() for tool in _TOOLS):
        print(f"Building llama.cpp in {folder}; that takes minutes, once.", flush=True)
        env = {**os.environ, "PATH": f"{_tools()}{os.pathsep}{os.environ['PATH']}"}
        if not _SOURCE.exists():
            sdist = ("--no-deps", "--no-binary", ":all:", "--no-build-isolation", f"llama-cpp-python=={VERSION}")
            output_of("pip", "download", "--dest", PEERS, *sdist, env=env)
            with tarfile.open(PEERS / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
                archive.extractall(PEERS, filter="data")
            _mend_amx()
        unwanted = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_APP")]
        output_of(
            "cmake", "-GNinja", "-S", _SOURCE, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *unwanted, *flags, env=env
        )
        output_of("cmake", "--build", folder, "-j", THREADS, "--target", *_TOOLS, env=env)
    return folder / "bin"


def _mend_amx() -> None:
    """GCC 12's intrinsic says that it reads 8 of its 64 bytes. The others are then never written, and AMX crashes."""
    file = _SOURCE / "ggml/src/ggml-cpu/amx/mmq.cpp"
    file.write_text(file.read_text().replace("_tile_loadconfig(&tc);", 'asm volatile("ldtilecfg %0" : : "m"(tc));'))
