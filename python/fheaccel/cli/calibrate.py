"""`fheaccel calibrate`: this machine as a chip file."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fheaccel import distributed
from fheaccel.accel import chip_file, measuring
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.cli import common
from fheaccel.cli.output import lines_of, show, tell
from fheaccel.cli.stored import ForceOption, check_output
from fheaccel.devices.ranks.seating import take_seat
from fheaccel.support.errors import FileError
from fheaccel.support.paths import replacing


def calibrate(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The chip file to write.")] = Path(
        "machine.toml"
    ),
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    force: ForceOption = False,
) -> None:
    """Time this machine's kernels, and under torchrun its links, and write them as a chip file."""
    group = distributed.init(timeout)
    peers = group.peers
    peers.together("calibrate", lambda: None if group.rank else _check(out, force))
    seat = take_seat(peers, device, threads, 0, "measuring")
    if not group.rank:
        tell(f"Timing {seat.device}")
    # All at once, since the ranks of a host share its memory.
    chip = peers.together("calibrate", lambda: measuring.measure(seat.device, seat.threads))
    if peers.others:
        chip = measuring.with_links(chip, group, device, threads)
    if not group.rank:
        text = chip_file.text_of(replace(chip, name=chip.name.partition(":")[0]))
        with replacing(out, force=force) as file:
            file.write(text.encode())
        show(*lines_of(text))
        tell(f"Wrote {out}: give it to `fheaccel project --chip`")


def _check(out: Path, force: bool) -> None:
    check_output(out, None, force)
    if out.exists() and not force:
        raise FileError(f"cannot write {out}: it exists; name another, or pass --force")
