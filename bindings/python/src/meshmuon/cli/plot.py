"""Draws the modelled timeline."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from . import text
from .errors import InputError, require
from .text import Json

_FORMATS = (".png", ".svg", ".pdf")
_MAX_LANES = 16
_COLOURS = {"gather": "#E69F00", "compute": "#0072B2", "scatter": "#009E73", "share": "#CC79A7"}
_LABELS = {**text.EXCHANGES, "compute": "Newton-Schulz"}


def check(path: Path) -> None:
    """Fails now if the picture could not be drawn later."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot {path}: the name must end in one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"--plot {path}: there is no folder {path.parent}")
    require("matplotlib", "plot", "--plot")


def draw(report: Json, path: Path) -> None:
    ranks = _ranks_to_show(report)
    heights = [1.0 + 0.22 * len(ranks), 0.3 * len(text.shown_plans(report))]
    figures = require("matplotlib.figure", "plot", "--plot")
    figure = figures.Figure(figsize=(10, sum(heights) + 2), dpi=120, layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=heights)
    _draw_timeline(upper, report, ranks)
    _draw_totals(lower, report)
    for axes in (upper, lower):
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    name = Path(report["model"]).name or report["model"]
    name = report["source"] if name == "config.json" else text.printable(name)
    figure.suptitle(f"Modelled Muon step of {name} on {text.mesh(report)}", parse_math=False)
    figure.supxlabel("\n".join(text.assumptions(report)), fontsize="small", color="0.35")
    figure.savefig(path)


def _ranks_to_show(report: Json) -> list[int]:
    """All of them, or an even sample from the least loaded to the busiest."""
    by_load = np.argsort([rank["flops"] for rank in report["ranks"]], kind="stable")
    places = np.linspace(0, len(by_load) - 1, min(len(by_load), _MAX_LANES)).round().astype(int)
    return sorted(by_load[places].tolist())


def _draw_timeline(axes: Any, report: Json, ranks: list[int]) -> None:
    buckets = report["modelled_timeline"]
    # One lane cannot show every pipeline stage's exchanges, so it has the slowest one's.
    last = max(
        buckets, key=lambda b: max(end for _, end in (*b["compute"], b["scatter"], b["share"]))
    )
    shown = [bucket for bucket in buckets if bucket["stage"] == last["stage"]]
    lanes = [(0, kind, [bucket[kind] for bucket in shown]) for kind in text.EXCHANGES]
    for lane, rank in enumerate(ranks, 1):
        lanes.append((lane, "compute", [bucket["compute"][rank] for bucket in buckets]))
    legend = {}
    for lane, kind, intervals in lanes:
        bars = [(1e3 * start, 1e3 * (end - start)) for start, end in intervals if end > start]
        style = {"facecolor": _COLOURS[kind], "edgecolor": "white", "linewidth": 0.4}
        legend[_LABELS[kind]] = axes.broken_barh(bars, (lane - 0.4, 0.8), **style)

    link = f"stage {last['stage']} exchanges" if len(shown) < len(buckets) else "exchanges"
    axes.set_yticks(range(len(ranks) + 1), [link, *(f"rank {rank}" for rank in ranks)])
    axes.set_xlim(0, 1e3 * report["modelled"]["meshmuon"]["step_seconds"])
    axes.set_xlabel("modelled time (ms); a block is one bucket")
    if len(ranks) < len(report["ranks"]):
        axes.set_ylabel(f"{len(ranks)} of {len(report['ranks']):,} ranks")
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "frameon": False}
    axes.legend(legend.values(), legend.keys(), **place)


def _draw_totals(axes: Any, report: Json) -> None:
    seconds = {name: step["step_seconds"] for name, step in text.shown_plans(report).items()}
    colours = [_COLOURS["compute"], *["0.6"] * (len(seconds) - 1)]
    bars = axes.barh(list(seconds), [1e3 * value for value in seconds.values()], color=colours)
    axes.bar_label(bars, [text.amount(value, "s") for value in seconds.values()], padding=4)
    axes.margins(x=0.1)
    axes.set_xlabel("modelled step time (ms)")
