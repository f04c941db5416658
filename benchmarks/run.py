"""`make bench`. Run nothing else meanwhile. The first run builds the peers; all the rows take over an hour."""

import argparse
import sys

from benchmarks import (
    agent_turn,
    experts,
    formats,
    models,
    peers,
    python_share,
    quality,
    speculation,
    spilling,
    startup,
)
from benchmarks.workloads import THREADS, WORKLOADS, smol
from tonnage.kernels.cpu.builds import choose_build

_CHOICES = {
    "parts": [
        "peers",
        "formats",
        "agent-turn",
        "startup",
        "python",
        "spilling",
        "experts",
        "speculation",
        "draft-model",
        "gguf",
    ],
    "sizes": models.NAMES,
    "precisions": list(peers.FLAGS),
    "works": list(WORKLOADS),
    "peers": ["llama.cpp", "openvino"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in _CHOICES.items():
        parser.add_argument(f"--{name}", nargs="*", choices=choices, default=choices)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the best of this many")
    parser.add_argument("--baseline", help="the `tonnage` command of another checkout, to time as one more peer")
    asked = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{choose_build()} build, {THREADS} threads")

    for (size, precision), works in peers.ROWS.items() if "peers" in asked.parts else ():
        works = [work for work in works if work in asked.works]
        if works and size in asked.sizes and precision in asked.precisions:
            peers.compare(size, precision, works, asked.peers, asked.runs, asked.baseline)
    if "formats" in asked.parts:
        formats.measure(models.model_named("moe"), asked.runs)
    if "agent-turn" in asked.parts:
        agent_turn.measure(models.model_named("hybrid"), asked.runs)
    if "startup" in asked.parts:
        startup.measure(asked.runs)
    if "python" in asked.parts:
        python_share.measure(asked.runs)
    if "spilling" in asked.parts:
        spilling.measure(smol("360M"), asked.runs)
    if "experts" in asked.parts:
        experts.measure(models.model_named("moe"), asked.runs, "llama.cpp" in asked.peers)
    if "speculation" in asked.parts:
        speculation.measure_ngrams(smol("360M"), asked.runs)
    if "draft-model" in asked.parts:
        speculation.measure_draft_model(smol("1.7B"), smol("135M"), asked.runs)
    if "gguf" in asked.parts:
        quality.compare_gguf()


if __name__ == "__main__":
    main()
