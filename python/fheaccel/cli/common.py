"""Options and output that the commands share. Results go to standard output, all else to error."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Annotated

import typer
from rich import progress as bars
from rich.console import Console

from fheaccel.api.values import Progress
from fheaccel.core import dataflows, devices

JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
ThreadsOption = Annotated[
    int | None, typer.Option(help="CPU threads that evaluate.", show_default="a rank's cores")
]
KeyswitchOption = Annotated[
    str, typer.Option(help=f"The dataflow between ranks: {', '.join(dataflows.CHOICES)}.")
]
KernelsOption = Annotated[
    str, typer.Option(help=f"Whose kernel dataflows to run: {', '.join(devices.KERNELS)}.")
]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long ranks wait for one that is absent.")
]

results = Console(markup=False, highlight=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, soft_wrap=True, stderr=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """A bar on a terminal. In a log, a line for each tenth, and at least one a minute."""
    if not messages.is_terminal:
        logged: list[tuple[float, float]] = []

        def log(fraction: float, name: str) -> None:
            now = time.monotonic()
            if (
                logged
                and int(10 * fraction) == int(10 * logged[-1][0])
                and now < logged[-1][1] + 60
            ):
                return
            logged.append((fraction, now))
            done, seconds = fraction - logged[0][0], now - logged[0][1]
            left = timedelta(seconds=round(seconds / done * (1 - fraction))) if done > 0 else None
            messages.print(f"{title} {fraction:4.0%}  {name}" + (f", {left} left" if left else ""))

        yield log
        return
    columns = (
        bars.TextColumn(f"{title:<7}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=messages, speed_estimate_period=600) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda fraction, name: bar.update(task, completed=fraction, description=name)


def peak_memory() -> int:
    """This process's largest resident size, in bytes."""
    # Linux's rusage starts from the parent's peak.
    with suppress(OSError), open("/proc/self/status") as status:
        if peaks := [line.split()[1] for line in status if line.startswith("VmHWM:")]:
            return int(peaks[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
