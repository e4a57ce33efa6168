"""Draws the README's plot from the tables of docs/benchmarks.md, so that the two cannot disagree. It times nothing."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
WIN, LOSS, INK = "#2a6fb0", "#b9622f", "#333333"


def cell(section: str, row: tuple[str, ...], column: str) -> float:
    """Of the first table under that heading, in the row that starts with those cells."""
    lines = re.search(rf"^#+ {re.escape(section)}\n.*?((?:^\|[^\n]*\n)+)", PAGE, re.MULTILINE | re.DOTALL)[1]
    header, _, *rows = ([x.strip() for x in line.strip("|").split("|")] for line in lines.splitlines())
    found = next(cells for cells in rows if tuple(cells[: len(row)]) == row)
    return float(re.search(r"[\d,.]+", found[header.index(column)])[0].replace(",", ""))


def throughput(tokens: str, peer: str) -> float:
    return cell("Throughput", (tokens,), "BiXT-Ti") / cell("Throughput", (tokens,), peer)


def speed_ups(row: str, *sizes: str) -> dict[str, float]:
    return {size: cell("Kernels", (row, size), "Speed-up") for size in sizes}


def groups() -> dict[str, dict[str, float]]:
    models = "BiXT-Ti/4, 1", "BiXT-Ti/16, 1", "DINOv2-S with prompts, 8"

    def leads(column: str) -> dict[str, float]:
        return {x.split()[0].rstrip(","): cell("Against the runtimes", (x,), column) for x in models}

    return {
        "Inference, best accurate precision\nagainst ONNX Runtime or OpenVINO": leads("Lead at best"),
        "Inference in float32\nagainst ONNX Runtime or OpenVINO": leads("Lead in fp32"),
        "Tree Cross Attention\nagainst fused attention": speed_ups(
            "Tree Cross Attention ³", "256 tokens", "4,096 tokens", "65,536 tokens"
        ),
        "Selective scan\nagainst mambapy or transformers": speed_ups("Selective scan", "197 tokens", "3,137 tokens"),
        "Bi-directional attention\nagainst plain or fused PyTorch": speed_ups(
            "Bi-directional attention", "3,136 tokens", "9,216 tokens"
        ),
        "BiXT-Ti\nagainst timm's DeiT-Ti": {f"{n} tokens": throughput(n, "DeiT-Ti") for n in ("196", "3,136", "9,216")},
        "BiXT-Ti\nagainst Swin-T, which merges tokens": {
            f"{n} tokens": throughput(n, "Swin-T") for n in ("196", "9,216")
        },
        "VPT training step\nagainst stock transformers": speed_ups("VPT-deep, a training step ³", "16 × 224²"),
    }


def draw(ratios: dict[str, dict[str, float]]) -> Figure:
    figure = Figure((8.6, 6.9), dpi=90)
    axes, y = figure.add_axes((0.47, 0.08, 0.51, 0.86)), 0.0
    beside = {"transform": axes.get_yaxis_transform(), "va": "center", "color": INK, "size": 9.5}
    for name, cases in ratios.items():
        ours, peer = name.split("\n")
        middle = y + (len(cases) - 1) / 2
        axes.text(-0.9, middle - 0.35, ours, weight="bold", **beside)
        axes.text(-0.9, middle + 0.4, peer, **beside | {"size": 8.5})
        for case, ratio in cases.items():
            axes.barh(y, ratio - 1, 0.72, left=1, color=WIN if ratio >= 1 else LOSS)
            axes.text(-0.02, y, case, ha="right", **beside)
            text = f"{ratio:.0f}×" if ratio >= 10 else f"{round(ratio, 2):g}×"
            axes.text(max(ratio, 1) * 1.08, y, text, va="center", color=INK, size=9.5, weight="bold")
            y += 1
        y += 0.9
    axes.set(xscale="log", xlim=(0.3, 1000), ylim=(y - 1.1, -0.8), yticks=[])
    axes.set_xticks([1, 10, 100], ["1×", "10×", "100×"])
    axes.set_xlabel("foveal's speed over the peer's (log scale)", color=INK)
    axes.minorticks_off()
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.text(
        0.011,
        0.965,
        "Two cores of an EPYC or a Xeon; forward passes in float32, but for the first and the last",
        color=INK,
    )
    return figure


if __name__ == "__main__":
    draw(groups()).savefig(DOCS / "images" / "speed.png")
