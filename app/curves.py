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
PAIRED = {"loss": ["loss", "val_loss"], "reward": ["train_reward", "reward"]}
TITLES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "kl": "KL from the start",
    "clipped": "share clipped",
    "signal": "share of groups with signal",
    "length": "tokens in an episode",
    "cut_off": "share cut off",
    "tool_use": "share that used a tool",
    "value_loss": "critic's loss",
}


def draw_curves(metrics: list[dict[str, Any]], before: dict[str, float]) -> dict[str, str]:
    """Each chart's title, and its picture as a data: address."""
    lines = [{"step": 0, **before}, *metrics]
    logged = ("reward" if name == "train_reward" else name for line in metrics for name in line)
    names = [name for name in dict.fromkeys(["loss", *before, *logged] if metrics else []) if name not in NOT_DRAWN]
    return {(MEASURE_NAMES | TITLES).get(name, name): _chart(lines, PAIRED.get(name, [name]), before) for name in names}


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
    if len(names) > 1:
        low, high = axes.dataLim.intervaly
        axes.set_yscale("log" if "loss" in names and low > 0 and math.log10(high / low) > 1.3 else "linear")
        axes.legend(frameon=False, labelcolor=INK, fontsize=9)
    axes.set_xlabel("step", color=INK, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(which="both", colors=INK, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(INK)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
