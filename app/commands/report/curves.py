"""Plot runs' metrics as small charts, in colors that are legible on both light and dark pages."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from ....eval.verdict import HIGHER_IS_BETTER, METRIC_NAMES

LOSSES = ("loss", "val_loss", "val_bpb")  # A chart of one of these may get a log scale.
MAX_POINTS = 300  # A longer curve is averaged down to this many points.
GRAY = "#8a8a8a"
BLUE = "#4c8fd6"
ORANGE = "#ea7317"
RUN_COLORS = (BLUE, ORANGE, "#3fa66b", "#c65bb5", "#c9a227", "#d9534f", "#38aab5", "#8f7ae0")
NO_OWN_CHART = ("step", "tokens", "seconds", "val_loss")
# These charts show a training metric and a validation metric together.
SHARED_CHARTS = {"loss": ["loss", "val_loss"], "reward": ["train_reward", "reward"]}
TITLES = METRIC_NAMES | {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "kl": "KL to the reference model",
    "clipped": "clip fraction",
    "signal": "fraction of groups with unequal rewards",
    "length": "tokens per episode",
    "cut_off": "fraction truncated",
    "tool_use": "fraction that used a tool",
    "value_loss": "value loss",
}


class History(NamedTuple):
    """What one run logged."""

    metrics: list[dict[str, Any]]
    before: dict[str, float]  # The validation metrics before training.
    best_step: int | None

    def points(self, name: str) -> np.ndarray:
        """Return a metric as rows of step and value."""
        records = [{"step": 0, **self.before}, *self.metrics]
        return np.array([(record["step"], record[name]) for record in records if name in record])


def draw_curves(history: History) -> dict[str, str]:
    """Return one run's charts as data URLs, by title."""
    if not history.metrics:
        return {}
    logged = ["reward" if name == "train_reward" else name for record in history.metrics for name in record]
    charts = {}
    for chart in dict.fromkeys(["loss", *history.before, *logged]):
        names = SHARED_CHARTS.get(chart, [chart])
        is_only_before = not any(name in logged for name in names)  # One point at step 0 makes no curve.
        if chart in NO_OWN_CHART or is_only_before:
            continue
        title = TITLES.get(chart, chart) + _direction(names[-1] if names[-1] in history.before else "")
        curves = [(history, name, ORANGE if name in history.before else BLUE) for name in names]
        charts[title] = _chart(curves, may_be_log=chart == "loss", has_legend=len(names) > 1)
    return charts


def draw_comparison(histories: Sequence[History]) -> dict[str, str]:
    """Return charts in which the runs are overlaid, each in its `run_color`, as data URLs by title."""
    titles = {
        name: f"validation {TITLES.get(name, name)}{_direction(name)}" for each in histories for name in each.before
    }
    titles |= {"train_reward": "training reward", "loss": "training loss", "lr": TITLES["lr"]}
    return {
        title: _chart([(each, name, run_color(index)) for index, each in enumerate(histories)], name in LOSSES)
        for name, title in titles.items()
        if any(len(each.points(name)) for each in histories)
    }


def run_color(index: int) -> str:
    return RUN_COLORS[index % len(RUN_COLORS)]


def _direction(name: str) -> str:
    if name not in HIGHER_IS_BETTER:
        return ""
    return f" ({'higher' if HIGHER_IS_BETTER[name] else 'lower'} is better)"


def _chart(curves: Sequence[tuple[History, str, str]], may_be_log: bool, has_legend: bool = False) -> str:
    """Return a chart as a data URL. Each curve is a run, the name of a metric, and a color."""
    figure = Figure(figsize=(3.8, 2.4))
    figure.subplots_adjust(left=0.17, right=0.97, top=0.96, bottom=0.2)
    axes = figure.subplots()
    for curve in curves:
        _plot(axes, *curve)
    low, high = axes.dataLim.intervaly
    if may_be_log and 0 < 20 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    if has_legend:
        axes.legend(frameon=False, labelcolor=GRAY, fontsize=9)
    axes.set_xlabel("step", color=GRAY, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(which="both", colors=GRAY, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GRAY)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _plot(axes: Axes, history: History, name: str, color: str) -> None:
    """Draw one metric. On a validation metric, a star marks the best step."""
    points = history.points(name)
    if not len(points):
        return
    bins = np.array_split(points, min(len(points), MAX_POINTS))
    steps, values = np.array([points_in_bin.mean(0) for points_in_bin in bins]).T
    label = "validation" if name in history.before else "training"
    axes.plot(steps, values, color=color, label=label, marker="o" if len(steps) < 30 else "", markersize=3)
    if name in history.before:
        best = points[points[:, 0] == history.best_step]
        axes.plot(*best.T, color=color, marker="*", markersize=12, linestyle="", gid="best")
