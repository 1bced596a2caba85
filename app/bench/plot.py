"""Speeds beside their peers, as one picture."""

from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ...model.storage import draft
from ..curves import HELD_OUT, INK


def draw_speeds(rows: list[dict[str, Any]], path: Path) -> None:
    """A bar is a ratio to a peer. Work that had none is left out."""
    bars: dict[str, float] = {}
    for work, group in groupby(rows, key=lambda row: row["work"]):
        ours, *peers = (row for row in group if row["overall"] != "absent")
        bars |= {f"{work}\nbeside {peer['by']}": ours["overall"] / peer["overall"] for peer in peers}
    figure = Figure(figsize=(6.4, 0.8 + 0.5 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()), 0.6, color=HELD_OUT)
    axes.bar_label(drawn, fmt="%.2f×", label_type="center", color="black")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--", zorder=0)
    axes.set_xlabel("speed, where the peer's is 1", color=INK)
    axes.invert_yaxis()
    axes.tick_params(colors=INK, labelsize=9, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(INK)
    with draft(path) as temporary:
        figure.savefig(temporary, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)
