"""Times kernels, operations, the bootstrap and two models, beside peers in the same run."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context

from rich import box
from rich.console import Console
from rich.table import Table

from bench import lattigo, seal
from bench.chips import chip_ratios
from bench.measurement import Measurement, hardware
from bench.sections import (
    BATCH,
    BOOTSTRAP,
    BUTTERFLIES,
    DISTILBERT,
    HOT_NTT,
    MULTIPLY,
    RESNET20,
    SECTIONS,
    WHOLE_COMMAND,
    Threads,
    run_section,
)
from fheaccel import FheError
from fheaccel.devices import backends
from fheaccel.support.text import format_bytes


def run_peer(job: lattigo.Job, name: str) -> Measurement:
    print(f"Lattigo: {job}", file=sys.stderr)
    peer = lattigo.measure(job)
    figures = {key: peer[key] for key in ("seconds", "log_pq", "max_error")}
    secret = f"weight {peer['secret_weight']}"
    return Measurement(name, "Lattigo", 1, levels=peer["levels_left"], secret=secret, **figures)


def measure(sections: Sequence[str], device: str, with_peers: bool) -> list[Measurement]:
    with_lattigo = with_peers and lattigo.available()
    threads: Threads = [1, 2] if device == "cpu" else [None]
    rows = []
    for name in sections:
        print(f"fheaccel: {name}", file=sys.stderr)
        # A process for each, so that its memory is free again before Lattigo needs 14 GB.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            rows += process.submit(run_section, name, device, threads).result()
        if with_peers and seal.available() and name == "integers":
            rows += seal.peer()
        if with_lattigo and name == "operations":
            rows.append(run_peer("multiply", MULTIPLY))
        if with_lattigo and name == next(
            (s for s in sections if s in ("bootstrap", "resnet20", "distilbert")), None
        ):
            rows.append(run_peer("bootstrap", BOOTSTRAP))
    return rows


def ratios(rows: Sequence[Measurement]) -> dict[str, float]:
    seconds = {(row.name, row.library, row.threads or 1): row.seconds for row in rows}
    pairs = {
        f"{label}, in Lattigo bootstraps": ((name, "fheaccel", 1), (BOOTSTRAP, "Lattigo", 1))
        for label, name in (("ResNet-20", RESNET20), ("DistilBERT", DISTILBERT))
    }
    pairs["NTT, against its butterflies"] = (HOT_NTT, "fheaccel", 1), (BUTTERFLIES, "fheaccel", 1)
    for threads in 1, 2:
        alone = RESNET20, "fheaccel", threads
        for label, name in ("the whole command", WHOLE_COMMAND), ("an image of 8", BATCH):
            pairs[f"{label} on {threads}, against one evaluation"] = (
                (name, "fheaccel", threads),
                alone,
            )
    for label, name in (("multiply", MULTIPLY), ("bootstrap", BOOTSTRAP)):
        ours = name, "fheaccel", 1
        pairs[f"{label}, times Lattigo's speed"] = (name, "Lattigo", 1), ours
        pairs[f"{label}, two threads against one"] = ours, (name, "fheaccel", 2)
    for name in (seal.name_of(each, log_n) for each in seal.OPERATIONS for log_n in seal.RINGS):
        pairs[f"{name}, times SEAL's speed"] = (name, "SEAL", 1), (name, "fheaccel", 1)
    present = {label: pair for label, pair in pairs.items() if set(pair) <= set(seconds)}
    found = {label: seconds[top] / seconds[bottom] for label, (top, bottom) in present.items()}
    return found | chip_ratios(rows)


def table(rows: Sequence[Measurement]) -> Table:
    headings = (
        "",
        "library",
        "threads",
        "time",
        "levels left",
        "log PQ",
        "secret",
        "error",
        "memory",
    )
    result = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        unit, size = next(
            (u, s)
            for u, s in (("s", 1), ("ms", 1e-3), ("us", 1e-6))
            if row.seconds >= s or u == "us"
        )
        cells = (
            row.name,
            row.library,
            row.threads,
            f"{row.seconds / size:.3g} {unit}",
            row.levels,
            row.log_pq and round(row.log_pq),
            row.secret,
            row.max_error and f"2^{math.log2(row.max_error):.1f}",
            row.peak_bytes and format_bytes(row.peak_bytes),
        )
        result.add_row(*("" if cell is None else str(cell) for cell in cells))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-peer", action="store_true", help="leave Lattigo and SEAL out")
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to stderr")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    for name, peer in ("Lattigo", lattigo), ("SEAL", seal):
        if not (args.no_peer or peer.available()):
            print(f"{name} is left out; to compare with it: {peer.INSTALL}", file=sys.stderr)

    device = backends.choose_device(args.device, 0, "the benchmark")
    rows = measure(args.sections or list(SECTIONS), device, not args.no_peer)
    console = Console(stderr=args.json, width=150, highlight=False, markup=False)
    console.print(hardware(device), table(rows))
    for label, ratio in ratios(rows).items():
        console.print(f"{ratio:6.2f}  {label}")
    if args.json:
        report = {
            "hardware": hardware(device),
            "rows": [*map(asdict, rows)],
            "ratios": ratios(rows),
        }
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    try:
        main()
    except (FheError, RuntimeError) as error:
        sys.exit(f"error: {error}")
