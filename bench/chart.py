"""Draws Ferrule's speed-up over the faster peer as an SVG file, with a panel for each JSON file of times."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from measure import speed_up

FASTER, SLOWER = "#2a78b5", "#d1603d"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", nargs="+", metavar="TITLE=FILE", help="files that run.py saved with --json")
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/speed.svg"))
    arguments = parser.parse_args()
    panels = {
        title: json.loads(Path(file).read_text()) for title, file in (text.rsplit("=", 1) for text in arguments.panels)
    }

    heights = [len(cases) + 1 for cases in panels.values()]
    figure = Figure(figsize=(7, 0.23 * sum(heights) + 0.8), layout="constrained")
    rows = figure.subplots(len(panels), 1, sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, cases) in zip(rows, panels.items(), strict=True):
        gains = [speed_up(times) for times in cases.values()]
        colours = [FASTER if gain >= 1 else SLOWER for gain in gains]
        bars = axes.barh(list(cases), [gain - 1 for gain in gains], left=1, color=colours)
        axes.bar_label(bars, [f"{gain:.2f}" for gain in gains], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.use_sticky_edges = False
        axes.margins(x=0.12, y=0.02)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    rows[-1].set_xlabel("Speed-up over the faster peer")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ferrule"}):
        figure.savefig(
            arguments.output, metadata={"Date": None, "Creator": None} if arguments.output.suffix == ".svg" else {}
        )


if __name__ == "__main__":
    main()
