"""The studies of the accelerator papers, each as a table of projections beside what it reports."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from fheaccel import Program
from fheaccel.accel import Projection, chip_file, projection, workloads
from fheaccel.accel.chip_file import OURS, PAPER
from fheaccel.models import published, registry

Table: TypeAlias = dict[str, dict[str, float]]
CINNAMON = ("cinnamon-m", "cinnamon-4", "cinnamon-8", "cinnamon-12")
REED = ("reed-1024x64", "reed-512x128")
OTHERS = ("ark", "sharp", "craterlake-14nm")
_ONE_CHIP = {"chips": 1}
_OPERATIONS = ("multiply", "rotate", "bootstrap")
# Its text gives neither the algorithms nor a memory stack's rate. A thousandfold rate stands for a
# simulator that does not charge for memory at all.
PRIML_READINGS = list(itertools.product((PAPER, OURS), (0.5, 1, 1000)))


@dataclass(frozen=True)
class Study:
    title: str
    unit: str
    rows: Table
    paper: Table = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))


class Workbench:
    """Compiles each model once, and projects each case once."""

    def __init__(self, models: Sequence[str]) -> None:
        self.models, self.workloads = list(models), ["bootstrap", *models]
        self._programs: dict[tuple[str, int], Program] = {}
        self._results: dict[str, Projection] = {}

    def __call__(
        self,
        workload: str,
        name: str,
        levels: int | None = None,
        log_n: int | None = None,
        algorithms: str = OURS,
        **changes: Mapping[str, Any],
    ) -> Projection:
        case = json.dumps([workload, name, levels, log_n, algorithms, changes])
        if case not in self._results:
            chip = chip_file.load(name, changes, algorithms)
            if workload in workloads.NAMES:
                work = workloads.named(workload, chip, levels, log_n)
            else:
                packing = workload, registry.slots_for(workload, chip, log_n)
                if packing not in self._programs:
                    self._programs[packing] = registry.named(*packing)
                work = registry.on_chip(self._programs[packing], workload, chip, levels, log_n)
            self._results[case] = projection.run(work, chip)
        return self._results[case]

    def as_read(
        self, workload: str, name: str, whose: str, memory: float, **changes: Mapping[str, Any]
    ) -> Projection:
        """With so many times the memory's bandwidth."""
        rate = {"bandwidth": f"{memory * chip_file.load(name).memory.bandwidth} B/s"}
        return self(workload, name, None, None, whose, memory=rate, **changes)


def _times(bench: Workbench, title: str, names: Sequence[str], chips: Sequence[str]) -> Study:
    ours: Table = {}
    theirs: Table = {}
    for name in names:
        for label, whose in ("the paper's algorithms", PAPER), ("ours", OURS):
            times = (1e3 * bench(name, chip, algorithms=whose).seconds for chip in chips)
            ours[f"{name}, {label}"] = dict(zip(chips, times, strict=True))
        reported = {chip: 1e3 * published.SECONDS[name, chip] for chip in chips}
        theirs[f"{name}, the paper's algorithms"] = reported
    return Study(title, "Milliseconds", ours, theirs)


def cinnamon_times(bench: Workbench) -> Study:
    return _times(bench, "Cinnamon: times (Table 2)", bench.workloads, CINNAMON)


def other_chips(bench: Workbench) -> Study:
    names = [name for name in bench.workloads if (name, "ark") in published.SECONDS]
    return _times(bench, "ARK, SHARP and CraterLake: times", names, OTHERS)


def cinnamon_work(bench: Workbench) -> Study:
    rows = {}
    for name in bench.workloads:
        result = bench(name, "cinnamon-4")
        refreshing = 1e3 * result.seconds_by_operation["bootstrap"]
        rows[name] = {
            "bootstraps": float(result.bootstraps or 0),
            "key switches": result.key_switches or 0,
            "ms in bootstraps": refreshing,
            "ms in all else": max(1e3 * result.seconds - refreshing, 0),
        }
    return Study("Cinnamon: the work on 4 chips", "Counts and times", rows, published.CINNAMON_WORK)


def cinnamon_scaling(bench: Workbench) -> Study:
    run = partial(bench, "bootstrap", algorithms=PAPER)
    rows = {
        f"{levels} levels left": {
            chip: run("cinnamon-4", levels, network=_ONE_CHIP).seconds / run(chip, levels).seconds
            for chip in CINNAMON[1:]
        }
        for levels in (13, 21)
    }
    title = "Cinnamon: a bootstrap over more chips (Figure 14)"
    return Study(title, "Speed against one chip", rows, published.CINNAMON_SCALING)


def cinnamon_keyswitch(bench: Workbench) -> Study:
    variants = {
        "broadcast": ("broadcast", False, False),
        "input broadcast": ("input-broadcast", False, False),
        "input broadcast, batched": ("input-broadcast", True, False),
        "both, batched": ("auto", True, False),
        "both, batched, with streams": ("auto", True, True),
    }
    run = partial(bench, "bootstrap", "cinnamon-4", algorithms=PAPER)
    alone, rows = run(network=_ONE_CHIP).seconds, {}
    for label, choices in variants.items():
        flow = dict(zip(("keyswitch", "batching", "streams"), choices, strict=True))
        rows[label] = {
            link: alone / run(dataflow=flow, network={"bandwidth": link}).seconds
            for link in ("256 GB/s", "512 GB/s", "1024 GB/s")
        }
    title = "Cinnamon: key switching and link bandwidth (Figure 13)"
    return Study(
        title, "A bootstrap's speed on 4 chips against one", rows, published.CINNAMON_ABLATION
    )


def cinnamon_sensitivity(bench: Workbench) -> Study:
    chip = chip_file.load("cinnamon-4")

    def changes(factor: float) -> dict[str, dict[str, Any]]:
        assert chip.network
        units = {name: {"lanes": factor * unit.lanes} for name, unit in chip.units.present.items()}
        return {
            "registers": {"core": {"scratchpad": f"{factor * chip.core.scratchpad} B"}},
            "link bandwidth": {"network": {"bandwidth": f"{factor * chip.network.bandwidth} B/s"}},
            "memory bandwidth": {"memory": {"bandwidth": f"{factor * chip.memory.bandwidth} B/s"}},
            "lanes": {"units": units},
        }

    rows: Table = {resource: {} for resource in changes(1)}
    for name in bench.workloads[:2]:
        for label, factor in ("halved", 0.5), ("doubled", 2):
            for resource, tables in changes(factor).items():
                run = partial(bench, name, chip.name, None, None, PAPER)
                rows[resource][f"{name}, {label}"] = run().seconds / run(**tables).seconds
    return Study(
        "Cinnamon: sensitivity (Figure 16)", "Speed on 4 chips, against the unchanged ones", rows
    )


def cinnamon_utilisation(bench: Workbench) -> Study:
    chip, rows = chip_file.load("cinnamon-4"), {}
    areas = {name: chip.parts[name].count * chip.parts[name].area for name in chip.units.present}
    cases = [(name, "cinnamon-4") for name in bench.workloads]
    for name, system in cases + [(bench.workloads[-1], each) for each in CINNAMON[2:]]:
        use = bench(name, system, algorithms=PAPER).utilisation
        compute = sum(use[unit] * area for unit, area in areas.items()) / sum(areas.values())
        shares = {"units, by area": compute, "memory": use["memory"], "links": use["link"]}
        rows[f"{name} on {system}"] = {label: 100 * share for label, share in shares.items()}
    about = dict.fromkeys(shares, published.CINNAMON_UTILISATION)
    paper = {f"{name} on {system}": about for name, system in cases}
    return Study("Cinnamon: utilisation (Figure 15)", "Percent of the time", rows, paper)


def cinnamon_cost(bench: Workbench) -> Study:
    ours: Table = {}
    theirs: Table = {}
    for name in bench.workloads:
        results = [bench(name, chip, algorithms=PAPER) for chip in CINNAMON]
        spent = [each.seconds * (each.cost_dollars or 0) for each in results]
        reported = [published.SECONDS[name, chip] * published.COSTS[chip] for chip in CINNAMON]
        for table, products in (ours, spent), (theirs, reported):
            table[name] = {
                c: products[0] / each for c, each in zip(CINNAMON, products, strict=True)
            }
    title = "Cinnamon: performance per dollar (Tables 2 and 3)"
    return Study(title, "Against the monolithic chip, for all the dies", ours, theirs)


def gpus(bench: Workbench) -> Study:
    rows: Table = {}
    for name in bench.workloads:
        times = {n: bench(name, "h100-8", network={"chips": n}).seconds for n in (1, 2, 4, 8)}
        rows[name] = {"ms on one": 1e3 * times[1]}
        rows[name] |= {f"speed-up on {n}": times[1] / times[n] for n in (2, 4, 8)}
    return Study("H100s on a switch", "From the estimated rates of one", rows)


def f1_operations(bench: Workbench) -> Study:
    sizes = {
        f"N = 2^{log_n}, {levels} limbs": (levels, log_n)
        for levels, log_n in ((4, 12), (7, 13), (14, 14))
    }
    names = ("ntt", "automorphism", "bgv-multiply", "bgv-rotate", "multiply", "rotate")
    ours = {n: {s: 1e9 * bench(n, "f1", *size).seconds for s, size in sizes.items()} for n in names}
    known = published.F1_SECONDS
    theirs = {
        name: {s: 1e9 * known[n, *size] for s, size in sizes.items() if (n, *size) in known}
        for name, n in ((name, name.removeprefix("bgv-")) for name in names)
    }
    return Study(
        "F1: single operations (Table 4)", "Nanoseconds each, at full throughput", ours, theirs
    )


def f1_traffic(bench: Workbench) -> Study:
    groups = {
        "keys": "keys",
        "plaintexts": "plaintexts",
        "inputs and outputs": "puts",
        "spills": "spill",
    }
    rows = {}
    for size in 16, 64, 256:
        traffic = bench("bootstrap", "f1", core={"scratchpad": f"{size} MiB"}).traffic_bytes
        rows[f"{size} MiB"] = {
            label: sum(count for kind, count in traffic.items() if part in kind) / 2**20
            for label, part in groups.items()
        }
    return Study(
        "F1: a bootstrap's data movement (Figure 9a)", "MiB, by the scratchpad's size", rows
    )


def reed_times(bench: Workbench) -> Study:
    return _times(
        bench, "REED: times (Table 3)", ("automorphism", "keyswitch", "multiply", "bootstrap"), REED
    )


def reed_chiplets(bench: Workbench) -> Study:
    rows = {}
    for name in REED:
        for chips in 1, 2, 4, 8, 16:
            switch, refresh = (
                bench(each, name, network={"chips": chips}) for each in ("keyswitch", "bootstrap")
            )
            rows[f"{chips} of {name}"] = {
                "key switch, ms": 1e3 * switch.seconds,
                "bootstrap, ms": 1e3 * refresh.seconds,
                "NTT's use, %": 100 * switch.utilisation["ntt"],
                "EDAP, J ms mm2": 1e3
                * refresh.seconds
                * (refresh.energy_joules or 0)
                * (refresh.area_mm2 or 0),
            }
    return Study(
        "REED: chiplets (5.3 and the appendix)",
        "The use is a key switch's, the EDAP a bootstrap's",
        rows,
    )


def priml_design(bench: Workbench) -> Study:
    # Without them, a matrix crosses the two crossbars of 16 ports.
    variants: dict[str, tuple[str, dict[str, Any]]] = {
        "512-bit words, against 256": ("priml", {"core": {"word": "256 bit"}}),
        "512 MB, against 256": ("priml", {"core": {"scratchpad": "256 MiB"}}),
        "transposes in the scratchpad": ("priml", {"units": {"transpose": {"lanes": 32}}}),
        "against BTS": ("bts", {}),
        "against CraterLake": ("craterlake", {}),
    }

    def saved(other: str, tables: dict[str, Any], whose: str, memory: float) -> dict[str, float]:
        run = partial(bench.as_read, whose=whose, memory=memory)
        shares = {
            name: 100 * (1 - run(name, "priml").seconds / run(name, other, **tables).seconds)
            for name in _OPERATIONS
        }
        return shares | {"mean": sum(shares.values()) / len(shares)}

    rows = {}
    for label, variant in variants.items():
        means = [saved(*variant, *reading)["mean"] for reading in PRIML_READINGS]
        rows[label] = saved(*variant, PAPER, 1) | {"least": min(means), "most": max(means)}
    unit = "Percent of the time saved, and the mean's range over the readings"
    return Study("PriML: design (V.A and V.C)", unit, rows, published.PRIML)


def areas(bench: Workbench) -> Study:
    ours: Table = {}
    theirs: Table = {}
    for name, area in published.AREAS.items():
        result = bench("ntt", name)
        ours[name] = {"mm2": result.area_mm2 or 0, "yield, %": 100 * (result.die_yield or 0)}
        known = {"yield, %": 100 * published.YIELDS[name]} if name in published.YIELDS else {}
        theirs[name] = {"mm2": area} | known
    return Study("Areas and yields", "The area of all the dies, and the yield of one", ours, theirs)


STUDIES: dict[str, Callable[[Workbench], Study]] = {
    study.__name__.replace("_", "-"): study
    for study in (
        *(cinnamon_times, cinnamon_work, cinnamon_scaling, cinnamon_keyswitch),
        *(cinnamon_sensitivity, cinnamon_utilisation, cinnamon_cost, other_chips, gpus),
        *(f1_operations, f1_traffic, reed_times, reed_chiplets, priml_design, areas),
    )
}
