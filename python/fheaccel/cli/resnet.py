"""`fheaccel run resnet20`: images classified encrypted, beside PyTorch."""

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
from fheaccel.support.extras import require_packages


def resnet20(
    images: classifying.Images = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A safetensors state dict.")
    ] = None,
    calibration: classifying.Calibration = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            help="How far the logits may be from PyTorch's on the calibration images. 0 asks for "
            "the finest ReLUs.",
            show_default="0.5% of their range",
        ),
    ] = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Classify images into CIFAR-10's classes, encrypted at 128-bit security.

    Under torchrun, the ranks share the work.
    """
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    make = partial(compile_resnet20, weights, calibration, max_error, ranks=job.group.size)
    classifying.classify(job, images, make, as_json)


def compile_resnet20(
    weights: Path | None,
    calibration: Path | None,
    max_error: float | None,
    **target: Unpack[common.Target],
) -> tuple[Any, Program]:
    """With PyTorch's model."""
    require_packages("models", "torch", "PIL")
    from fheaccel.models import images
    from fheaccel.pipelines.photos import as_imagenet

    own = [reading.photos(calibration, images.SIDE)] if calibration else []

    from fheaccel.models import resnet

    model = resnet.load_weights(resnet.resnet20(), weights or resnet.RESNET20_WEIGHTS)
    tell("Compiling ResNet-20")
    samples = resnet.normalise(np.concatenate([images.calibration_images(), *own]))
    program = compile(model, samples, max_error=max_error, **target)
    return model, replace(program, legend=Legend(as_imagenet(images.SIDE), resnet.CLASSES))
