"""`fheaccel project` over several values of a chip's keys."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fheaccel.accel import plot as plots
from fheaccel.accel.chip import Chip
from fheaccel.accel.report import Projection
from fheaccel.accel.sweeps import Point, pareto_front
from fheaccel.cli.output import harmless, show, show_json, table, tell
from fheaccel.support.errors import ChipError, FheError

_FIGURES = "seconds", "area_mm2", "power_watts", "energy_joules", "cost_dollars", "bottleneck"
_SHOWN = "time", "area", "power", "bottleneck"


def run(
    points: Sequence[Point],
    project: Callable[[Chip], Projection],
    plot: Path | None,
    force: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """The points that are done are shown, whatever becomes of the others."""
    try:
        for index, point in enumerate(points, 1):
            tell(f"Point {index} of {len(points)}")
            try:
                point.result = project(point.chip)
            except (FheError, MemoryError) as error:
                point.error = str(error) or "out of memory"
    finally:
        (_show_json if as_json else _show_csv if as_csv else _show_table)(points)
    if not any(point.result for point in points):
        raise ChipError(f"no point could be projected; at the first, {points[0].error}")
    if plot and not any(pareto_front(points)):
        raise ChipError("the chip's file determines no area to plot; give it [parts]")
    if plot:
        plots.trade_off(points, plot, force)


def _show_json(points: Sequence[Point]) -> None:
    front = [*pareto_front(points)]
    results = (x.result.as_dict() if x.result else {"error": x.error} for x in points)
    pairs = zip(points, results, strict=True)
    show_json({"points": [{"set": x.values, "pareto": x in front, **rest} for x, rest in pairs]})


def _show_csv(points: Sequence[Point]) -> None:
    front, writer = [*pareto_front(points)], csv.writer(text := io.StringIO())
    writer.writerow(map(_inert, [*points[0].values, *_FIGURES, "pareto", "error"]))
    for point in points:
        figures = (getattr(point.result, name, "") for name in _FIGURES)
        error = "" if point.result else point.error
        writer.writerow(map(_inert, [*point.values.values(), *figures, point in front, error]))
    show(*text.getvalue().splitlines())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + harmless(cell)


def _show_table(points: Sequence[Point]) -> None:
    front, rows = [*pareto_front(points)], []
    for point in points:
        found = point.result.rows() if point.result else {"time": "failed"}
        figures = (found.get(name, "").partition(",")[0] for name in _SHOWN)
        rows.append([*point.values.values(), *figures, "yes" * (point in front)])
    show(table([*points[0].values, *_SHOWN, "Pareto"], rows))
    failed = (point for point in points if not point.result)
    show(*(f"{', '.join(map(str, x.values.values()))}: {x.error}" for x in failed))
    show(*dict.fromkeys(point.chip.remark for point in points if point.chip.remark))
