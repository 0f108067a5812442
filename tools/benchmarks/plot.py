"""Draw the figures that `--results` collected: python tools/benchmarks/plot.py RESULTS PICTURE"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    figure = Figure(figsize=(8, 0.6 + 0.45 * len(results)), layout="constrained")
    axes = figure.subplots()
    for work, contenders in results.items():
        (_, ours), (peer_name, peer) = contenders.items()
        speed = statistics.median(peer) / statistics.median(ours)
        spread = [[max(speed - min(peer) / max(ours), 0)], [max(max(peer) / min(ours) - speed, 0)]]
        bars = axes.barh(work, speed, xerr=spread, color="#2563b8", height=0.6)
        axes.bar_label(bars, [f"{speed:.1f}x  {peer_name.partition(',')[0]}"], padding=6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.5)
    axes.set_xlabel("speed, as a multiple of the named peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], dpi=110)
