"""How time and keys grow with ten times the layers, and with ten times the batch."""

from __future__ import annotations

import argparse
import time

import torch
from torch import nn

import fheaccel as fa
from bench.measurement import hardware


def figures(layers: int, batch: int, params: fa.Params, device: str) -> dict[str, float]:
    torch.manual_seed(0)
    blocks = ((nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(layers))
    model, images = nn.Sequential(*sum(blocks, ())), torch.randn(32, 4, 16, 16)
    for _ in range(30):  # Running statistics keep a deep network's values in range.
        model(images)
    start = time.perf_counter()
    program = fa.compile(model.eval(), images, batch=batch, params=params)
    key_bytes, compiling = program.key_bytes, time.perf_counter() - start
    client = fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client.evaluation_keys(), device, threads=1)
    inputs = client.encrypt(images[:batch])
    start = time.perf_counter()
    server(inputs)
    return {"compiling": compiling, "running": time.perf_counter() - start, "keys": key_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("--log-n", type=int, default=13, help="insecure below 16 (default: 13)")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    params = fa.Params.ckks(14, log_n=args.log_n, bootstrap=True, insecure=True)
    figures(2, 1, params, args.device)  # Imports and fits what all the others use.
    base = figures(args.layers, 1, params, args.device)
    print(f"{hardware(args.device)}; {params}")
    for name, layers, batch in ("layers", 10 * args.layers, 1), ("batch", args.layers, 10):
        grown = figures(layers, batch, params, args.device)
        ratios = ", ".join(f"{what} {grown[what] / base[what]:.2f}x" for what in base)
        print(f"ten times the {name}: {ratios}")


if __name__ == "__main__":
    main()
