"""The papers' tables of whole applications, as projections beside what they report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bench.studies import REED, Study, Table, Workbench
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
    return Study(title, "Times and counts", ours, theirs)


def f1_applications(bench: Workbench) -> Study:
    return _times(bench, "F1: whole programs (Table 3)", "f1", F1_WORKLOADS)


def reed_applications(bench: Workbench) -> Study:
    return _times(bench, "REED: applications (Table 5)", REED[0], REED_WORKLOADS)


def priml_applications(bench: Workbench) -> Study:
    rows: Table = {}
    chips = {"PriML": "priml", "BTS": "bts", "CraterLake": "craterlake"}
    for label, chip in chips.items():
        rows[f"ms on {label}"] = {name: 1e3 * bench(name, chip).seconds for name in PRIML_WORKLOADS}
    for new, old in ("PriML", "BTS"), ("BTS", "CraterLake"):
        for label, field in ("time", "seconds"), ("energy", "energy_joules"):
            costs = {
                name: [getattr(bench(name, chips[each]), field) for each in (new, old)]
                for name in PRIML_WORKLOADS
            }
            rows[f"{label}, {new} against {old}"] = {
                name: 100 * (1 - after / before) for name, (after, before) in costs.items()
            }
    title, unit = "PriML: applications (V.B)", "Times, and then the percent saved"
    return Study(title, unit, rows, published.PRIML_APPLICATIONS)


STUDIES: dict[str, Callable[[Workbench], Study]] = {
    study.__name__.replace("_", "-"): study
    for study in (f1_applications, reed_applications, priml_applications)
}
