"""A run's metrics as small charts, which read on a light page and on a dark one."""

import base64
import io
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..trainer.progress import MEASURE_NAMES

MOST_POINTS = 300
INK, TRAINING, HELD_OUT = "#8a8a8a", "#4c8fd6", "#ea7317"
NOT_DRAWN = ("step", "tokens", "seconds", "val_loss")


def draw_curves(metrics: list[dict[str, Any]], before: dict[str, float]) -> dict[str, str]:
    """Each chart's title, and its picture as a data: address."""
    lines = [{"step": 0, **before}, *metrics]
    names = dict.fromkeys(["loss", *before, *(name for line in metrics for name in line)] if metrics else [])
    titles = MEASURE_NAMES | {"lr": "learning rate", "grad_norm": "gradient norm"}
    charts = {name: [name, "val_loss"] if name == "loss" else [name] for name in names if name not in NOT_DRAWN}
    return {titles.get(title, title): _chart(lines, series, before) for title, series in charts.items()}


def _chart(lines: list[dict[str, Any]], names: list[str], held_out: dict[str, float]) -> str:
    figure = Figure(figsize=(3.8, 2.4))
    figure.subplots_adjust(left=0.17, right=0.97, top=0.96, bottom=0.2)
    axes = figure.subplots()
    for name in names:
        points = np.array([(line["step"], line[name]) for line in lines if name in line]).reshape(-1, 2)
        if len(points):
            means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), MOST_POINTS))])
            colour, label = (HELD_OUT, "held out") if name in held_out else (TRAINING, "training")
            axes.plot(*means.T, color=colour, label=label, marker="o" if len(means) < 30 else "", markersize=3)
    if "loss" in names:
        low, high = axes.dataLim.intervaly
        axes.set_yscale("log" if low > 0 and math.log10(high / low) > 1.3 else "linear")
        axes.legend(frameon=False, labelcolor=INK, fontsize=9)
    axes.set_xlabel("step", color=INK, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(which="both", colors=INK, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(INK)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
