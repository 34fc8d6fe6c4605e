"""A served ResNet-20 against a direct call, in turns, and what more clients add to memory."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fheaccel as fa
from bench.measurement import hardware
from fheaccel.models import images, resnet
from fheaccel.support.text import format_bytes


def _seconds(run: Callable[[fa.EncryptedBatch], object], inputs: fa.EncryptedBatch) -> float:
    start = time.perf_counter()
    run(inputs)
    return time.perf_counter() - start


def _peak(process: int) -> str:
    status = Path(f"/proc/{process}/status").read_text()
    return format_bytes(1024 * int(status.partition("VmHWM:")[2].split()[0]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.service", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    print(hardware(args.device))
    samples = resnet.normalise(images.calibration_images())
    program = fa.compile(resnet.load_weights(resnet.resnet20(), resnet.RESNET20_WEIGHTS), samples)
    client = fa.Client(program.spec)
    keys, inputs = client.evaluation_keys(), client.encrypt(samples[:1])
    direct = fa.Server(program, keys, args.device, 1)
    with tempfile.TemporaryDirectory() as folder:
        fa.save(program, path := f"{folder}/resnet20.program")
        options = "--port", "0", "--threads", "1", "--device", args.device
        command = sys.executable, "-m", "fheaccel", "serve", path, *options
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                url, start = server.stdout.readline().split()[-1], time.perf_counter()
                remote = fa.connect(url, client, keys=keys)
                print(f"upload of {keys}: {time.perf_counter() - start:.1f} s")
                turns = [[_seconds(f, inputs) for f in (direct, remote)] for _ in range(args.turns)]
                own, served = map(min, zip(*turns, strict=True))
                print(f"direct {own:.2f} s, served {served:.2f} s ({served / own - 1:+.1%})")
                print(f"the server's peak with one client: {_peak(server.pid)}")
                other = fa.connect(url)
                seconds = _seconds(other, other.client.encrypt(samples[:1]))
                print(f"a second client's first call: {seconds:.2f} s; peak {_peak(server.pid)}")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
