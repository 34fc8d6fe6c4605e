"""The papers' tables of whole applications, as projections beside what they report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bench.studies import PRIML_READINGS, REED, Study, Table, Workbench
from fheaccel.accel import chip_file
from fheaccel.models import published

F1_WORKLOADS = (
    *("lola-cifar", "lola-mnist", "lola-mnist-encrypted", "helr-step", "lookup"),
    *("bgv-bootstrap", "scalar-bootstrap"),
)
REED_WORKLOADS = (
    *("linreg-predict", "linreg-step", "logreg-predict", "logreg-step"),
    *("mlp-predict", "mlp-train"),
)
PRIML_WORKLOADS = ("helr-wide", "lola-cifar")


def _times(bench: Workbench, title: str, chip: str, names: Sequence[str]) -> Study:
    table = chip_file.load(chip).parameters
    assert table
    ours: Table = {}
    for name in names:
        result = bench(name, chip)
        ours[name] = {"ms": 1e3 * result.seconds, "key switches": result.key_switches or 0}
        if not result.bootstraps:
            ours[name]["ms on the fewest limbs"] = 1e3 * bench(name, chip, table.levels).seconds
    theirs = {name: {"ms": 1e3 * published.SECONDS[name, chip]} for name in names}
    guessed = ", ".join(name for name in names if name in published.GUESSED)
    return Study(title, f"Times and counts. We had to guess the size of {guessed}", ours, theirs)


def f1_applications(bench: Workbench) -> Study:
    return _times(bench, "F1: whole programs (Table 3)", "f1", F1_WORKLOADS)


def reed_applications(bench: Workbench) -> Study:
    return _times(bench, "REED: applications (Table 5)", REED[0], REED_WORKLOADS)


def priml_applications(bench: Workbench) -> Study:
    rows: Table = {}
    chips = {"PriML": "priml", "BTS": "bts", "CraterLake": "craterlake"}
    run = bench.as_read
    for label, chip in chips.items():
        rows[f"ms on {label}"] = {
            name: 1e3 * run(name, chip, chip_file.PAPER, 1).seconds for name in PRIML_WORKLOADS
        }
    for new, old in ("PriML", "BTS"), ("BTS", "CraterLake"):
        row = rows[f"time, {new} against {old}"] = {}
        for name in PRIML_WORKLOADS:
            saved = {}
            for reading in PRIML_READINGS:
                after, before = (run(name, chips[each], *reading).seconds for each in (new, old))
                saved[reading] = 100 * (1 - after / before)
            row[name] = saved[chip_file.PAPER, 1]
            row |= {f"{name}, least": min(saved.values()), f"{name}, most": max(saved.values())}
        row = rows[f"energy, {new} against {old}"] = {}
        for name in PRIML_WORKLOADS:
            results = (run(name, chips[each], chip_file.PAPER, 1) for each in (new, old))
            after, before = (each.energy_joules or 0 for each in results)
            row[name] = 100 * (1 - after / before)
    title, unit = "PriML: applications (V.B)", "Times, and then the percent saved"
    return Study(title, unit, rows, published.PRIML_APPLICATIONS)


STUDIES: dict[str, Callable[[Workbench], Study]] = {
    study.__name__.replace("_", "-"): study
    for study in (f1_applications, reed_applications, priml_applications)
}
