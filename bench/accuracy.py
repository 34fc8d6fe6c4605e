"""How closely the ResNets follow PyTorch on CIFAR-10's test images, simulated and encrypted.

DATA holds cifar10-test-1000.npz and the public weights that docs/reference/workloads.md names.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import fheaccel as fa
from fheaccel.models import images, resnet

# Each model's architecture, preprocessing and weights.
MODELS = {
    "resnet20": (resnet.resnet20, resnet.normalise, Path("resnet20-cifar10.safetensors")),
    "resnet20-shipped": (resnet.resnet20, resnet.normalise, resnet.RESNET20_WEIGHTS.resolve()),
    "resnet8": (resnet.resnet8, resnet.to_nchw, Path("resnet8-mlperf-tiny-cifar10.safetensors")),
}


def evaluate(
    name: str, data: Path, simulated: int, encrypted: int, device: str
) -> dict[str, object]:
    make, preprocess, weights = MODELS[name]
    model = resnet.load_weights(make(), data / weights)
    test = np.load(data / "cifar10-test-1000.npz")
    inputs, labels = preprocess(test["images"][:simulated]), test["labels"][:simulated]
    with torch.no_grad():
        expected = model(torch.from_numpy(inputs)).numpy()
    program = fa.compile(model, preprocess(images.calibration_images()))
    # This raises if any image leaves a calibrated range.
    logits = program.simulate(inputs)
    errors = np.abs(logits - expected).max(axis=1)
    report: dict[str, object] = {
        "model": name,
        "images": len(inputs),
        "pytorch_accuracy": float(np.mean(expected.argmax(axis=1) == labels)),
        "simulated_accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "max_error": program.max_error,
        "simulated_median_error": float(np.median(errors)),
        "simulated_max_error": float(errors.max()),
    }
    if encrypted:
        client = fa.Client(program.spec)
        server = fa.Server(program, client.evaluation_keys(), device)
        real = client.decrypt(server(client.encrypt(inputs[:encrypted])))
        report["encrypted_errors"] = np.abs(real - expected[:encrypted]).max(axis=1).tolist()
        report["their_simulated_errors"] = errors[:encrypted].tolist()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--simulated", type=int, default=1000, help="images (default: 1000)")
    parser.add_argument("--encrypted", type=int, default=5, help="the first of those (default: 5)")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if not 0 <= args.encrypted <= args.simulated or args.simulated < 1:
        parser.error("simulate at least one image, and at least as many as are encrypted")
    report = evaluate(args.model, args.data, args.simulated, args.encrypted, args.device)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
