"""`fheaccel run image`: any Hugging Face or timm classifier, encrypted, beside PyTorch."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np
import typer

from fheaccel import Program, compile, distributed
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.api.legend import Legend
from fheaccel.cli import classifying, common, reading
from fheaccel.cli.job import Job
from fheaccel.cli.output import tell
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.support.errors import InputError
from fheaccel.support.extras import require_packages


def image(
    model: Annotated[
        str,
        typer.Option(
            metavar="ID", help="A Hugging Face or timm name, or its folder.", show_default=False
        ),
    ],
    images: classifying.Images = None,
    calibration: classifying.Calibration = None,
    max_error: Annotated[
        float | None, typer.Option(help="How far the logits may be from PyTorch's.")
    ] = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Classify images with a model from the hub, encrypted at 128-bit security.

    Under torchrun, the ranks share the work.
    """
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    make = partial(compile_classifier, model, calibration, max_error, ranks=job.group.size)
    classifying.classify(job, images, make, as_json)


def compile_classifier(
    name: str, calibration: Path | None, max_error: float | None, **target: Unpack[common.Target]
) -> tuple[Any, Program]:
    """With PyTorch's model."""
    require_packages("models", "torch", "transformers", "PIL")
    from fheaccel.models import classifiers, imagenet
    from fheaccel.pipelines.photos import standardise

    if not classifiers.is_classifier(name):
        raise InputError(f"{name} does not classify images; give a model that does")
    model, pictures, labels = classifiers.load(name)
    own = [reading.photos(calibration, pictures.side)] if calibration else []
    pixels = np.concatenate([imagenet.calibration_images(pictures.side), *own])
    tell(f"Compiling {name}")
    program = compile(model, standardise(pixels, pictures), max_error=max_error, **target)
    return model, replace(program, legend=Legend(pictures, tuple(labels)))
