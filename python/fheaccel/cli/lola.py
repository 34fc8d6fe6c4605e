"""`fheaccel run lola-mnist` and `lola-cifar`: images classified encrypted, beside PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fheaccel import Program, distributed
from fheaccel.api.compiling import from_graph
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.cli import common, output
from fheaccel.cli.job import Job
from fheaccel.cli.output import lines_of, show, show_json, tell
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.models import digits
from fheaccel.models.lola import encrypted_weights as blind
from fheaccel.support.arrays import Array
from fheaccel.support.errors import InputError
from fheaccel.support.extras import require_packages

# The smallest ring that is secure at these networks' depth is also the fastest.
_SLOTS = 8192
_COUNT = 20

_Files = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Images of any size, or .npz files of `images` and `labels`.",
        show_default="a built-in example",
    ),
]
_Count = Annotated[int, typer.Option(help="How many images to take from the end of a .npz file.")]
_Weights = Annotated[Path | None, typer.Option(metavar="FILE", help="As train_lola writes it.")]


@dataclass(frozen=True)
class _Task:
    program: Program
    inputs: Any
    names: list[str]
    labels: list[str | None]
    expected: Array
    classes: tuple[str, ...]


def lola_mnist(
    images: _Files = None,
    encrypted_weights: Annotated[
        bool, typer.Option("--encrypted-weights", help="Hide the weights from the server too.")
    ] = False,
    count: _Count = _COUNT,
    weights: _Weights = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Read handwritten digits with LoLa's small network, encrypted at 128-bit security."""
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    ranks = job.group.size
    _run(job, lambda: _prepare("mnist", images, count, weights, ranks, encrypted_weights), as_json)


def lola_cifar(
    images: _Files = None,
    count: _Count = _COUNT,
    weights: _Weights = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Classify images into CIFAR-10's classes with LoLa, encrypted at 128-bit security."""
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    _run(job, lambda: _prepare("cifar", images, count, weights, job.group.size), as_json)


def _prepare(
    name: str,
    paths: list[Path] | None,
    count: int,
    weights: Path | None,
    ranks: int,
    encrypted_weights: bool = False,
) -> _Task:
    if count < 1:
        raise InputError(f"--count is {count}; use a whole number from 1")
    require_packages("models", "torch", "PIL")
    # Only here, so that the other commands start quickly and work without PyTorch.
    import torch

    from fheaccel.frontend.modules import to_graph
    from fheaccel.models import images
    from fheaccel.models.lola import networks

    network = networks.NETWORKS[name]
    found: list[tuple[str, Array, int | None]] = []
    if name == "mnist" and not paths:
        found = [(f"a drawn {y}", x, y) for x, y in zip(*digits.examples(seed=1), strict=True)]
    for path in paths or ([] if found else [images.SAMPLE_PHOTO]):
        if path.suffix.lower() == ".npz":
            pairs = enumerate(zip(*digits.load_labelled(path, network.shape), strict=True))
            found += [(f"{path}[{i}]", x, y) for i, (x, y) in pairs][-count:]
        else:
            found.append((str(path), network.read(path), None))
    names, pixels, labels = zip(*found, strict=True)

    model, x = network.load(weights), network.normalise(np.stack(pixels))
    with torch.no_grad():
        expected = model(torch.from_numpy(x)).numpy()
    tell("Compiling LoLa")
    inputs: Any = x
    if encrypted_weights:
        inputs = blind.inputs(x, {k: v.numpy() for k, v in model.state_dict().items()})
        program = from_graph(blind.graph(len(x)), ranks=ranks)
    else:
        program = from_graph(to_graph(model, network.calibration(), _SLOTS), None, len(x), ranks)
    tell(*lines_of(program))
    program.simulate(inputs)  # An input outside the ranges is found now, not after the evaluation.
    named = [None if label is None else network.classes[label] for label in labels]
    return _Task(program, inputs, list(names), named, expected, network.classes)


def _run(job: Job, prepare: Callable[[], _Task], as_json: bool) -> None:
    task = job.on_rank_0(prepare)
    if task is None:
        job.assist()
        return
    outcome = job.run(task.program, task.inputs)
    max_error = float(np.abs(outcome.results - task.expected).max())
    rows = [
        {
            "path": name,
            "true_class": label,
            "class": task.classes[ours.argmax()],
            "logits": ours.tolist(),
            "pytorch_class": task.classes[theirs.argmax()],
            "pytorch_logits": theirs.tolist(),
        }
        for name, label, ours, theirs in zip(
            task.names, task.labels, outcome.results, task.expected, strict=True
        )
    ]
    if as_json:
        show_json({"images": rows, **outcome.figures, "max_error": max_error})
        return
    columns = {"encrypted": "class", "PyTorch": "pytorch_class"}
    columns |= {"label": "true_class"} if any(task.labels) else {}
    cells = (
        [Path(row["path"]).name, *(row[key] or "" for key in columns.values())] for row in rows
    )
    show(output.table(("image", *columns), cells))
    show(f"{outcome}; largest logit error {max_error:.2g}")
