"""What the accelerators' papers report. It is only shown beside ours: no model reads it."""

from __future__ import annotations

_CINNAMON = ("cinnamon-m", "cinnamon-4", "cinnamon-8", "cinnamon-12")
_REED = ("reed-1024x64", "reed-512x128")

# Seconds at each chip's own setting: Cinnamon's Table 2, REED's Table 3.
SECONDS: dict[tuple[str, str], float] = {
    (workload, chip): milliseconds / 1e3
    for workload, chips, times in (
        ("bootstrap", _CINNAMON, (1.87, 1.98, 1.71, 1.63)),
        ("resnet20", _CINNAMON, (105.94, 94.52, 73.85, 70.57)),
        ("bert", _CINNAMON, (3830, 3830, 2070, 1670)),
        ("helr", _CINNAMON, (73.20, 87.61, 68.74, 48.76)),
        ("resnet50", ("cheetah",), (198,)),
        ("automorphism", _REED, (0.005, 0.003)),
        ("keyswitch", _REED, (0.19, 0.08)),
        ("multiply", _REED, (0.22, 0.11)),
        ("bootstrap", _REED, (14.2, 7.1)),
    )
    for chip, milliseconds in zip(chips, times, strict=True)
}

# F1's Table 3.
SECONDS |= {
    ("lola-cifar", "f1"): 241e-3,
    ("lola-mnist", "f1"): 0.17e-3,
    ("lola-mnist-encrypted", "f1"): 0.36e-3,
    ("helr-step", "f1"): 1.15e-3,
    ("lookup", "f1"): 4.36e-3,
    ("bgv-bootstrap", "f1"): 2.40e-3,
    ("scalar-bootstrap", "f1"): 1.30e-3,
}

# REED's Table 5. Its network takes 920 s for about 7,000 iterations, and ours makes 10.
SECONDS |= {
    ("linreg-predict", _REED[0]): 0.31e-3,
    ("linreg-step", _REED[0]): 4.6e-3,
    ("logreg-predict", _REED[0]): 0.46e-3,
    ("logreg-step", _REED[0]): 3.8e-3,
    ("mlp-predict", _REED[0]): 48.6e-3,
    ("mlp-train", _REED[0]): 920 / 7000 * 10,
}

# Cinnamon's Table 2 has two of these, and SHARP's own paper the third.
SECONDS |= {
    (workload, chip): milliseconds / 1e3
    for chip, times in (
        ("craterlake-14nm", (6.33, 321.26)),
        ("ark", (3.5, 125)),
        ("sharp", (3.12, 99)),
    )
    for workload, milliseconds in zip(("bootstrap", "resnet20"), times, strict=True)
}

# Their papers leave out a size, the packing or the count of iterations, so ours is a guess.
GUESSED = frozenset(
    ("helr", "helr-step", "lookup", "lola-cifar", "lola-mnist", "lola-mnist-encrypted", "resnet50")
) | {
    f"{model}-{job}"
    for model in ("linreg", "logreg", "mlp")
    for job in ("predict", "step", "train")
}

# F1's Table 4, by workload, levels and log N. Only these of its cells were at hand.
F1_SECONDS = {
    ("ntt", 4, 12): 12.8e-9,
    ("automorphism", 4, 12): 12.8e-9,
    ("multiply", 7, 13): 300e-9,
    ("rotate", 7, 13): 224e-9,
    ("multiply", 14, 14): 2000e-9,
    ("rotate", 14, 14): 1680e-9,
}

# Of all the chips: Cinnamon's Table 1 and 6.1, and the tables of the others that their files name.
AREAS = {
    "cinnamon-m": 719.78,
    **{f"cinnamon-{count}": count * 223.18 for count in (4, 8, 12)},
    "f1": 151.4,
    "reed-1024x64": 96.7,
    "reed-512x128": 177.0,
    "priml": 290.1,
}

# With every unit busy: F1's Table 2, PriML's Table I. The other chips' files hold their totals.
PEAK_WATTS = {"f1": 180.4, "priml": 146.2}

# Cinnamon's Table 3.
YIELDS = dict(zip(_CINNAMON, (0.31, 0.66, 0.66, 0.66), strict=True))
COSTS = dict(zip(_CINNAMON, (25e6, 4 * 3.5e6, 8 * 3.5e6, 12 * 3.5e6), strict=True))

# These are by the rows and columns of the studies that show them. From Cinnamon's 7.5, 7.3 and 1:
CINNAMON_SCALING = {
    "13 levels left": dict(zip(_CINNAMON[1:], (4.18, 4.78, 4.98), strict=True)),
    "21 levels left": dict(zip(_CINNAMON[1:], (5.28, 8.12, 8.81), strict=True)),
}
CINNAMON_ABLATION = {
    "broadcast": {"256 GB/s": 1 / 2.14},
    "input broadcast, batched": {"256 GB/s": 2.34},
    "both, batched": {"256 GB/s": 3.22},
    "both, batched, with streams": {"256 GB/s": 4.18, "512 GB/s": 5.0},
}
CINNAMON_UTILISATION = 60.0  # "Close to", in 7.6, for the units, the memory and the links.
CINNAMON_WORK = {"resnet20": {"bootstraps": 50.0}, "bert": {"bootstraps": 1400.0}}

# From Cheetah's V.C, I and VI; and its Table VI, as engines, their lanes, milliseconds and mm2.
CHEETAH_SPEEDUPS = {
    "vgg16": {"HE-PTune": 11.7},
    "resnet50": {"HE-PTune": 5.5, "Sched-PA": 55.6 / 5.5, "both": 55.6},
    "harmonic mean": {"HE-PTune": 2.98, "Sched-PA": 5.2, "both": 13.5},
    "the same without MNIST": {"HE-PTune": 5.25, "Sched-PA": 6.11, "both": 30.3},
}
CHEETAH_DESIGNS = (
    ("resnet50", 4, 512, 198.0, 587.0),
    ("resnet50", 8, 512, 101.0, 1173.0),
    ("vgg16", 16, 128, 386.0, 587.0),
    ("vgg16", 32, 256, 104.0, 2347.0),
    ("alexnet", 16, 128, 111.0, 587.0),
    ("alexnet", 32, 128, 61.0, 1174.0),
)

# From PriML's V.C and V.A. Against CraterLake, its 96% over BTS and BTS's 69% come to 98.8%.
PRIML = {
    "512-bit words, against 256": {"mean": 39.0},
    "512 MB, against 256": {"mean": 27.0},
    "against BTS": {"mean": 96.0},
    "against CraterLake": {"mean": 98.8},
}

# From its V.B, in percent saved.
PRIML_APPLICATIONS = {
    "time, PriML against BTS": {"helr-wide": 96.0, "lola-cifar": 93.0},
    "energy, PriML against BTS": {"helr-wide": 96.4, "lola-cifar": 93.3},
    "time, BTS against CraterLake": {"helr-wide": 65.5, "lola-cifar": 57.4},
    "energy, BTS against CraterLake": {"helr-wide": 62.7, "lola-cifar": 54.0},
}


def figures(
    workload: str, chip: str, levels: int, log_n: int, is_default: bool
) -> dict[str, float]:
    """By the fields of a Projection. `levels` counts those of an operation's ciphertexts."""
    seconds = SECONDS.get((workload, chip)) if is_default else None
    if chip == "f1":
        seconds = F1_SECONDS.get((workload.removeprefix("bgv-"), levels, log_n), seconds)
    known = {"seconds": seconds, "area_mm2": AREAS.get(chip), "die_yield": YIELDS.get(chip)}
    known["power_watts"] = PEAK_WATTS.get(chip)
    return {name: value for name, value in known.items() if value is not None}
