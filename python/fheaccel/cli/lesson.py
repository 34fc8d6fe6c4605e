"""Runs a training job encrypted, and reports its model beside the same steps in cleartext."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from fheaccel import Program
from fheaccel.api.program import MOST_SLOTS, from_graph
from fheaccel.cli.common import messages, results
from fheaccel.cli.job import Job, Outcome
from fheaccel.core.arrays import Reals
from fheaccel.models.features import Dataset
from fheaccel.models.learners import Learner

_MOST_SHOWN = 40
_FORMS = {"accuracy": ("accuracy", ".1%"), "r2": ("R^2", ".4f"), "loss": ("loss", ".4f")}


@dataclass(frozen=True)
class Lesson:
    learner: Learner
    known: Dataset
    held_out: Dataset
    iterations: int
    rivals: dict[str, list[Reals]] = field(default_factory=dict)  # Other weights to score.


def teach(job: Job, prepare: Callable[[], Lesson], as_json: bool) -> None:
    task = job.on_rank_0(lambda: _compiled(prepare(), job.group.size))
    if task is None:
        job.assist()
        return
    lesson, expected, program = task
    outcome = job.run(program, lesson.learner.inputs(MOST_SLOTS))
    report = _report(lesson, expected, outcome)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    _print_model(report["model"])
    results.print(_score_table(report["scores"], report["rows"]))
    results.print(
        f"{outcome}; {lesson.iterations} iterations, {program.bootstraps} bootstraps; the weights "
        f"differ from cleartext training's by {report['relative_error']:.0e} of their size"
    )


def _compiled(lesson: Lesson, ranks: int) -> tuple[Lesson, list[Reals], Program]:
    known, learner = lesson.known, lesson.learner
    for note in known.notes:
        messages.print(f"Leaving out {note}")
    messages.print(
        f"Predicting {known.target_name!r} from {len(known.names)} features, in {len(known)} rows"
    )
    if (reached := lesson.iterations * learner.batch) < len(known):
        messages.print(
            f"The steps reach {reached} of them; for more, raise --iterations or --batch"
        )
    graph = learner.graph(MOST_SLOTS)
    # A rate that is too high is found now, not after minutes of evaluation.
    expected = learner.in_cleartext()
    program = from_graph(graph, ranks=ranks)
    messages.print(str(program))
    return lesson, expected, program


def _report(lesson: Lesson, expected: list[Reals], outcome: Outcome) -> dict[str, Any]:
    learner = lesson.learner
    weights = learner.weights(outcome.results)
    parts = {"training": lesson.known, "held_out": lesson.held_out}
    contenders = {"encrypted": weights, "cleartext": expected} | lesson.rivals
    error = _flat(weights) - _flat(expected)
    return {
        "model": learner.model(weights),
        "scores": {
            part: {name: learner.scores(each, data) for name, each in contenders.items()}
            for part, data in parts.items()
            if len(data)
        },
        "rows": {part: len(data) for part, data in parts.items()},
        "iterations": lesson.iterations,
        **outcome.figures,
        "max_error": float(np.abs(error).max()),
        "relative_error": float(np.linalg.norm(error) / (np.linalg.norm(_flat(expected)) or 1)),
    }


def _flat(weights: Sequence[Reals]) -> Reals:
    return np.concatenate([layer.ravel() for layer in weights])


def _print_model(model: dict[str, Any]) -> None:
    if not 0 < len(model.get("coefficients", ())) <= _MOST_SHOWN:
        results.print("The model is too long to show here; --json prints all its weights.")
        return
    target = model["target"]
    if "classes" in model:
        target = f"the log-odds that {target} is {model['classes'][1]}"
    table = Table("term", "coefficient", title=Text(target), min_width=len(target))
    for name, value in ("(intercept)", model["intercept"]), *model["coefficients"].items():
        table.add_row(Text(name), f"{value:.6g}")
    results.print(table)


def _score_table(scores: dict[str, dict[str, dict[str, float]]], rows: dict[str, int]) -> Table:
    table = Table("", *(name.replace("_", " ") for name in scores["training"]))
    for part, contenders in scores.items():
        for measure in contenders["encrypted"]:
            name, form = _FORMS[measure]
            label = f"{name} on {rows[part]} {part.replace('_', '-')} rows"
            table.add_row(label, *(format(each[measure], form) for each in contenders.values()))
    return table
