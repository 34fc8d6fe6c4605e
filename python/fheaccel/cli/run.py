"""`fheaccel run`: a model, encrypted, beside PyTorch."""

import json
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.table import Table
from rich.text import Text

from fheaccel import Client, Program, Server, compile
from fheaccel.cli import common
from fheaccel.cli.common import messages, progress_bar, results
from fheaccel.core import devices
from fheaccel.core.arrays import Array
from fheaccel.core.devices import format_bytes
from fheaccel.core.errors import FheError

app = typer.Typer(help="Run a model encrypted, beside PyTorch.", no_args_is_help=True)

_TOP_CLASSES = 3


@dataclass(frozen=True)
class _Outcome:
    logits: Array
    device: str
    key_seconds: float
    seconds: float


@app.command()
def resnet20(
    images: Annotated[
        list[Path] | None,
        typer.Argument(help="PNG or JPEG files of any size.", show_default="a photo of a cat"),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A safetensors state dict.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="More images to calibrate on, beside the generated ones."),
    ] = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Classify images into CIFAR-10's classes, encrypted at 128-bit security."""
    devices.choose_device(device, 0, "the program")
    devices.check_threads(threads)
    if not (find_spec("torch") and find_spec("PIL")):
        raise FheError('this needs PyTorch and Pillow; run pip install ".[models]" in the checkout')
    # Only here, so that the other commands start quickly and work without PyTorch.
    from fheaccel.models import images as pictures

    paths = images or [pictures.SAMPLE_PHOTO]
    pixels = np.stack([pictures.load_image(path) for path in paths])
    own = [pictures.load_folder(calibration)] if calibration else []

    import torch

    from fheaccel.models import resnet

    model = resnet.load_weights(resnet.resnet20(), weights or resnet.RESNET20_WEIGHTS)
    inputs = resnet.normalise(pixels)
    with torch.no_grad():
        expected = model(torch.from_numpy(inputs)).numpy()

    messages.print("Compiling ResNet-20")
    samples = resnet.normalise(np.concatenate([pictures.calibration_images(), *own]))
    program = compile(model, samples, batch=len(paths))
    messages.print(str(program))
    outcome = _run_encrypted(program, inputs, device, threads)

    rows = list(zip(paths, outcome.logits, expected, strict=True))
    max_error, peak = float(np.abs(outcome.logits - expected).max()), common.peak_memory()
    if as_json:
        report = {
            "images": [
                {
                    "path": str(path),
                    "class": resnet.CLASSES[ours.argmax()],
                    "logits": ours.tolist(),
                    "pytorch_class": resnet.CLASSES[theirs.argmax()],
                    "pytorch_logits": theirs.tolist(),
                }
                for path, ours, theirs in rows
            ],
            "seconds": outcome.seconds,
            "key_seconds": outcome.key_seconds,
            "max_error": max_error,
            "peak_bytes": peak,
            "device": outcome.device,
            "bootstraps": program.bootstraps,
            "levels": program.params.depth,
            "log_n": program.params.log_n,
            "log_pq": program.params.log_pq,
        }
        print(json.dumps(report, indent=2))
        return
    for path, ours, theirs in rows:
        results.print(_top_classes(path.name, resnet.CLASSES, ours, theirs))
    results.print(
        f"{outcome.seconds:.1f} s on {outcome.device}, after {outcome.key_seconds:.1f} s for keys; "
        f"peak memory {format_bytes(peak)}; largest logit error {max_error:.4f}"
    )


def _run_encrypted(program: Program, inputs: Array, device: str, threads: int | None) -> _Outcome:
    devices.choose_device(device, program.peak_bytes, "the program")
    # An input outside the calibrated ranges is found now, not after minutes of evaluation.
    program.simulate(inputs)
    start = time.perf_counter()
    client = Client(program.spec)
    with progress_bar("keys") as progress:
        keys = client.evaluation_keys(progress=progress)
        server = Server(program, keys, device, threads)
    key_seconds = time.perf_counter() - start

    encrypted = client.encrypt(inputs)
    start = time.perf_counter()
    with progress_bar("layers") as progress:
        answer = server(encrypted, progress=progress)
    seconds = time.perf_counter() - start
    return _Outcome(client.decrypt(answer), server.device, key_seconds, seconds)


def _top_classes(title: str, classes: tuple[str, ...], ours: Array, theirs: Array) -> Table:
    table = Table("encrypted", "logit", "PyTorch", "logit", title=Text(title))
    for i, j in zip(
        *(np.argsort(-logits)[:_TOP_CLASSES] for logits in (ours, theirs)), strict=True
    ):
        table.add_row(classes[i], f"{ours[i]:7.3f}", classes[j], f"{theirs[j]:7.3f}")
    return table
