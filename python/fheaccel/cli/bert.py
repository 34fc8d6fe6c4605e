"""`fheaccel run bert`: text through a Hugging Face encoder, encrypted, beside PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np
import typer
from rich.table import Table

from fheaccel import Program, compile, distributed
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.cli import common, output, reading
from fheaccel.cli.checkpoint import Checkpoint
from fheaccel.cli.job import Job, Outcome
from fheaccel.cli.output import lines_of, show, show_json, tell
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.models import bert as encoders
from fheaccel.support.arrays import Array
from fheaccel.support.digest import digest
from fheaccel.support.extras import require_packages


@dataclass(frozen=True)
class _Task:
    program: Program
    checkpoint: Checkpoint | None
    texts: list[str]
    batch: dict[str, Array]
    expected: Array
    labels: list[str] | None  # Of a classifier.


def bert(
    texts: Annotated[list[str], typer.Argument(metavar="TEXT...", show_default=False)],
    model: Annotated[
        str, typer.Option(metavar="ID", help="A Hugging Face encoder's name, or its folder.")
    ] = encoders.DEFAULT_MODEL,
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The tokens that every text is padded to.",
            show_default="the least of 32, 64, ... 512 that fits",
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="More text to calibrate on: lines, CSV or TSV."),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the keys and the progress here, or resume them."),
    ] = None,
    column: reading.Column = None,
    encoding: reading.Encoding = None,
    separator: reading.Separator = None,
    header: reading.Header = None,
    skip_row: reading.SkipRow = None,
    keep_row: reading.KeepRow = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Run a text encoder, by default a sentiment classifier, encrypted at 128-bit security.

    Under torchrun, the ranks share the work.
    """
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    saved = reading.form(encoding, separator, header, skip_row, keep_row)
    read = partial(reading.texts, calibration, saved, column)
    options = texts, model, tokens, read, checkpoint, job.group.size
    task = job.on_rank_0(lambda: _prepare(*options))
    if task is None:
        job.assist(checkpoint is not None)
    else:
        _report(task, job.run(task.program, task.batch, task.checkpoint), as_json)


def compile_encoder(
    name: str,
    encoder: encoders.Encoder,
    tokens: int,
    own: list[str],
    **target: Unpack[common.Target],
) -> Program:
    tell(f"Compiling {name} for {tokens} tokens")
    return compile(encoder.model, encoder.calibration_batch(tokens, own), **target)


def _prepare(
    texts: list[str],
    name: str,
    tokens: int | None,
    read_calibration: Callable[[], list[str]],
    folder: Path | None,
    ranks: int,
) -> _Task:
    require_packages("models", "torch", "transformers")
    own = read_calibration()
    encoder = encoders.Encoder.load(name)
    batch = encoder.tokenise(texts, tokens)
    count = batch["input_ids"].shape[1]
    checkpoint = None
    if folder:
        job = {"texts": texts, "weights": encoder.weights, "calibration": own}
        digests = {part: digest(value) for part, value in job.items()}
        checkpoint = Checkpoint(folder, digests | {"tokens": count, "ranks": ranks})

    make = partial(compile_encoder, name, encoder, count, own, batch=1, ranks=ranks)
    program = checkpoint.recall("program", make) if checkpoint else make()
    tell(*lines_of(program))
    # An input outside the calibrated ranges is found now, not after minutes of evaluation.
    program.simulate(batch)
    return _Task(program, checkpoint, texts, batch, encoder.run(batch), encoder.labels)


def _report(task: _Task, outcome: Outcome, as_json: bool) -> None:
    rows: list[dict[str, Any]] = []
    masks = task.batch["attention_mask"]
    for text, ours, theirs, real in zip(
        task.texts, outcome.results, task.expected, masks, strict=True
    ):
        row: dict[str, Any] = {"text": text, "tokens": int(real.sum())}
        if task.labels:
            for prefix, logits in ("", ours), ("pytorch_", theirs):
                row[f"{prefix}class"] = task.labels[logits.argmax()]
                row[f"{prefix}logits"] = logits.tolist()
        else:
            ours, theirs = ours[real > 0], theirs[real > 0]
            row |= {"cosine": encoders.least_cosine(ours, theirs), "hidden_state": ours.tolist()}
        rows.append(row | {"max_error": float(np.abs(ours - theirs).max())})
    max_error = max(row["max_error"] for row in rows)
    if as_json:
        figures = {"tokens": masks.shape[1], **outcome.figures, "max_error": max_error}
        show_json({"texts": rows, **figures})
        return
    show(_table(rows, is_classifier=bool(task.labels)))
    show(f"{outcome}; largest error {max_error:.4f}")


def _table(rows: list[dict[str, Any]], is_classifier: bool) -> Table:
    if not is_classifier:
        headings = "text", "tokens", "least cosine with PyTorch's hidden states"
        return output.table(
            headings, ([r["text"], r["tokens"], f"{r['cosine']:.6f}"] for r in rows)
        )

    def verdict(row: dict[str, Any], prefix: str) -> tuple[str, str]:
        return row[f"{prefix}class"], " ".join(f"{x:.3f}" for x in row[f"{prefix}logits"])

    cells = ([row["text"], *verdict(row, ""), *verdict(row, "pytorch_")] for row in rows)
    return output.table(("text", "encrypted", "logits", "PyTorch", "logits"), cells)
