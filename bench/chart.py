#!/usr/bin/env python3
"""Draw the speed-ups in the files that `race.py --json` writes, one panel for each.

chart.py OUT.svg TITLE=FILE ...
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("races", nargs="+", metavar="TITLE=FILE")
    args = parser.parse_args()
    # Text stays text, and the same figures give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "corten", "font.size": 9})
    size = (4.6 * len(args.races), 4.2)
    figure, panels = pyplot.subplots(1, len(args.races), figsize=size, sharex=True, squeeze=False, layout="constrained")
    for panel, race in zip(panels[0], args.races, strict=True):
        title, _, file = race.partition("=")
        gains = json.loads(Path(file).read_text())["gains"]
        speeds, names = zip(*sorted((gain["ms"], name) for name, gain in gains.items()), strict=True)
        bars = panel.barh(names, speeds, color=["#b5532a" if speed >= 1 else "#888888" for speed in speeds])
        panel.bar_label(bars, fmt="%.2f", padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=f"{title}: {statistics.geometric_mean(speeds):.2f}x", xlabel="speed over the best peer")
        panel.margins(x=0.12, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
