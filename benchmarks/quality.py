"""What each lossy option, and spilling, changes in the results: python -m benchmarks.quality [weights kv spill gguf]

`gguf` compares Tonnage with llama.cpp on one file.

The text is the language reference that ships with Python (pydoc_data).
"""

import math
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.served import Served
from benchmarks.workloads import smol

TEXT = " ".join("\n".join(topics.values()).split())[:120_000]
CONTEXT, CHUNKS = 512, 24
TOP = 20
GGUF_MODEL, GGUF_CHUNKS = "HuggingFaceTB/SmolLM3-3B", 4
AWKWARD_TEXT = """\
Déjà vu: Ångström, naïve façade, Straße, Việt Nam, nhiều việc, cafe\u0301, İstanbul, Ελληνικά, привет, مرحبا, नमस्ते.
你好\uff0c世界。日本語のテキストとカタカナ、한국어 문장입니다. 🦙🚀 👩\u200d👩\u200d👧 🇫🇷 ✅ ❤\ufe0f
def f(x: int = 1234567) -> str:\r\n\t\treturn f"{x:>08,d}\\n"  # I'LL say it's 3.14159e-10   \n\n\n
    for (auto& [k, v] : m) { std::cout << k << "=>" << v; }  // </div><|im_start|>user<think></think><|im_end|>
"""


def tokens_of(served: Served, count: int) -> list[int]:
    return served.tokenize(prompt=TEXT)[:count]


def perplexity(*flags: str) -> float:
    with closing(Served(smol("360M"), *flags)) as served:
        return _perplexity_of(served, CHUNKS)


def _perplexity_of(served: Served, chunks: int) -> float:
    """As llama-perplexity takes it: over the second half of each chunk."""
    tokens, logprobs = tokens_of(served, CONTEXT * chunks), []
    for start in range(0, len(tokens), CONTEXT):
        choice = served.complete(tokens[start : start + CONTEXT], 1, echo=True, logprobs=0)
        logprobs += choice["logprobs"]["token_logprobs"][CONTEXT // 2 + 1 : CONTEXT]
    return math.exp(-sum(logprobs) / len(logprobs))


def _report(name: str, value: float, base: float) -> None:
    print(f"{name:<22}perplexity {value:.4f}  {value / base - 1:+.2%}", flush=True)


def compare_weights(base: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        text.write_text(TEXT)
        theirs = {p: LlamaCpp(smol("360M"), p).perplexity(text, CONTEXT, CHUNKS) for p in ("16-bit", "int8", "int4")}
    for precision, value in theirs.items():
        _report(f"llama.cpp, {precision}", value, theirs["16-bit"])
    for precision in ("int8", "int4"):
        _report(f"--quantization {precision}", perplexity("--quantization", precision), base)


def compare_gguf() -> None:
    """Both engines on the same Q4_K_M file: their token ids, and their perplexity."""
    peer, sample = LlamaCpp(GGUF_MODEL, "Q4_K_M"), TEXT + AWKWARD_TEXT
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        text.write_bytes(sample.encode())
        their_tokens, base = peer.tokenize(text), peer.perplexity(text, CONTEXT, GGUF_CHUNKS)
    _report("llama.cpp, Q4_K_M", base, base)
    for name, flags in (("Tonnage, Q4_K_M", ()), ("with int8 activations", ("--activation-dtype", "int8"))):
        with closing(Served(str(peer.file("Q4_K_M")), "--max-model-len", CONTEXT + 1, *flags)) as served:
            _report(name, _perplexity_of(served, GGUF_CHUNKS), base)
            tokens = served.tokenize(prompt=sample)
    print(f"{len(tokens):,} token ids: {'equal to' if tokens == their_tokens else 'NOT those of'} llama.cpp's")


def compare_kv(base: float) -> None:
    for dtype in ("int8", "fp8", "fp8_e5m2"):
        _report(f"KV cache in {dtype}", perplexity("--kv-cache-dtype", dtype), base)


def compare_spilled(length: int = 8000) -> None:
    """KL divergence over each position's likeliest tokens, with all the others counted as one."""

    def distributions(*flags: object) -> list[dict[str, float]]:
        with closing(Served(smol("135M"), *flags)) as served:
            choice = served.complete(tokens_of(served, length), 1, prompt_logprobs=TOP)
            assert not flags or served.metric("tonnage:spill_read_bytes_total") > 0, "nothing was spilled"
            rows = choice["prompt_logprobs"][1:]
            return [{token: math.exp(entry["logprob"]) for token, entry in row.items()} for row in rows]

    token_bytes = 23040
    resident, spilled = distributions(), distributions("--kv-cache-memory-bytes", 8192 // 16 * token_bytes)
    divergences, agreeing = [], 0
    for p, q in zip(resident, spilled, strict=True):
        pairs = [(p[token], q[token]) for token in p.keys() & q.keys()]
        pairs.append(tuple(max(1e-9, 1 - sum(side)) for side in zip(*pairs, strict=True)))
        divergences.append(sum(a * math.log(a / b) for a, b in pairs))
        agreeing += max(p, key=p.__getitem__) == max(q, key=q.__getitem__)
    mean, count = sum(divergences) / len(divergences), len(divergences)
    print(f"spilled, pool of 1/16: mean KL {mean:.1e}, largest {max(divergences):.1e}; top token {agreeing} of {count}")


def main(parts: list[str]) -> None:
    if {"weights", "kv"} & set(parts):
        base = perplexity()
        _report("Tonnage, 16-bit", base, base)
    if "weights" in parts:
        compare_weights(base)
    if "kv" in parts:
        compare_kv(base)
    if "spill" in parts:
        compare_spilled()
    if "gguf" in parts:
        compare_gguf()


if __name__ == "__main__":
    main(sys.argv[1:] or ["weights", "kv", "spill", "gguf"])
