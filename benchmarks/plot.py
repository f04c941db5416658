"""Draws docs/performance.svg from the AMD processor's table in docs/performance.md. It needs matplotlib."""

import itertools
import re
from pathlib import Path

import matplotlib.pyplot as plt

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_PEERS = {"llama.cpp": "#2f6db5", "OpenVINO": "#d9922b"}


def read_rows() -> list[tuple[str, list[float]]]:
    """Each row's name, and its ratio to each peer. An empty cell of the name repeats the one above."""
    lines = itertools.dropwhile(lambda line: "| To OpenVINO |" not in line, _PAGE.read_text().splitlines())
    rows, name = [], ["", "", ""]
    for line in list(itertools.takewhile(bool, lines))[2:]:
        cells = [cell.strip() for cell in line.split("|")[1:]]
        name = [cell or above for cell, above in zip(cells, name, strict=False)]
        ratios = [float(re.findall(r"[\d.]+", cell)[0]) for cell in cells[4:6]]
        rows.append((", ".join(name).removeprefix("SmolLM2-"), ratios))
    return rows


def main() -> None:
    names, ratios = zip(*read_rows(), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tonnage", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 0.32 * len(names) + 1), layout="constrained")
    for index, (peer, colour) in enumerate(_PEERS.items()):
        places = [row + 0.4 * index - 0.2 for row in range(len(names))]
        axes.barh(places, [each[index] for each in ratios], 0.38, color=colour, label=f"to {peer}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Tonnage's speed as a multiple of the peer's", ylim=(len(names) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(_PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
