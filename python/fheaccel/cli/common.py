"""Options and figures that the commands share."""

import resource
import sys
from contextlib import suppress
from typing import Annotated, NotRequired, TypedDict

import typer

from fheaccel.devices import backends, dataflows
from fheaccel.devices.machines import Machine

JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
ThreadsOption = Annotated[
    int | None, typer.Option(help="CPU threads that evaluate.", show_default="a rank's cores")
]
KeyswitchOption = Annotated[
    str, typer.Option(help=f"The dataflow between ranks: {', '.join(dataflows.CHOICES)}.")
]
KernelsOption = Annotated[
    str, typer.Option(help=f"Whose kernel dataflows to run: {', '.join(backends.KERNELS)}.")
]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long ranks wait for one that is absent.")
]


class Target(TypedDict):
    """What `compile` plans for."""

    batch: int
    ranks: int
    machine: NotRequired[Machine | None]


def peak_memory() -> int:
    """This process's largest resident size, in bytes."""
    # Linux's rusage starts from the parent's peak.
    with suppress(OSError), open("/proc/self/status") as status:
        if peaks := [line.split()[1] for line in status if line.startswith("VmHWM:")]:
            return int(peaks[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
