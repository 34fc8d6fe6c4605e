"""Classifies photos encrypted, and reports that beside PyTorch's classes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Table

from fheaccel import Program
from fheaccel.api.legend import Pictures
from fheaccel.cli import output
from fheaccel.cli.job import Job, Outcome
from fheaccel.cli.output import lines_of, show, show_json, tell
from fheaccel.pipelines import labels
from fheaccel.support.arrays import Array
from fheaccel.support.extras import require_packages

Images = Annotated[
    list[Path] | None, typer.Argument(help="Photos of any size.", show_default="a photo of a cat")
]
Calibration = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="More images to calibrate on, beside the generated ones."),
]
# From the `batch` of photos to PyTorch's model and its program.
Compile = Callable[..., tuple[Any, Program]]


@dataclass(frozen=True)
class _Task:
    program: Program
    paths: list[Path]
    inputs: Array
    expected: Array


def classify(job: Job, images: list[Path] | None, make: Compile, as_json: bool) -> None:
    task = job.on_rank_0(lambda: _prepare(images, make))
    if task is None:
        job.assist()
    else:
        _report(task, job.run(task.program, task.inputs), as_json)


def _prepare(images: list[Path] | None, make: Compile) -> _Task:
    require_packages("models", "torch", "PIL")
    # Only here, so that the other commands start quickly and work without PyTorch.
    from fheaccel.models.images import SAMPLE_PHOTO
    from fheaccel.pipelines import photos

    for path in (paths := images or [SAMPLE_PHOTO]):
        photos.square(path, 1)  # A bad photo is found before the model is compiled.
    model, program = make(batch=len(paths))
    tell(*lines_of(program))

    import torch

    pictures = program.legend.inputs
    assert isinstance(pictures, Pictures)
    pixels = np.stack([photos.square(path, pictures.side) for path in paths])
    inputs = photos.standardise(pixels, pictures)
    with torch.no_grad():
        expected = model(torch.from_numpy(inputs))
    # An input outside the calibrated ranges is found now, not after minutes of evaluation.
    program.simulate(inputs)
    return _Task(program, paths, inputs, getattr(expected, "logits", expected).numpy())


def _report(task: _Task, outcome: Outcome, as_json: bool) -> None:
    classes = task.program.legend.labels
    rows = list(zip(task.paths, outcome.results, task.expected, strict=True))
    max_error = float(np.abs(outcome.results - task.expected).max())
    if as_json:
        report = {
            "images": [
                {
                    "path": str(path),
                    "class": classes[ours.argmax()],
                    "logits": ours.tolist(),
                    "pytorch_class": classes[theirs.argmax()],
                    "pytorch_logits": theirs.tolist(),
                }
                for path, ours, theirs in rows
            ],
            **outcome.figures,
            "max_error": max_error,
        }
        show_json(report)
        return
    for path, ours, theirs in rows:
        show(_top_classes(path.name, classes, ours, theirs))
    show(f"{outcome}; largest logit error {max_error:.4f}")


def _top_classes(title: str, classes: tuple[str, ...], ours: Array, theirs: Array) -> Table:
    orders = (labels.best(logits) for logits in (ours, theirs))
    cells = (
        [classes[i], f"{ours[i]:7.3f}", classes[j], f"{theirs[j]:7.3f}"]
        for i, j in zip(*orders, strict=True)
    )
    return output.table(("encrypted", "logit", "PyTorch", "logit"), cells, title)
