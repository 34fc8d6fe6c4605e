"""What each layer of a program takes, and how much it adds to the error."""

from __future__ import annotations

import html
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fheaccel.graph import operations, ops
from fheaccel.graph.steps import Placement
from fheaccel.support import plots
from fheaccel.support.interface import interface
from fheaccel.support.paths import as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = "layer", "range", "levels", "bootstraps", "work", "error"


@dataclass(frozen=True)
class Layer:
    """A row of a `Report`.

    Attributes:
        name: Its path in the model.
        range: The least and the greatest of its results on the calibration data.
        levels: The multiplications in a row that it takes.
        bootstraps: For each sample.
        work: Its share of the counted work.
        error: An estimate of its share of the outputs' squared error.
    """

    name: str
    range: tuple[float, float] | None
    levels: int
    bootstraps: int
    work: float
    error: float | None


@interface("layers plot")
@dataclass(frozen=True, repr=False)
class Report:
    """Made by `Program.report`. It prints as a table, in a terminal or a notebook.

    Attributes:
        layers: A `Layer` for each, in the order in which they run.
    """

    layers: tuple[Layer, ...]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draws each layer's share of the work and of the error. It needs the `plot` extra.

        Args:
            path: A file to save it in, which ends in .png, .svg or .pdf.

        Returns:
            The Matplotlib figure.

        Raises:
            FheError: If Matplotlib is missing, or the file cannot be written.
        """
        places, names = range(len(self.layers)), [_printable(x.name) for x in self.layers]
        with plots.figure(None if path is None else as_path(path), 8, 1.2 + len(names) / 5) as made:
            for axes, share in zip(made.subplots(1, 2, sharey=True), _HEADINGS[-2:], strict=True):
                axes.barh(places, [100 * (getattr(layer, share) or 0) for layer in self.layers])
                axes.set(xlabel=f"share of the {share} (%)", ylim=(len(names) - 0.5, -0.5))
                axes.set_yticks(places, names)
        return made

    def __repr__(self) -> str:
        rows = self._rows()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
        return "\n".join(map("  ".join, lines))

    def _repr_html_(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(x)}</{tag}>' for x in cells)}</tr>"

        headings, *rows = self._rows()
        return f"<table>{line(headings, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"

    def _rows(self) -> list[Sequence[str]]:
        def cells(x: Layer) -> list[str]:
            span = "{:.3g} to {:.3g}".format(*x.range) if x.range else ""
            shares = ("" if share is None else f"{share:.1%}" for share in (x.work, x.error))
            return [_printable(x.name), span, str(x.levels), str(x.bootstraps), *shares]

        return [_HEADINGS, *map(cells, self.layers)]


def report_of(
    placement: Placement, elapsed: Sequence[float], facts: Sequence[ops.LayerFacts]
) -> Report:
    """`elapsed` is the cost of all before each step."""
    steps, depths = placement.steps, list[int]()
    levels, bootstraps = defaultdict[str, int](int), defaultdict[str, int](int)
    work = defaultdict[str, float](float)
    for index, step in enumerate(steps):
        name, operation = step.node.name, step.node.operation
        before = (depths[i] for i in step.node.inputs if steps[i].node.name == name)
        own = 0 if isinstance(operation, ops.Watch) else operations.depth(operation)
        depths.append(max(before, default=0) + own)
        levels[name] = max(levels[name], depths[-1])
        bootstraps[name] += isinstance(operation, ops.Bootstrap)
        work[name] += (elapsed[index + 1] - elapsed[index]) / (elapsed[-1] or 1)
    known = {each.name: each for each in facts}

    def layer(name: str) -> Layer:
        span, error = ((x.low, x.high), x.error) if (x := known.get(name)) else (None, None)
        count = bootstraps[name] // placement.copies
        return Layer(name, span, levels[name], count, work[name], error)

    return Report(tuple(map(layer, dict.fromkeys([*known, *list(levels)]))))


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)[1:-1]
