"""Tests the analytic layer on the one chip at hand: this machine, from its calibrated file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import fheaccel as fa
from bench.measurement import hardware
from fheaccel.accel import chip_file, measuring, projection, workloads
from fheaccel.api.values import no_progress
from fheaccel.models import bert, images, resnet

_Case = tuple[fa.Program | None, Callable[[], object]]


def _bootstrap(device: str, threads: int) -> _Case:
    params = workloads.named("bootstrap", chip_file.load("h100"), None, None).params
    secret = fa.SecretKey(params)
    context = fa.Context(secret.evaluation_keys(), device, threads)
    x = secret.encrypt(np.full(params.slots, 0.5 + 0.5j)).to(context)
    x.bootstrap()  # This expands the keys and encodes the plaintexts.
    return None, x.bootstrap


def _model(name: str, device: str, threads: int) -> _Case:
    if name == "resnet20":
        samples = resnet.normalise(images.calibration_images())
        program = fa.compile(
            resnet.load_weights(resnet.resnet20(), resnet.RESNET20_WEIGHTS), samples
        )
        sample: object = samples[:1]
    else:
        encoder = bert.Encoder.load(bert.DEFAULT_MODEL)
        program = fa.compile(encoder.model, encoder.calibration_batch(32))
        sample = encoder.tokenise(["a gorgeous, witty, seductive movie"], 32)
    client = fa.Client(program.spec)
    server = fa.Server(program, client.keys_on_demand(no_progress, device), device, threads)
    return program, partial(server, client.encrypt(sample))


WORKLOADS: dict[str, Callable[[str, int], _Case]] = {
    "bootstrap": _bootstrap,
    "resnet20": partial(_model, "resnet20"),
    "distilbert": partial(_model, "distilbert"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.prediction", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.names) - WORKLOADS.keys():
        parser.error(f"no workload is named {min(unknown)}")
    print(hardware(args.device))
    for name in args.names or WORKLOADS:
        program, run = WORKLOADS[name](args.device, args.threads)
        chip = measuring.measure(args.device, args.threads)
        if program:
            work = workloads.recompiled(program, name, chip, None, None)
        else:
            work = workloads.named(name, chip, None, None)
        with fa.profile() as profile:
            run()
        del run
        predicted, measured = projection.run(work, chip).seconds, profile.seconds or 0
        kernels = sum(total.seconds or 0 for total in profile.totals.values())
        print(
            f"{name}: predicted {predicted:.3g} s, measured {measured:.3g} s "
            f"({predicted / measured - 1:+.0%}), of which {kernels:.3g} s in kernels",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except fa.FheError as error:
        sys.exit(f"error: {error}")
