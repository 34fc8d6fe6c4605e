"""Puts a workload on a chip: each distinct block once, and then the calls on the chips' clocks."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from fheaccel import _native as native
from fheaccel.accel import analytic, chip_file, measuring, scaling, scheduling, workloads
from fheaccel.accel.analytic import Bound
from fheaccel.accel.chip import Chip
from fheaccel.accel.report import TIMELINE_PARTS, Projection, outcome
from fheaccel.accel.scheduling import Timing
from fheaccel.accel.workloads import Compiled, Workload
from fheaccel.devices.machines import Machine
from fheaccel.runtime.profiles import blocks
from fheaccel.runtime.profiles.blocks import Block, Call, Trace
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.support.arrays import Array
from fheaccel.support.errors import ChipError, InputError
from fheaccel.support.shortage import survives_shortage

Inspector = Callable[[Block, native.Schedule], None]


@survives_shortage
def project(
    workload: Profile | Compiled | str,
    chip: str | os.PathLike[str],
    *,
    levels: int | None = None,
    log_n: int | None = None,
    algorithms: str = chip_file.OURS,
    changes: Mapping[str, Any] | None = None,
) -> Projection:
    """What a workload would cost on a chip.

    Args:
        workload: A Program, which is recompiled for the chip's parameters, traced and scheduled;
            a Profile, whose work is scaled to the chip as it is; or "ntt", "automorphism",
            "multiply", "rotate", "keyswitch", "bootstrap" or their like in other schemes.
        chip: A name, a TOML file, or "cpu" or "cuda" for a device here, whose kernels are timed.
        levels: An operation's levels, or those that a bootstrap leaves.
        log_n: The ring's degree, as a power of two.
        algorithms: "ours", or "paper" for those that the chip's authors ran.
        changes: Keys of the chip's file with other values, as in `{"core.scratchpad": "1 GiB"}`.

    Returns:
        The time, area, power and use of each unit.

    Raises:
        FheError: If the chip is described wrongly, or cannot run the workload.
    """
    if isinstance(workload, Profile):
        if levels is not None or log_n is not None or algorithms != chip_file.OURS:
            raise InputError(
                "a profile has the size and algorithms that it ran with; project its program"
            )
    elif not isinstance(workload, Compiled | str):
        raise InputError(
            f"cannot project {type(workload).__name__}; give a Program, a Profile or a name"
        )
    elif isinstance(workload, str) and workload not in workloads.NAMES:
        raise InputError(
            f"there is no workload {workload!r}; give a Program, a Profile, or one of "
            f"{', '.join(workloads.NAMES)}"
        )
    target = chip_file.load(find_chip(chip), chip_file.nested(changes or {}), algorithms)
    if isinstance(workload, Profile):
        return scaling.scale(workload, target)
    if isinstance(workload, str):
        return run(workloads.named(workload, target, levels, log_n), target)
    return run(workloads.recompiled(workload, "the program", target, levels, log_n), target)


def machine(chip: str | os.PathLike[str]) -> Machine:
    """The costs of some devices and their links, for `compile(..., ranks=n, machine=...)`.

    Args:
        chip: A name or a TOML file with a network, such as `fheaccel calibrate` writes.

    Returns:
        What the compiler plans by.

    Raises:
        FheError: If the chip is described wrongly, or has no network.
    """
    if (target := chip_file.load(find_chip(chip))).network is None:
        raise ChipError(
            f"{target.name} has no [network] table; calibrate under torchrun, or add one"
        )
    return target.machine


def find_chip(chip: str | os.PathLike[str], threads: int | None = None) -> chip_file.Source:
    if not isinstance(chip, str | os.PathLike):
        raise InputError(f"the chip must be a name or a path, not {type(chip).__name__}")
    if isinstance(chip, str) and chip.partition(":")[0] in ("cpu", "cuda"):
        return measuring.measure(chip, threads)
    if threads is not None:
        raise InputError("threads are only for the chip 'cpu'; leave them out")
    return chip


@dataclass(frozen=True, eq=False)
class _Priced:
    timing: Timing
    bound: Bound
    key_switches: int


def run(
    workload: Workload,
    chip: Chip,
    inspect: Inspector | None = None,
    progress: Callable[[float, str], None] | None = None,
) -> Projection:
    distinct = {call.block: call.name for call in workload.calls}
    priced = {}
    # A static chip's traces have tapes, which are too large to keep.
    trace = partial(blocks.trace, with_tape=True) if chip.is_static else cache(blocks.trace)
    keeps_weights = not chip.is_static and analytic.keeps_weights(
        [trace(call.block).tracks[0] for call in workload.calls], chip
    )
    for index, (block, name) in enumerate(distinct.items()):
        if progress:
            progress(index / len(distinct), name)
        priced[block] = _price(block, trace(block), chip, workload, keeps_weights, inspect)
    calls, repeats = workload.calls, workload.repeats
    starts, seconds = _lay_out(calls, chip, {b: each.timing.seconds for b, each in priced.items()})
    bound = (
        _bound([priced[call.block].bound for call in calls], chip) if chip.is_static else seconds
    )

    moments = np.linspace(0, seconds, TIMELINE_PARTS + 1)
    resources = [*chip.units.present, analytic.MEMORY] + [analytic.LINK] * (chip.count > 1)
    done: dict[str, Array] = {name: np.zeros(len(moments)) for name in resources}
    traffic, by_operation = defaultdict[str, float](float), defaultdict[str, float](float)
    busiest = defaultdict[str, float](float)
    for call, start in zip(calls, starts, strict=True):
        timing = priced[call.block].timing
        for name, most in timing.busiest.items():
            busiest[name] += most * len(call.chips)
        for name, busy in timing.progress.items():
            done[name] += np.interp(
                moments, start + np.linspace(0, timing.seconds, len(busy)), busy
            )
        for name, count in timing.traffic.items():
            traffic[name] += count / repeats
        by_operation[call.block.kind] += timing.seconds * len(call.chips) / chip.count / repeats
    part = chip.count * seconds / TIMELINE_PARTS or 1.0
    return Projection(
        workload=workload.name,
        parameters=workload.description or _parameters(workload),
        method=_method(workload, chip, priced),
        bound_seconds=bound / repeats,
        traffic_bytes=dict(traffic),
        seconds_by_operation=dict(sorted(by_operation.items(), key=lambda item: -item[1])),
        bootstraps=workload.bootstraps,
        key_switches=sum(priced[call.block].key_switches for call in calls) // repeats,
        timeline={name: np.diff(busy) / part for name, busy in done.items()},
        **outcome(
            chip,
            seconds / repeats,
            {n: float(busy[-1]) / repeats for n, busy in done.items()},
            busiest,
        ),
    )


def _price(
    block: Block,
    trace: Trace,
    chip: Chip,
    workload: Workload,
    keeps_weights: bool,
    inspect: Inspector | None,
) -> _Priced:
    is_warm, log_n = workload.repeats > 1, block.params.log_n
    tracks = [track.without("encode") for track in trace.tracks] if keeps_weights else trace.tracks
    # The bound holds for any schedule, and another might keep limbs from the call before.
    bound = analytic.bound(tracks, chip, is_warm or len(workload.calls) > 1)
    if chip.is_static:
        schedule = scheduling.schedule(trace.records, chip, log_n, is_warm)
        timing = scheduling.timing(schedule, chip, block.policy.ranks, log_n)
        if inspect:
            inspect(block, schedule)
    else:
        progress = {name: np.array([0, busy]) for name, busy in bound.busy.items()}
        traffic = {"memory": bound.memory_bytes, "links": bound.link_bytes}
        timing = Timing(bound.seconds, progress, bound.busy, traffic)
    return _Priced(timing, bound, trace.key_switches)


def _bound(bounds: Sequence[Bound], chip: Chip) -> float:
    """Of calls that may overlap in any way."""
    resources = {name for each in bounds for name in each.busy}
    totals = (sum(each.busy.get(name, 0.0) for each in bounds) / chip.count for name in resources)
    return max(*totals, *(each.seconds for each in bounds))


def _lay_out(
    calls: Sequence[Call], chip: Chip, seconds: Mapping[Block, float]
) -> tuple[list[float], float]:
    """Each call's start, once all its chips are free; and the end of them all."""
    free, starts = [0.0] * chip.count, []
    for call in calls:
        starts.append(max(free[index] for index in call.chips))
        for index in call.chips:
            free[index] = starts[-1] + seconds[call.block]
    return starts, max(free)


def _parameters(workload: Workload) -> str:
    whose = "our own" if workload.params.is_own else "the chip's own"
    return f"{whose} ({workload.params})"


def _method(workload: Workload, chip: Chip, priced: Mapping[Block, _Priced]) -> str:
    if not chip.is_static:
        how = "the sum over a trace's kernels"
    else:
        count = sum(each.timing.instructions for each in priced.values())
        how = f"a static schedule of a trace, in {count:,} instructions"
        if workload.repeats > 1:
            how += (
                f"; the average of {workload.repeats} operations on operands that are on the chip"
            )
        if len(workload.calls) > 1:
            how += f"; {len(workload.calls):,} calls of {len(priced)} blocks"
            how += ", between which nothing stays on the chip"
    if chip.algorithms == chip.paper:
        how += "; by its paper's algorithms"
    return f"{how}. {measuring.provenance(chip)}"
