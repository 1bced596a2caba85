"""Plot the results of the speed benchmarks as a bar chart."""

from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..app.commands.report.curves import GRAY, ORANGE
from ..base.files import atomic_write


def draw_speeds(rows: list[dict[str, Any]], path: Path) -> None:
    """Draw one bar for Kindling's speedup over each baseline. A workload without a baseline is left out."""
    speedups: dict[str, float] = {}
    for work, group in groupby(rows, key=lambda row: row["work"]):
        ours, *baselines = (row for row in group if row["overall"] != "absent")
        for baseline in baselines:
            speedups[f"{work}\nvs. {baseline['by']}"] = ours["overall"] / baseline["overall"]
    figure = Figure(figsize=(6.4, 0.8 + 0.5 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), 0.6, color=ORANGE)
    axes.bar_label(bars, fmt="%.2f×", label_type="center", color="black")
    axes.axvline(1, color=GRAY, linewidth=1, linestyle="--", zorder=0)
    axes.set_xlabel("speed relative to the baseline", color=GRAY)
    axes.invert_yaxis()
    axes.tick_params(colors=GRAY, labelsize=9, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GRAY)
    with atomic_write(path) as temporary:
        figure.savefig(temporary, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)
