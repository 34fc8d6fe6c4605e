"""`fheaccel project`: what a workload would cost on a chip, beside its paper's figure."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from fheaccel import Profile, Program, load
from fheaccel.accel import chip_file, lanes, layers, projection, scaling, sweeps, workloads
from fheaccel.accel.chip import Chip
from fheaccel.accel.dump import Dump
from fheaccel.accel.plot import timeline
from fheaccel.accel.report import Projection, format_si
from fheaccel.cli import common, sweep
from fheaccel.cli.output import show, show_json, tell
from fheaccel.cli.progress import progress_bar
from fheaccel.cli.stored import ForceOption, check_output
from fheaccel.models import published, registry
from fheaccel.models.cheetah import layer_shapes, lenet
from fheaccel.support import plots
from fheaccel.support.errors import InputError
from fheaccel.support.paths import replacing

_NAMES = (*workloads.NAMES, *registry.NAMES)
_NAMES += tuple(name for name in layer_shapes.NAMES if name not in _NAMES)


def project(
    workload: Annotated[
        str, typer.Argument(help=f"{', '.join(_NAMES)}, or a saved program or profile.")
    ],
    chip: Annotated[
        str,
        typer.Option(
            metavar="NAME_OR_FILE",
            help=f"{', '.join(chip_file.names())}; a TOML file; or this machine's cpu or cuda.",
        ),
    ],
    levels: Annotated[
        int | None,
        typer.Option(
            help="An operation's levels, or those that a bootstrap leaves.",
            show_default="the chip's",
        ),
    ] = None,
    log_n: Annotated[
        int | None,
        typer.Option(help="The ring's degree, as a power of two.", show_default="the chip's"),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the timeline or the sweep, as PNG, SVG or PDF."),
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the instruction streams.")
    ] = None,
    algorithms: Annotated[
        str, typer.Option(help="ours, or paper for those that the chip's authors ran.")
    ] = chip_file.OURS,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE,...",
            help="Change a key of the chip's file. Several values make a sweep.",
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(help="For --chip cpu.", show_default="all cores")
    ] = None,
    force: ForceOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each point.")] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Project a workload onto an accelerator: time, area, power, and the use of each unit."""
    if plot:
        plots.check(plot)
    if dump and os.path.isdir(dump):
        dump /= "streams.txt"
    for path in filter(None, (plot, dump)):
        check_output(path, None, force, [Path(workload), Path(chip)])
    if plot and dump and os.path.realpath(plot) == os.path.realpath(dump):
        raise InputError(f"--plot and --dump both name {plot}; give each a file")
    if as_csv and as_json:
        raise InputError("--csv and --json are both given; choose one")
    axes = sweeps.axes(settings or [])
    points = sweeps.points(projection.find_chip(chip, threads), axes, algorithms)
    job = _Job.of(workload, levels, log_n)
    if isinstance(job.saved, Profile) and (levels or log_n or dump or algorithms != chip_file.OURS):
        raise InputError("a profile is scaled as it ran; for those options, project its program")
    if points[1:] or as_csv:
        if dump:
            raise InputError("--dump is for one point; give each --set one value, and no --csv")
        return sweep.run(points, job.run, plot, force, as_csv, as_json)

    result = job.run(points[0].chip, dump, force)
    if plot and not result.timeline:
        raise InputError("a profile has no schedule to plot; project its program instead")
    paper = {} if axes else published.figures(workload, chip, *job.size)
    is_guessed = "seconds" in paper and workload in published.GUESSED
    token = job.run_step(points[0].chip)
    if as_json:
        later = {"token": token.as_dict()} if token else {}
        show_json(result.as_dict() | {"paper": paper, "paper_size_is_guessed": is_guessed} | later)
    elif token:
        show("The prompt", *_beside(result, {}, False), "")
        show("Each further token", *_beside(token, {}, False))
    else:
        show(*_beside(result, paper, is_guessed))
    if plot:
        timeline(result, plot, force)


@dataclass
class _Job:
    name: str
    levels: int | None
    log_n: int | None
    saved: Program | Profile | None = None
    # Of the last run: its levels, its ring, and whether those are the chip's own.
    size: tuple[int, int, bool] = 0, 0, True
    _programs: dict[int, Program] = field(default_factory=dict)  # By their slots.

    @staticmethod
    def of(name: str, levels: int | None, log_n: int | None) -> "_Job":
        if name in _NAMES:
            return _Job(name, levels, log_n)
        if not (Path(name).suffix or os.path.exists(name)):
            raise InputError(
                f"there is no workload {name!r}; the nearest is "
                f"{chip_file.nearest(name, _NAMES)!r}. Give a saved program, or one of "
                f"{', '.join(_NAMES)}"
            )
        if not isinstance(saved := load(name), Program | Profile):
            raise InputError(
                f"{name} holds {type(saved).__name__}; give a saved Program or Profile"
            )
        return _Job(name, levels, log_n, saved)

    def run(self, chip: Chip, dump: Path | None = None, force: bool = False) -> Projection:
        name = self.name
        if isinstance(self.saved, Profile):
            return scaling.scale(self.saved, chip)
        workloads.check_size(chip, self.levels, self.log_n)
        if dump and not chip.is_static:
            raise InputError(f"{chip.name} runs kernels, and has no instruction streams to dump")
        if _is_layerwise(name, chip):
            if self.levels or self.log_n:
                raise InputError(
                    f"the tuner sizes each layer of {name}; leave out --levels and --log-n"
                )
            if chip.engines or name not in lenet.NAMES:
                if dump:
                    raise InputError(
                        "lanes go in lockstep, and have no instruction streams to dump"
                    )
                return lanes.project(name, layer_shapes.layers(name), chip)
        work = self._workload(chip)
        is_default = _is_default(work, chip) or not (self.levels or self.log_n)
        self.size = work.params.depth + 1, work.params.log_n, is_default
        with ExitStack() as stack:
            file = dump and stack.enter_context(replacing(dump, force=force))
            progress = stack.enter_context(progress_bar("blocks")) if work.calls[1:] else None
            return projection.run(
                work, chip, Dump(file, work, chip).add if file else None, progress
            )

    def run_step(self, chip: Chip) -> Projection | None:
        """After `run`, if that was of a language model's prompt."""
        program = next(iter(self._programs.values()), self.saved)
        if isinstance(program, Program) and program.step:
            return _Job(f"a token of {self.name}", self.levels, self.log_n, program.step).run(chip)
        return None

    def _workload(self, chip: Chip) -> workloads.Workload:
        name, program = self.name, self.saved
        if name in lenet.NAMES:
            stages = lenet.load(name).stages
            return layers.workload(name, [(s.layer, s.weights, s.bias) for s in stages], chip)
        if name in workloads.NAMES:
            return workloads.named(name, chip, self.levels, self.log_n)
        if not isinstance(program, Program):
            if (slots := registry.slots_for(name, chip, self.log_n)) not in self._programs:
                tell(f"Compiling {name}")
                self._programs[slots] = registry.named(name, slots)
            program = self._programs[slots]
        return registry.on_chip(program, name, chip, self.levels, self.log_n)


def _is_layerwise(name: str, chip: Chip) -> bool:
    """A network that also compiles to CKKS runs a layer at a time only on engines."""
    return name in layer_shapes.NAMES and (chip.engines is not None or name not in registry.NAMES)


def _is_default(work: workloads.Workload, chip: Chip) -> bool:
    params, table = work.params, chip.parameters
    if table is None:
        return False
    depth = table.levels_left if params.bootstrap else table.levels - 1
    return (params.depth, params.log_n) == (depth, table.log_n)


def _beside(result: Projection, paper: dict[str, float], is_guessed: bool) -> list[str]:
    shown: dict[str, tuple[str, Callable[[float], str]]] = {
        "seconds": ("time", lambda value: format_si(value, "s")),
        "area_mm2": ("area", "{:.1f} mm2".format),
        "power_watts": ("power", "{:.1f} W at full use".format),
        "die_yield": ("yield", "{:.0%}".format),
    }
    notes = {}
    for name, value in paper.items():
        row, form = shown[name]
        gap = f"ours is {getattr(result, name) / value - 1:+.0%}"
        if is_guessed and name == "seconds":
            gap = "not comparable, since we had to guess its workload's size"
        notes[row] = f"  (the paper: {form(value)}; {gap})"
    return [f"{row:<14} {text}{notes.get(row, '')}" for row, text in result.rows().items()]
