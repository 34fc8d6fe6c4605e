"""Pictures of a projection and of a sweep. They need Matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fheaccel.accel.report import Projection, format_si
from fheaccel.accel.sweeps import Point, pareto_front
from fheaccel.support.plots import figure
from fheaccel.support.text import printable


def timeline(projection: Projection, path: Path, force: bool = False) -> None:
    """The use of each resource from start to end."""
    rows = projection.timeline
    with figure(path, 9, 1 + 0.6 * len(rows), force) as made:
        panels = made.subplots(len(rows), sharex=True, squeeze=False)[:, 0]
        for panel, (name, use) in zip(panels, rows.items(), strict=True):
            colour = "tab:red" if name == projection.bottleneck else "tab:blue"
            panel.stairs(use, np.linspace(0, 100, len(use) + 1), fill=True, color=colour)
            panel.set(xlim=(0, 100), ylim=(0, 1), yticks=[])
            label = printable(f"{name} {projection.utilisation[name]:.0%}")
            panel.set_ylabel(label, rotation=0, ha="right", va="center")
        panels[-1].set_xlabel("% of the schedule")
        seconds = format_si(projection.seconds, "s")
        made.suptitle(printable(f"{projection.workload} on {projection.chip}: {seconds}"))


def trade_off(points: Sequence[Point], path: Path, force: bool = False) -> None:
    """Time against area, of those that have both."""
    known = {x: x.result for x in points if x.result and x.result.area_mm2}
    places = {x: (result.area_mm2 or 0, 1e3 * result.seconds) for x, result in known.items()}
    front, first = list(pareto_front(points)), next(iter(known.values()))
    with figure(path, 7, 5, force) as made:
        axes = made.subplots()
        axes.plot(*zip(*places.values(), strict=True), "o", color="tab:gray", label="all points")
        line = zip(*(places[x] for x in front), strict=True)
        axes.plot(*line, "o-", color="tab:red", drawstyle="steps-post", label="Pareto front")
        for point in front:
            label = printable(", ".join(map(str, point.values.values())))
            axes.annotate(label, places[point], xytext=(5, 5), textcoords="offset points", size=8)
        axes.set(xlabel="area, mm2", ylabel="projected time, ms")
        axes.set_title(printable(f"{first.workload} on {first.chip}"))
        axes.legend(title=printable(", ".join(front[0].values)))
        axes.margins(0.15)
