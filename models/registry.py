"""The models that are projected by name, compiled as the papers run them. Most need PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fheaccel.accel import workloads
from fheaccel.accel.chip import Chip
from fheaccel.api.compiling import MOST_SLOTS, compile, from_graph
from fheaccel.api.program import Program
from fheaccel.graph.ops import Graph
from fheaccel.models import bert as encoders
from fheaccel.models import gpt
from fheaccel.models.lola import encrypted_weights
from fheaccel.models.lookup import Layout
from fheaccel.models.training import descent, mlp, regression
from fheaccel.support.extras import require_packages


def _compiled(model: object, calibration: object) -> Program:
    """With the usual precision, and without witnesses, which the papers' programs lack."""
    from fheaccel.frontend.modules import to_graph

    return from_graph(to_graph(model, calibration), is_guarded=False)


def resnet20() -> Program:
    """On one CIFAR-10 image."""
    require_packages("models", "torch", "PIL")
    from fheaccel.models import images, resnet

    model = resnet.load_weights(resnet.resnet20(), resnet.RESNET20_WEIGHTS)
    return _compiled(model, resnet.normalise(images.calibration_images()))


def _imagenet(name: str) -> Program:
    """On one image of 224 x 224."""
    require_packages("models", "torch", "transformers", "PIL")
    from fheaccel.models import imagenet, resnet

    calibration = resnet.normalise(imagenet.calibration_images(), imagenet.SIDE)
    return _compiled(imagenet.load(name), calibration)


def bert() -> Program:
    """BERT-base, on 128 tokens."""
    require_packages("models", "torch", "transformers")
    encoder = encoders.Encoder.load("google-bert/bert-base-uncased")
    return _compiled(encoder.model, encoder.calibration_batch(128))


def gpt2() -> Program:
    """At a context of 128, as `compile` gives it."""
    require_packages("models", "torch", "transformers")
    decoder = gpt.Decoder.load("openai-community/gpt2")
    return compile(decoder.model, decoder.calibration_batch(128))


def lookup() -> Program:
    """One query in F1's ring, among 64 ciphertexts of keys of 32 bytes. Its paper gives no size."""
    layout = Layout.of({"k" * 32: ""}, log_n=14, insecure=True)
    return replace(layout, blocks=64).compile(1)


def _lola(name: str, max_slots: int) -> Graph:
    require_packages("models", "torch", "PIL")
    from fheaccel.frontend.modules import to_graph
    from fheaccel.models.lola import networks

    network = networks.NETWORKS[name]
    return to_graph(network.load(None), network.calibration(), max_slots)


BY_NAME: dict[str, Callable[[], Program]] = {
    "resnet20": resnet20,
    "resnet18": partial(_imagenet, "resnet18"),
    "resnet50": partial(_imagenet, "resnet50"),
    "bert": bert,
    "gpt2": gpt2,
    "lookup": lookup,
}

# These are packed for the chip's ring. The sizes are F1's and Cinnamon's for HELR and LoLa, PriML's
# for the wide regression, and REED's for the rest; a feature less leaves room for the intercept.
_MLP = mlp.Training((49, *mlp.HIDDEN, 10), rows=40, batch=4)
BY_SLOTS: dict[str, Callable[[int], Graph]] = {
    "helr": regression.logistic_descent(196, 30 * 256).graph,
    "helr-step": regression.logistic_descent(255, 256, iterations=1).graph,
    "helr-wide": regression.logistic_descent(2047, 4096, iterations=9, batch=4096).graph,
    "linreg": regression.linear_descent(6, 1204).graph,
    "linreg-step": regression.linear_descent(6, 1204, iterations=1).graph,
    "linreg-predict": partial(descent.prediction, 7, 1338),
    "logreg-step": regression.logistic_descent(18, 1422, iterations=1, batch=1422).graph,
    "logreg-predict": partial(descent.prediction, 19, 1579),
    "mlp-train": _MLP.graph,
    "mlp-predict": _MLP.prediction,
    "lola-mnist": partial(_lola, "mnist"),
    "lola-mnist-encrypted": lambda _: encrypted_weights.graph(),
    "lola-cifar": partial(_lola, "cifar"),
}
NAMES = (*BY_NAME, *BY_SLOTS)

# The levels that a paper's program starts with, where it takes fewer. F1's are in its section 7.
# REED gives none, but its programs are OpenFHE's, whose fresh ciphertexts have all its 30.
_STARTS = {"lola-cifar": 8, "helr-step": 16, "lookup": 17} | dict.fromkeys(
    ("linreg-predict", "linreg-step", "logreg-predict", "logreg-step", "mlp-predict"), 30
)


def slots_for(name: str, chip: Chip, log_n: int | None) -> int:
    """Those that `named` should fill on that chip."""
    ring = log_n or (chip.parameters.log_n if chip.parameters else chip.core.largest_log_n)
    return min(1 << ring - 1, MOST_SLOTS) if name in BY_SLOTS else MOST_SLOTS


def named(name: str, max_slots: int = MOST_SLOTS) -> Program:
    if name in BY_SLOTS:
        return from_graph(BY_SLOTS[name](max_slots), is_guarded=False)
    return BY_NAME[name]()


def on_chip(
    program: Program, name: str, chip: Chip, levels: int | None, log_n: int | None
) -> workloads.Workload:
    """A paper's program starts at that paper's level, unless `levels` are given."""
    if name in _STARTS and not levels:
        return workloads.raised(program, name, chip, _STARTS[name], log_n)
    return workloads.recompiled(program, name, chip, levels, log_n)
