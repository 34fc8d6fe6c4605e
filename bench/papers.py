"""Regenerates the accelerator papers' studies as projections: a table and a plot for each."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

import numpy as np

from bench import applications, cheetah, studies
from bench.studies import Study, Workbench
from fheaccel import FheError
from fheaccel.support import plots

STUDIES = studies.STUDIES | applications.STUDIES | cheetah.STUDIES


def markdown(study: Study) -> str:
    def cell(row: str, column: str) -> str:
        ours, theirs = study.rows[row].get(column), study.paper.get(row, {}).get(column)
        text = "" if ours is None else _number(ours)
        return text if theirs is None else f"{text} ({_number(theirs)})"

    lines = [["", *study.columns], ["---"] * (1 + len(study.columns))]
    lines += [[row, *(cell(row, column) for column in study.columns)] for row in study.rows]
    beside = "; the paper's in brackets" * bool(study.paper)
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"### {study.title}\n\n{study.unit}{beside}.\n\n{table}\n"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}".rstrip(".") if value else "0"


def draw(study: Study, path: Path) -> None:
    with plots.figure(path, 2 + 0.35 * len(study.rows) * len(study.columns) + 3, 4.5) as figure:
        axes, width = figure.subplots(), 0.8 / len(study.columns)
        for index, column in enumerate(study.columns):
            places = np.arange(len(study.rows)) + (index + 0.5) * width - 0.4
            ours, theirs = (
                [table.get(row, {}).get(column, np.nan) for row in study.rows]
                for table in (study.rows, study.paper)
            )
            axes.bar(places, ours, width, label=column)
            label = "the paper" if study.paper and index == len(study.columns) - 1 else None
            axes.plot(places, theirs, "k_", markersize=14, label=label)
        values = [value for row in study.rows.values() for value in row.values()]
        axes.set(title=study.title, ylabel=study.unit)
        axes.set_yscale("log" if 0 < 100 * min(values) < max(values) else "linear")
        axes.set_xticks(range(len(study.rows)), list(study.rows), rotation=20, ha="right")
        figure.legend(loc="outside right upper")


def update(folder: Path, name: str, study: Study) -> None:
    """Rewrites its table between the marks in the folder's pages, and any plot that they show."""
    marked = re.compile(rf"(<!-- bench.papers {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in folder.glob("*.md"):
        if marked.search(text := page.read_text()):
            page.write_text(
                marked.sub(lambda found: f"{found[1]}{markdown(study)}\n{found[2]}", text)
            )
        if f"({name}.svg)" in text:
            draw(study, folder / f"{name}.svg")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.papers", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--plots", type=Path, default=Path("studies"), metavar="DIR")
    parser.add_argument(
        "--models", nargs="*", choices=("resnet20", "bert"), default=["resnet20", "bert"]
    )
    parser.add_argument("--update", type=Path, metavar="DIR", help="the pages to write them into")
    args = parser.parse_args()
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"no study {', '.join(unknown)}; choose from {', '.join(STUDIES)}")
    plots.check(args.plots / "study.svg")
    bench = Workbench(args.models)
    for name in args.studies or STUDIES:
        study = STUDIES[name](bench)
        print(markdown(study), flush=True)
        if args.update:
            update(args.update, name, study)
        else:
            args.plots.mkdir(parents=True, exist_ok=True)
            draw(study, args.plots / f"{name}.svg")


if __name__ == "__main__":
    try:
        main()
    except (FheError, OSError) as error:
        sys.exit(f"error: {error}")
