"""Draw a bar chart of the speed-ups that the benchmarks saved with `--results`."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    """Write a picture with one bar for each benchmark in the results file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file that --results wrote")
    parser.add_argument("picture", type=Path, help="the image file to write")
    options = parser.parse_args()

    results = json.loads(options.results.read_text())
    figure = Figure(figsize=(8, 0.6 + 0.45 * len(results)), layout="constrained")
    axes = figure.subplots()
    for work, contenders in results.items():
        (_, seconds), (peer_name, peer_seconds) = contenders.items()
        speed = statistics.median(peer_seconds) / statistics.median(seconds)
        # The error bar spans the worst and the best ratio between any two repeats.
        worst = min(peer_seconds) / max(seconds)
        best = max(peer_seconds) / min(seconds)
        error_bar = [[max(speed - worst, 0)], [max(best - speed, 0)]]
        bars = axes.barh(work, speed, xerr=error_bar, color="#2563b8", height=0.6)
        axes.bar_label(bars, [f"{speed:.1f}x  {peer_name.partition(',')[0]}"], padding=6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.5)
    axes.set_xlabel("speed, as a multiple of the named peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
